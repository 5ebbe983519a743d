"""Load an archlab run's weights into CTranslate2, so that both decode with the same model."""

import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.numpy
import yaml


def build_model_spec(run_directory: Path) -> Any:
    """Convert the weights in `run_directory`. Only the default `enc-dec` gives equal outputs."""
    from ctranslate2 import specs

    weights = safetensors.numpy.load_file(run_directory / "model.safetensors")
    size = yaml.safe_load((run_directory / "config.yaml").read_text())["size"]
    shape = {"num_layers": size["depth"] // 2, "num_heads": size["heads"], "rotary_dim": 0}
    encoder, decoder = specs.TransformerEncoderSpec(**shape), specs.TransformerDecoderSpec(**shape)

    def set_norm(spec: Any, name: str) -> None:
        spec.gamma, spec.beta = weights[f"{name}.weight"], 0 * weights[f"{name}.weight"]

    embedding = weights["embedding.weight"]
    encoder.embeddings[0].weight = decoder.embeddings.weight = embedding
    decoder.projection.weight = embedding
    for stack_name, stack in ("encoder", encoder), ("decoder", decoder):
        stack.scale_embeddings = False
        set_norm(stack.layer_norm, f"{stack_name}.final")
        for n, layer in enumerate(stack.layer):
            sublayers = [(layer.self_attention, layer.self_attention.linear, ["qkv", "out"])]
            if stack is decoder:
                sublayers.append((layer.attention, layer.attention.linear, ["q", "kv", "out"]))
            sublayers.append((layer.ffn, [layer.ffn.linear_0, layer.ffn.linear_1], ["up", "down"]))
            for i, (sublayer, linears, names) in enumerate(sublayers):
                set_norm(sublayer.layer_norm, f"{stack_name}.blocks.{n}.placements.{i}.norm")
                for linear, name in zip(linears, names, strict=True):
                    linear.weight = weights[f"{stack_name}.blocks.{n}.sublayers.{i}.{name}.weight"]
    spec = specs.TransformerSpec(encoder, decoder)
    words = [str(token) for token in range(len(embedding))]
    spec.register_source_vocabulary(words)
    spec.register_target_vocabulary(words)
    return spec


@cache
def load_translator(
    run_directory: Path, bos: int, eos: int, compute_type: str, threads: int, parallel_batches: int
) -> Any:
    """Return a translator that splits `threads` among `parallel_batches` concurrent batches."""
    import ctranslate2

    spec = build_model_spec(run_directory)
    spec.config.bos_token = spec.config.decoder_start_token = spec.config.unk_token = str(bos)
    spec.config.eos_token = str(eos)
    spec.validate()
    spec.optimize(quantization=compute_type)
    with tempfile.TemporaryDirectory() as directory:
        spec.save(directory)
        return ctranslate2.Translator(
            directory,
            compute_type=compute_type,
            inter_threads=parallel_batches,
            intra_threads=threads // parallel_batches,
        )


def translate_sources(
    model: tuple[Path, int, int, str, int, int],
    sources: list[list[int]],
    beams: int,
    batch_size: int,
) -> list[list[int]]:
    """Translate `sources`. Call in a separate process, or its threads contend with torch's."""
    tokens = [list(map(str, source)) for source in sources]
    results = load_translator(*model).translate_batch(
        tokens, beam_size=beams, max_batch_size=batch_size, max_decoding_length=60
    )
    return [list(map(int, result.hypotheses[0])) for result in results]
