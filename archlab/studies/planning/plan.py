"""An arm's plan: its config, its solved and tuned values, and its runs."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from archlab.config.composition import (
    Config,
    compose,
    flatten_config,
    has_key_prefix,
    is_execution_key,
)
from archlab.errors import InvalidInputError
from archlab.evaluation.metrics import ROUGE_METRICS
from archlab.model.weights import get_inference_weights
from archlab.pretrained.defaults import compose_with_defaults
from archlab.pretrained.weight_source import WeightSource
from archlab.runs.defaults import StoredDefaults, list_explicit_keys
from archlab.studies.planning import stages
from archlab.studies.planning.overrides import Overrides
from archlab.studies.reports.runs import LIKELIHOODS
from archlab.training.directories import format_labels, is_matching_run, locate_directory
from archlab.training.identity import hash_inputs, read_existing_result
from archlab.training.job import Job
from archlab.training.recipe import Recipe

# Sentinel values for the keys that a study sets, to detect interpolations of those keys.
SENTINELS = {"seed": 7919, "optim.lr": 0.7919, "trainer.max_steps": 7919}
SENTINELS |= {"size.width": 7919 * 64, "size.depth": 7919 * 2, "size.ffn": 7919}


class PlannedWeightSource(WeightSource):
    """A pretraining run, identified by its recipe so that later stages can be planned first."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__("its pretraining", recipe.config, recipe.corpus.tokenizer)
        self.recipe = recipe

    def load_weights(self) -> dict[str, Tensor]:
        """Return untrained weights, which serve only to time a step."""
        return get_inference_weights(self.recipe.build_model())

    def get_held_out_hashes(self) -> set[str] | None:
        hashes = self.recipe.corpus.hashes
        return {hashes["val"], hashes["test"]} if self.recipe.trainer.max_steps else None

    @property
    def digest(self) -> str:
        return hash_inputs(self.recipe)


def list_stages(recipe: Recipe) -> list[Recipe]:
    """Return the recipe of each stage, in training order."""
    return (
        [*list_stages(recipe.origin.recipe), recipe]
        if isinstance(recipe.origin, PlannedWeightSource)
        else [recipe]
    )


def get_init_cost(recipe: Recipe, key: str) -> float:
    """Return the cost `key`, such as `train_flops`, of the run that the first stage starts from."""
    origin = list_stages(recipe)[0].origin
    return origin.get_metadata().get(key, 0) if origin else 0


@dataclass(frozen=True, eq=False)
class Trial:
    job: Job
    recipe: Recipe
    parent: "Trial | None" = None  # the pretraining run that it starts from

    @property
    def pretraining(self) -> list["Trial"]:
        return [*self.parent.pretraining, self.parent] if self.parent else []

    @property
    def is_ready(self) -> bool:
        return not self.parent or self.parent.read_result()["status"] == "finished"

    @cached_property
    def resolved_recipe(self) -> Recipe:
        """The recipe with the pretrained weights. Requires `is_ready`."""
        return Recipe(self.job.config) if self.parent else self.recipe

    def read_result(self) -> dict[str, Any]:
        """Read the current result. Raise an error if the directory contains a different run."""
        if self.parent and (parent_result := self.parent.read_result())["status"] != "finished":
            return {"status": parent_result["status"]}
        return read_existing_result(self.job, self.resolved_recipe) or {"status": "missing"}

    @property
    def has_ended(self) -> bool:
        """Whether the run finished or diverged, so that a retry would change nothing."""
        return self.read_result()["status"] in ("finished", "diverged")


TrialRunner = Callable[[Sequence[Trial]], bool]  # False if it leaves trials pending


@dataclass(frozen=True)
class StudyContext:
    """The state that all plans of a study share."""

    name: str
    out: Path
    conf: list[Path]
    defaults: StoredDefaults
    execution_keys: list[str]  # those that some arm sets, which then distinguish runs


