"""The interface of a source of trained weights, and its compatibility checks."""

from typing import Any

from torch import Tensor

from archlab import build
from archlab.config.composition import Config, flatten_config
from archlab.data.sources import Source
from archlab.data.tokenizer import Tokenizer
from archlab.errors import InvalidInputError
from archlab.model.design import Design
from archlab.model.position import Relative
from archlab.model.transformer import Transformer
from archlab.model.weights import get_weights

# The sections that must match the trained weights, and the keys in them that may differ.
FIXED_SECTIONS = "arch", "norm", "position", "ffn", "stack", "size", "model", "tokenizer", "vision"
MUTABLE_KEYS = {
    *("model.attention_dropout", "model.initialisation", "stack.ponder_cost"),
    *("ffn.balance", "ffn.balance_over", "ffn.capacity"),
}
MUTABLE_SECTIONS = "pattern", "memory"  # may differ if parameter names and shapes stay the same
SINGLE_STACK_TARGETS = {
    f"archlab.model.architectures.{name}" for name in ("DecoderOnly", "PrefixDecoder", "Encoder")
}


class WeightSource:
    """A model's config and tokenizer, which are known before training. Subclasses add weights."""

    def __init__(self, name: str, config: Config, tokenizer: Tokenizer | None) -> None:
        self.name, self.config, self.tokenizer = name, config, tokenizer

    def load_weights(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def build_initial_model(self, config: Config, design: Design) -> Transformer:
        """Build the model that training starts from."""
        return build.build_from_weights(config, design, self.load_weights())

    @property
    def digest(self) -> str:
        """The hash of the weight files."""
        raise NotImplementedError

    def get_metadata(self) -> dict[str, Any]:
        """Return the entry that describes this source in a new run's result."""
        return {"name": self.name, "weights": self.digest}

    def check_compatibility(self, config: Config, meta_model: Transformer) -> None:
        """Raise `InvalidInputError` if `config` changes what the weights compute."""
        if mismatches := [
            mismatch
            for section in FIXED_SECTIONS
            for mismatch in self.describe_differences(config, section)
        ]:
            raise InvalidInputError(
                f"init={self.name} has {'; '.join(mismatches)}. Leave those keys unset, or train "
                "without init. Only decoder-only, prefix and encoder are interchangeable."
            )
        changed = [
            name for name in ("arch", *MUTABLE_SECTIONS) if config[name] != self.config[name]
        ]
        if not changed:
            return
        for name in changed:
            target = str(self.config[name].get("_target_"))
            if target != config[name]["_target_"] and not target.startswith("archlab."):
                raise InvalidInputError(
                    f"init={self.name} has {name}._target_={target}, which is outside archlab. "
                    f"Keep that {name}, and give the --config-dir that defines it."
                )
        base_config: Config = config | {"objective": {}}  # an objective's weights may differ
        source_model = build.build_meta_model(
            base_config | {name: self.config[name] for name in changed}, 1
        )
        meta_model = build.build_meta_model(base_config, 1)
        choices = " ".join(f"{name}={config['choices'][name]}" for name in changed)
        source_shapes, new_shapes = (
            {(name, tensor.shape) for name, tensor in get_weights(model).items()}
            for model in (source_model, meta_model)
        )
        if source_shapes != new_shapes:
            raise InvalidInputError(
                f"init={self.name} is incompatible with {choices}: parameter "
                f"{min(source_shapes ^ new_shapes)[0]} is missing or has a different shape."
            )
        if source_model.causal_source != meta_model.causal_source and isinstance(
            source_model.decoder.position, Relative
        ):
            raise InvalidInputError(
                f"init={self.name} is incompatible with {choices}: position=relative assigns "
                "buckets differently in a causal stack. Pretrain with another position."
            )

    def get_held_out_hashes(self) -> set[str] | None:
        """Return the hashes of the val and test splits, or None without known training data."""
        return None

    def get_training_hashes(self) -> set[str]:
        """Return the hashes of the training split and of its source files."""
        return set()

    def check_data_leakage(self, config: Config, source: Source, hashes: dict[str, str]) -> None:
        """Reject a different holdout from the same data.train, which would contain trained rows."""
        if config["data"].get("train", False) != self.config["data"].get("train"):
            return
        held_out_hashes = self.get_held_out_hashes()
        for name in ("val", "test"):
            if (
                held_out_hashes is not None
                and not source.has(name)
                and hashes[name] not in held_out_hashes
            ):
                raise InvalidInputError(
                    f"These settings cut another {name} split from data.train, which "
                    f"{self.name} was trained on. Keep its data keys, or name held-out data: "
                    f"data.{name}=..."
                )

    def describe_differences(self, config: Config, section: str) -> list[str]:
        old, new = (flatten_config({section: c[section]}) for c in (self.config, config))
        target = f"{section}._target_"
        if {old.get(target), new.get(target)} <= SINGLE_STACK_TARGETS:
            keys = [key for key in old if key in new and key != target]
        elif old.get(target) == new.get(target):
            keys = [key for key in old | new if key not in MUTABLE_KEYS]
        elif (old_choice := self.config["choices"][section]) != (
            new_choice := config["choices"][section]
        ):
            return [
                f"{section}={old_choice}, not {new_choice} (--config-dir finds options of your own)"
            ]
        else:
            keys = [target]
        return [f"{k}={old.get(k)}, not {new.get(k)}" for k in keys if old.get(k) != new.get(k)]
