"""Use a trained model's config as the defaults of a run that is initialised from it."""

import copy
from collections.abc import Sequence
from pathlib import Path

from archlab.config.arguments import parse_override
from archlab.config.composition import (
    MODEL_SECTIONS,
    Config,
    compose_with_hydra,
    flatten_config,
    list_group_options,
)
from archlab.errors import InvalidInputError
from archlab.model.embedder import Embedder

INHERITED_SECTIONS = *MODEL_SECTIONS, "tokenizer", "model", "tokens"


def compose_with_defaults(
    stored: Config, overrides: Sequence[str], directories: Sequence[Path]
) -> Config:
    """Compose `overrides` with the values in `stored` as defaults.

    Nothing in `stored` is interpolated, and its `_target_`s are never imported.
    """
    override_values = {o.key_or_group: o.value() for o in map(parse_override, overrides)}
    overridden_keys = {*override_values, *flatten_config(override_values)}
    options, stored_choices = list_group_options(directories), stored["choices"]
    # Its preset selects the objective.
    is_encoder = override_values.get("arch", stored_choices.get("arch")) == "encoder"
    inherited_options = [
        f"{group}={stored_choices[group]}"
        for group in (*INHERITED_SECTIONS, "optim", *["preset"] * is_encoder)
        if group not in overridden_keys and stored_choices.get(group) in options.get(group, [])
    ]
    config = compose_with_hydra([*inherited_options, *overrides], directories)
    choices = config["choices"]
    if invalid := [
        name for name in (*INHERITED_SECTIONS, "optim") if not isinstance(config[name], dict)
    ]:
        raise InvalidInputError(
            f"{invalid[0]}={config[invalid[0]]} must be a section of keys, "
            f"as in {invalid[0]}.KEY=VALUE."
        )
    preset = stored_choices.get("preset", choices["preset"])  # an image model has no preset
    if choices["preset"] != preset and "preset" in overridden_keys:
        raise InvalidInputError(
            f"init={config['init']} has preset={preset}, not {choices['preset']}."
        )
    choices["preset"] = preset
    for section in filter(stored.__contains__, INHERITED_SECTIONS):
        if section in overridden_keys and choices.get(section) != stored_choices.get(section):
            continue
        if config[section].get("_target_") == stored[section].get("_target_"):
            values = {
                k: v for k, v in stored[section].items() if f"{section}.{k}" not in overridden_keys
            }
            config[section] |= copy.deepcopy(values)
            if section in choices:
                choices[section] = stored_choices.get(section)
    objective = stored.get("objective", {})  # a contrastive objective configures the model
    if config["objective"].get("_target_") == objective.get("_target_"):
        embedder_keys = objective.keys() & config["objective"].keys() & {*Embedder.CONFIG_KEYS}
        config["objective"] |= {
            k: objective[k] for k in embedder_keys if f"objective.{k}" not in overridden_keys
        }
    # A from-scratch learning rate may destroy trained weights.
    if "optim.lr" not in overridden_keys:
        config["optim"]["lr"] = min(config["optim"]["lr"], stored["optim"]["lr"])
    # To train on pairs, a model without start tokens needs one between source and target.
    trains_on_pairs = choices["objective"] == "seq2seq" and config["trainer"]["max_steps"] != 0
    if (
        trains_on_pairs
        and config["tokens"]["start"] == []
        and "tokens.start" not in overridden_keys
    ):
        config["tokens"]["start"] = None
    return config
