"""Load a Hugging Face image model as the vision encoder. Other weights are randomly initialised."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from archlab import build
from archlab.config.composition import Config, compose_with_hydra, flatten_config
from archlab.errors import InvalidInputError
from archlab.model.design import Design
from archlab.model.transformer import Transformer
from archlab.model.weights import get_weights, set_weights
from archlab.pretrained.hub import FINE_TUNING_LR, HuggingFaceSource
from archlab.pretrained.mapping import (
    ConfigRule,
    StateDictAdapter,
    WeightRule,
    concatenate_rules,
    evaluate_config_rule,
)
from archlab.pretrained.weight_source import WeightSource


def read_parameter(module: str, leaf: str) -> WeightRule:
    """Return a rule for the standalone parameter `leaf` of `module`, reshaped to a matrix."""
    return lambda read: (x := replace(read, leaf=leaf)(module)).view(-1, x.shape[-1])


def read_flattened(rule: WeightRule) -> WeightRule:
    """Convert a convolution whose stride equals its kernel size to a linear layer."""
    return lambda read: read(rule).flatten(1) if read.leaf == "weight" else read(rule)


def build_block_rules(layer: str, attention: str) -> dict[str, WeightRule]:
    return {
        "self.norm": layer + "layernorm_before",
        "self.qkv": concatenate_rules(
            *(f"{layer}{attention}.{x}" for x in ("query", "key", "value"))
        ),
        "self.out": layer + "attention.output.dense",
        "ffn.norm": layer + "layernorm_after",
        "ffn.up": layer + "intermediate.dense",
        "ffn.down": layer + "output.dense",
        "vision.patches": read_flattened("embeddings.patch_embeddings.projection"),
    }


def read_image_side(axis: int) -> ConfigRule:
    return lambda c: size[axis] if isinstance(size := c["image_size"], list) else size


def get_resample_mode(hf_config: Mapping[str, Any]) -> str:
    if (filter_id := hf_config["preprocessor.resample"]) not in (2, 3):
        raise InvalidInputError(f"It has resample={filter_id}, and archlab reproduces only 2, 3.")
    return "bilinear" if filter_id == 2 else "bicubic"


def read_normalisation(key: str, identity_value: float) -> ConfigRule:
    return lambda c: (
        c[f"preprocessor.image_{key}"] if c["preprocessor.do_normalize"] else identity_value
    )


# Rules shared by ViT and Swin. Keys of preprocessor_config.json go under `preprocessor`.
DEFAULTS = {"image_size": 224, "num_channels": 3, "hidden_act": "gelu"} | flatten_config(
    {"do_normalize": True, "image_mean": 0.5, "image_std": 0.5, "resample": 2}, "preprocessor."
)
REQUIRED_VALUES = {"qkv_bias": True} | flatten_config(
    {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "do_center_crop": False}
    | dict.fromkeys(["crop_pct", "size.shortest_edge"]),
    "preprocessor.",
)
DERIVED_VALUES = flatten_config(
    {"size": "image_size", "size.height": read_image_side(0), "size.width": read_image_side(1)},
    "preprocessor.",
)
SETTINGS: dict[str, ConfigRule] = {
    "size": "image_size",
    "channels": "num_channels",
    "patch": "patch_size",
    "resample": get_resample_mode,
    "mean": read_normalisation("mean", 0.0),
    "std": read_normalisation("std", 1.0),
    "norm_eps": "layer_norm_eps",
}
HEAD_PATTERN = r"(pooler|classifier)\..*"

VIT = StateDictAdapter(
    preset="vit",
    defaults=DEFAULTS | {"patch_size": 16, "layer_norm_eps": 1e-12},
    required_values=REQUIRED_VALUES,
    derived_values=DERIVED_VALUES,
    ffn=("hidden_act", {"gelu": "gelu"}),
    settings=SETTINGS
    | {
        "width": "hidden_size",
        "depth": "num_hidden_layers",
        "heads": "num_attention_heads",
        "expansion": lambda c: c["intermediate_size"] / c["hidden_size"],
        "class_token": lambda c: True,
    },
    prefix="vit.",
    provided_pattern=r"vision\.(?!out\.).*",
    weights=build_block_rules("encoder.layer.{n}.", "attention.attention")
    | {
        "vision.class_token": read_parameter("embeddings", "cls_token"),
        "vision.places": read_parameter("embeddings", "position_embeddings"),
        "vision.stack.final": "layernorm",
    },
    unused_pattern=HEAD_PATTERN,
)

STAGE = "encoder.layers.{stack}."
SWIN = StateDictAdapter(
    preset="swin",
    defaults=DEFAULTS | {"patch_size": 4, "layer_norm_eps": 1e-5, "mlp_ratio": 4.0},
    required_values=REQUIRED_VALUES | {"use_absolute_embeddings": False},
    derived_values=DERIVED_VALUES,
    ffn=("hidden_act", {"gelu": "gelu"}),
    settings=SETTINGS
    | {
        "width": "embed_dim",
        "depths": "depths",
        "heads": "num_heads",
        "window": "window_size",
        "expansion": "mlp_ratio",
    },
    prefix="swin.",
    provided_pattern=r"vision\.(?!out\.|places\.).*",
    weights=build_block_rules(STAGE + "blocks.{n}.", "attention.self")
    | {
        "vision.norm": "embeddings.norm",
        "bias": read_parameter(STAGE + "blocks.{n}.attention.self", "relative_position_bias_table"),
        "final.norm": STAGE + "downsample.norm",
        "final.reduce": STAGE + "downsample.reduction",
        "final": "layernorm",
    },
    unused_pattern=HEAD_PATTERN + r"|.*\.relative_position_index",
)


class HuggingFaceVisionSource(HuggingFaceSource):
    """A ViT or Swin model. Its config defines only `vision` and `optim`."""

    adapters = {"vit": VIT, "swin": SWIN}  # noqa: RUF012

    def __init__(self, name: str) -> None:
        with self.open_model(name) as hf_config:
            config = compose_with_hydra([f"vision={self.adapter.preset}", "optim=adamw"])
            config["vision"] |= {
                k: evaluate_config_rule(rule, hf_config)
                for k, rule in self.adapter.settings.items()
            }
            config["optim"]["lr"] = FINE_TUNING_LR
            self.meta_model = build.build_meta_model(config, 1)
            self.check_window_size()
        sections = {section: config[section] for section in ("vision", "optim")}
        choices = {section: config["choices"][section] for section in sections}
        WeightSource.__init__(self, name, sections | {"choices": choices, "data": {}}, None)

    def read_raw_config(self) -> dict[str, Any]:
        preprocessor = flatten_config(
            self.read_optional_json("preprocessor_config.json"), "preprocessor."
        )
        return super().read_raw_config() | {
            key: setting for key, setting in preprocessor.items() if setting is not None
        }

    def check_window_size(self) -> None:
        """Reject grids on which `transformers` differs.

        It pads windows, and shifts either both axes or neither.
        """
        for stage in getattr(self.meta_model.vision, "stages", ()):
            (rows, columns), window = stage.grid, stage.window
            if rows % window or columns % window or (rows == window) != (columns == window):
                raise InvalidInputError(
                    f"A stage has {rows} by {columns} tokens and window_size={window}. "
                    "Both sides must be multiples of window_size, and both or neither equal to it."
                )

    def check_compatibility(self, config: Config, meta_model: Transformer) -> None:
        if mismatches := self.describe_differences(config, "vision"):
            raise InvalidInputError(
                f"init={self.name} has {'; '.join(mismatches)}. Leave those keys unset."
            )

    def build_initial_model(self, config: Config, design: Design) -> Transformer:
        model = build.model(config, design)
        set_weights(model, get_weights(model) | self.load_weights())
        return model
