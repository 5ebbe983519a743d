"""Assign an arm's config keys to its training stages.

Keys under `pretrain.` describe the run that an arm starts from, which may have such keys too:

    arch=prefix data=multi30k pretrain.data=wikitext2 pretrain.arch=decoder-only size=small
    pretraining:  arch=decoder-only data=wikitext2 size=small
    last stage:   arch=prefix data=multi30k size=small
"""

from collections.abc import Mapping

from archlab.config.composition import has_key_prefix
from archlab.errors import InvalidInputError

PREFIX = "pretrain."
# Keys of a single stage. Pretraining inherits all other keys: model, tokenizer, execution.
TASK_KEYS = (
    *("data", "objective", "optim", "loss", "validation", "decode", "dropout", "pretrain"),
    *("batch.examples", "batch.tokens", "trainer.max_steps", "distill"),
)


def strip_prefix(key: str) -> str:
    """Return `key` without its leading `pretrain.` prefixes."""
    return strip_prefix(key.removeprefix(PREFIX).lstrip("+")) if key.startswith(PREFIX) else key


def select_last_stage[T](values: Mapping[str, T]) -> dict[str, T]:
    return {key: value for key, value in values.items() if not has_key_prefix(key, ["pretrain"])}


def select_pretraining[T](values: Mapping[str, T]) -> dict[str, T]:
    """Return the pretraining `values`, unprefixed. Explicit keys override inherited ones."""
    explicit = {
        k.removeprefix(PREFIX).lstrip("+"): v for k, v in values.items() if k.startswith(PREFIX)
    }
    return {
        key: value for key, value in values.items() if not has_key_prefix(key, TASK_KEYS)
    } | explicit


def select_pretraining_overrides(overrides: Mapping[str, str]) -> dict[str, str]:
    unprefixed = {
        key: override.replace(PREFIX, "", key.startswith(PREFIX))
        for key, override in overrides.items()
    }
    return select_pretraining(unprefixed)


def has_pretraining(overrides: Mapping[str, str]) -> bool:
    flag = overrides.get("pretrain", "").partition("=")[2].lower()
    if flag not in ("", "true", "false", "null"):
        raise InvalidInputError(
            f"{overrides['pretrain']} must be true or false. Describe the pretraining with keys "
            "such as pretrain.data, or start from a finished run with init=."
        )
    is_enabled = flag == "true" or (not flag and any(k.startswith(PREFIX) for k in overrides))
    if is_enabled and f"{PREFIX}data" not in overrides:
        raise InvalidInputError(
            "Add pretrain.data, as in pretrain.data=wikitext2, or set pretrain=false."
        )
    return is_enabled