class ArmPlan:
    """The plan of an arm's last stage. `pretraining` is the previous stage's, never solved."""

    def __init__(
        self, name: str, overrides: Overrides, arm_overrides: Overrides, context: StudyContext
    ) -> None:
        self.name, self.arm_overrides, self.context = name, arm_overrides, context
        self.out, self.conf = context.out, context.conf
        self.overrides = overrides
        self.pretraining: ArmPlan | None = None
        self.reset()
        with prefix_errors(name):
            is_pretrained = stages.has_pretraining(overrides)
        if is_pretrained:
            stage_overrides, varied_overrides = map(
                stages.select_pretraining_overrides, (overrides, arm_overrides)
            )
            self.pretraining = ArmPlan(
                f"{name}, pretraining", stage_overrides, varied_overrides, context
            )
        with prefix_errors(name):
            self.config = self.compose_config({})
            self.corpus = Recipe(self.config, self.build_weight_source({})).corpus
        # Composing is slow. It is needed again only if the config interpolates a key set here.
        assigned = assign_values(self.config, SENTINELS)
        self.has_interpolations = assigned != self.compose_config(SENTINELS)

    def reset(self) -> None:
        self.solved: dict[str, int] = {}
        self.budget_error: float | None = None  # relative to the matched budget
        self.notes: list[str] = []
        self.tuning: dict[float, Trial] = {}
        self.lr: float | None = None
        self.runs: dict[int, Trial] = {}

    @property
    def metrics(self) -> list[str]:
        """The names of the test metrics that the arm's runs will record."""
        test = self.corpus.test
        if split_metrics := getattr(test, "metrics", None):
            return [*split_metrics]
        if not test.generates:
            return [*LIKELIHOODS]
        if test.compute_output_statistics(np.zeros(1, np.int64), [[]]):
            return [*LIKELIHOODS, "accuracy"]
        return [*LIKELIHOODS, "bleu", "chrf", *ROUGE_METRICS, "exact_match"]

    @property
    def caveats(self) -> list[str]:
        """Notes on the untuned learning rate of each pretraining stage."""
        if not self.pretraining:
            return []
        rate = self.pretraining.config["optim"]["lr"]
        note = f"Pretrained at a learning rate of {rate:g}, which the study did not tune."
        return [note, *self.pretraining.caveats]

    def compose_config(self, values: Mapping[str, object]) -> Config:
        config = self.compose_with_present_defaults(values)
        return self.context.defaults.restore_config(config, self.list_explicit_keys(config, values))

    def list_explicit_keys(self, config: Config, values: Mapping[str, object]) -> list[str]:
        keys = stages.select_last_stage({**self.overrides, **values})
        return list_explicit_keys(config, keys, self.conf, inherits=bool(self.pretraining))

    def compose_with_present_defaults(self, values: Mapping[str, object]) -> Config:
        overrides = stages.select_last_stage(self.overrides)
        added = [f"++{override}" for override in format_overrides(stages.select_last_stage(values))]
        if not self.pretraining:
            return compose([*overrides.values(), *added], self.conf)
        # Unlike under init=, the optimiser is not inherited: `pretrain.optim` affects one stage.
        parent_config, optim, option = self.pretraining.config, {"lr": math.inf}, None
        init = overrides.pop("init", None)  # applies to the first stage only
        if init and (init_config := compose([init], self.conf))["init"]:
            optim, option = init_config["optim"], init_config["choices"]["optim"]
        parent_config = parent_config | {
            "optim": optim,
            "choices": parent_config["choices"] | {"optim": option},
        }
        return compose_with_defaults(parent_config, [*overrides.values(), *added], self.conf)

    def build_weight_source(self, values: Mapping[str, object]) -> PlannedWeightSource | None:
        if not self.pretraining:
            return None
        if f"{stages.PREFIX}seed" in self.overrides:
            values = {key: value for key, value in values.items() if key != "seed"}
        return PlannedWeightSource(
            self.pretraining.build_recipe(stages.select_pretraining(values), logged=False)
        )

    def build_recipe(self, values: Mapping[str, object] = {}, logged: bool = True) -> Recipe:
        values = {**self.solved, **values}
        config = (
            self.compose_config(values)
            if self.has_interpolations
            else assign_values(self.config, values)
        )
        if not logged:
            config["logger"] = {"_target_": "archlab.training.logger.Logger"}
            config["choices"]["logger"] = "csv"
        recipe = Recipe(config, self.build_weight_source(values))
        if not self.has_interpolations:
            recipe.corpus = self.corpus
        return recipe

    def build_trial(self, seed: int, lr: float | None, logged: bool = True) -> Trial:
        values = {"seed": seed} | ({"optim.lr": lr} if lr else {})
        recipe = self.build_recipe(values, logged)
        label = f"seed={seed}" if logged else f"lr={lr:g}"
        labels = f"lr{recipe.optim.lr:g}", f"seed{seed}"
        return self.locate_trial(recipe, self.solved | values, "runs", label, *labels)

    def locate_trial(
        self,
        recipe: Recipe,
        values: Mapping[str, object],
        subdirectory: str,
        label: str,
        *labels: str,
    ) -> Trial:
        """Return the trial of `recipe`, in a directory that does not depend on the arm's name.

        `values` are the config values that the study set.
        """
        config, parent_trial = recipe.config, None
        keys = [
            *self.context.execution_keys,
            *(f"choices.{key}" for key in self.context.execution_keys),
        ]
        required = {
            key: value
            for key, value in flatten_config(config).items()
            if has_key_prefix(key, keys) and is_execution_key(key)
        }
        explicit_keys = self.list_explicit_keys(config, values)
        if self.pretraining:
            parent_recipe = list_stages(recipe)[-2]
            location = (
                ("pretraining", f"seed={parent_recipe.seed}")
                if subdirectory != "timing"
                else (subdirectory, label)
            )
            parent_trial = self.pretraining.locate_trial(
                parent_recipe,
                stages.select_pretraining(values),
                *location,
                f"seed{parent_recipe.seed}",
            )
            config = config | {"init": str(parent_trial.job.directory)}
            required["init"] = parent_trial.job.directory.name
        job = Job(config, self.out, f"{self.name} {label}", self.context.name, explicit_keys)
        trial = Trial(job, recipe, parent_trial)
        stem = format_labels([config["choices"]["arch"], *labels])
        directory = locate_directory(
            self.out / subdirectory / stem,
            stem,
            [hash_inputs(recipe), required],
            (lambda path: is_matching_run(path, trial.resolved_recipe, required))
            if trial.is_ready
            else None,
        )
        return Trial(replace(job, directory=directory), recipe, parent_trial)

    def to_dict(self) -> dict[str, Any]:
        """Return the arm's entry in study.json."""

        def get_path(trial: Trial) -> str:
            return trial.job.directory.relative_to(self.out).as_posix()

        def get_paths(trial: Trial) -> dict[str, Any]:
            pretraining = (
                {"pretraining": [*map(get_path, trial.pretraining)]} if trial.parent else {}
            )
            return {"run": get_path(trial), **pretraining}

        return {
            "name": self.name,
            "overrides": list(self.arm_overrides.values()),
            "solved": self.solved,
            "lr": self.lr,
            "notes": self.notes,
            "tuning": [{"lr": lr, "run": get_path(t)} for lr, t in sorted(self.tuning.items())],
            "runs": [{"seed": seed, **get_paths(t)} for seed, t in self.runs.items()],
        }


@contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """Prefix the message of any `InvalidInputError` with the arm's `name`."""
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"In the arm {name}: {error}") from error


def assign_values(config: Config, values: Mapping[str, object]) -> Config:
    """Return a copy of `config` with the last stage's `values` set."""
    config = copy.deepcopy(config)
    for key, value in stages.select_last_stage(values).items():
        section, _, leaf = key.rpartition(".")
        (config[section] if section else config)[leaf] = value
    return config


def format_overrides(values: Mapping[str, object]) -> list[str]:
    return [f"{key}={'null' if value is None else value}" for key, value in values.items()]
