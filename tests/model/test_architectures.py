import pytest
import small
import torch
from torch import nn

from archlab import build
from archlab.batch import Batch
from archlab.model.sublayer import OutputProjection


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize("ffn", ["relu", "gelu"])
def test_encoder_decoder_matches_torch_layers(norm, ffn):
    model = small.build_model("arch=enc-dec", f"norm={norm}", f"ffn={ffn}", "position=none")

    def build_torch_layer(block, layer_class):
        layer = layer_class(32, 2, 128, 0.0, ffn, norm_first=norm == "pre", bias=False)
        self_attention, *cross, feed_forward = block.sublayers
        layer.self_attn.in_proj_weight = self_attention.qkv.weight
        layer.self_attn.out_proj = self_attention.out
        for cross_attention in cross:
            layer.multihead_attn.in_proj_weight.data = torch.cat(
                [cross_attention.q.weight, cross_attention.kv.weight]
            )
            layer.multihead_attn.out_proj = cross_attention.out
        layer.linear1, layer.linear2 = feed_forward.up, feed_forward.down
        for n, placement in enumerate(block.placements, 1):
            setattr(layer, f"norm{n}", placement.norm)
        return layer

    encoder_states = model.embedding(torch.tensor([4, 5, 6, 7]))
    x = model.embedding(torch.tensor([0, 8, 9]))
    for block in model.encoder.blocks:
        encoder_states = build_torch_layer(block, nn.TransformerEncoderLayer)(encoder_states)
    for block in model.decoder.blocks:
        causal = nn.Transformer.generate_square_subsequent_mask(3)
        x = build_torch_layer(block, nn.TransformerDecoderLayer)(
            x, model.encoder.final(encoder_states), causal
        )
    hidden = model.compute_hidden_states(Batch.from_examples([([4, 5, 6, 7], [8, 9, 1])]))
    assert small.compute_relative_error(hidden, model.decoder.final(x)) < 1e-5


WIDTH = 48
BLOCK_PARAMETERS = 12 * WIDTH * WIDTH + 2 * WIDTH
CROSS_PARAMETERS = 4 * WIDTH * WIDTH + WIDTH
NORM_PARAMETERS = WIDTH


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("arch=prefix", 4 * BLOCK_PARAMETERS + NORM_PARAMETERS),
        ("arch=prefix ffn=swiglu", 4 * BLOCK_PARAMETERS + NORM_PARAMETERS),
        ("arch=prefix norm=post", 4 * BLOCK_PARAMETERS),
        ("arch=prefix size.kv_heads=1", 4 * (BLOCK_PARAMETERS - WIDTH * WIDTH) + NORM_PARAMETERS),
        (
            "arch=prefix model.tie_embeddings=false",
            4 * BLOCK_PARAMETERS + NORM_PARAMETERS + 10 * WIDTH,
        ),
        ("arch=enc-dec", 4 * BLOCK_PARAMETERS + 2 * CROSS_PARAMETERS + 2 * NORM_PARAMETERS),
        (
            "arch=enc-dec arch.decoder_depth=1",
            4 * BLOCK_PARAMETERS + CROSS_PARAMETERS + 2 * NORM_PARAMETERS,
        ),
        (
            "arch=enc-dec arch.shared=true",
            2 * BLOCK_PARAMETERS + 2 * CROSS_PARAMETERS + 2 * NORM_PARAMETERS,
        ),
    ],
)
def test_parameter_counts(overrides, expected):
    model = build.build_meta_model(
        small.compose_config(*small.SIZE, f"size.width={WIDTH}", *overrides.split()), 10
    )
    assert sum(p.numel() for p in model.parameters()) == expected + 10 * WIDTH


@pytest.mark.parametrize(
    ("scheme", "inner", "output"),
    [
        ("normal", 0.02, 0.02),
        ("xavier", (2 / 640) ** 0.5, (2 / 640) ** 0.5),
        ("zero", (2 / 640) ** 0.5, 0),
    ],
)
def test_initialisation_standard_deviations(scheme, inner, output):
    torch.manual_seed(0)
    config = small.compose_config(f"model.initialisation={scheme}", "model.bias=true")
    ffn = build.model(config, build.design(config, 10, 0)).decoder.blocks[0].sublayers[-1]
    assert isinstance(ffn.down, OutputProjection)
    assert [ffn.up.weight.std().item(), ffn.down.weight.std().item()] == pytest.approx(
        [inner, output], rel=0.02
    )
    assert not ffn.up.bias.any()
