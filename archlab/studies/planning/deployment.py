"""A study's final phases: compress each arm's finished runs, then benchmark all runs serially."""

import json
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from archlab.config.composition import flatten_config
from archlab.config.instantiation import bind_arguments
from archlab.data.files import path_exists
from archlab.deploy import serving
from archlab.deploy.choice import MethodSpec
from archlab.deploy.compression import compress
from archlab.deploy.identity import read_compressed_result
from archlab.deploy.method import SourceRun
from archlab.errors import ExecutionError, InvalidInputError
from archlab.launch.launcher import Failures, print_on_rank_zero
from archlab.runs.settings import DATA_LOCATIONS, normalize_value
from archlab.runs.storage import read_result
from archlab.runtime.snapshot import compute_once
from archlab.studies.planning import stored
from archlab.studies.planning.plan import ArmPlan, StudyContext, prefix_errors
from archlab.studies.planning.spec import StudySpec
from archlab.studies.reports.runs import group_by
from archlab.training.directories import locate_directory
from archlab.training.job import Job


def is_finished(directory: Path) -> bool:
    return path_exists(directory / "result.json") and read_result(directory)["status"] == "finished"


@dataclass(frozen=True, eq=False)
class CompressedVariant:
    """An arm's runs under one entry of `compress`."""

    plan: ArmPlan
    entry: str
    choice: MethodSpec
    after: "CompressedVariant | None"

    @property
    def name(self) -> str:
        return f"{self.plan.name} {self.entry}"

    def list_sources(self, seed: int) -> list[Path]:
        """Return the directories of the trained run and of each intermediate compression."""
        if self.after:
            return [*self.after.list_sources(seed), self.after.get_directory(seed)]
        return [self.plan.runs[seed].job.directory]

    def get_directory(self, seed: int) -> Path:
        """Return the existing directory of this compression of the run for `seed`, or a new one."""
        source, choice = self.list_sources(seed)[-1], self.choice

        def is_match(directory: Path) -> bool:
            return not read_compressed_result(self.get_original(seed), choice, directory)[1]

        stem = source.with_name(f"{source.name.rpartition('_')[0]}_{choice.name}")
        key, is_ready = normalize_value([source.name, choice.settings]), is_finished(source)
        return compute_once(
            ("variant", source, str(key), is_ready),
            lambda: locate_directory(stem, stem.name, key, is_match if is_ready else None),
        )

    def get_original(self, seed: int) -> SourceRun:
        """Return the run to compress, with overrides for the current data paths."""
        trial = self.plan.runs[seed]
        data = flatten_config({"data": trial.job.config["data"]})
        path_overrides = [
            f"{key}={json.dumps(data[key], ensure_ascii=False)}"
            for key in DATA_LOCATIONS
            if key in data
        ]
        device = "cpu" if trial.recipe.trainer.accelerator == "cpu" else "auto"
        return SourceRun(self.list_sources(seed)[-1], device, True, path_overrides)

    def to_dict(self) -> dict[str, Any]:
        """Return the entry in study.json, with the source's tuned rate and solved size."""
        arm_entry = self.plan.to_dict()

        def add_paths(run: dict[str, Any]) -> dict[str, Any]:
            directories = *self.list_sources(run["seed"]), self.get_directory(run["seed"])
            *sources, last = (
                directory.relative_to(self.plan.out).as_posix() for directory in directories
            )
            return run | {"run": last, "its source": sources}

        return arm_entry | {
            "name": self.name,
            "overrides": [*arm_entry["overrides"], f"method={self.entry}"],
            "notes": [],
            "tuning": [],
            "runs": [*map(add_paths, arm_entry["runs"])],
        }


class Deployment:
    """Compresses and benchmarks a study's runs in the study's process, with any launcher."""

    def __init__(self, spec: StudySpec, plans: list[ArmPlan], context: StudyContext) -> None:
        self.spec, self.plans = spec, plans
        self.benchmark = (
            None
            if spec.timed is None
            else bind_arguments(serving.ServingBenchmark, "timed.", spec.timed)()
        )
        self.machine = self.benchmark.machine if self.benchmark else {}
        self.variants: list[CompressedVariant] = []
        self.choices = choices = dict[str, MethodSpec]()
        entries = dict((stored.read_study(context.out) or {}).get("compress", {}))
        for name, entry in spec.compress.items():
            with prefix_errors(name):
                choices[name] = MethodSpec.from_overrides(
                    list(entry.overrides.values()), context.conf
                )
                choices[name] = stored.restore_method(
                    choices[name], entries.get(name, {}), context.defaults
                )
                if (
                    choices[name].method.quantises
                    and self.benchmark
                    and self.benchmark.device == "gpu"
                ):
                    raise InvalidInputError(
                        "Quantised models run only on a CPU. Set timed.device to cpu."
                    )
                if entry.after and choices[entry.after].method.quantises:
                    raise InvalidInputError(
                        f"after={entry.after} is invalid: quantising comes last."
                    )
        for group in group_by(
            choices, lambda n: (str(choices[n].settings), spec.compress[n].after)
        ):
            if group[1:]:
                raise InvalidInputError(
                    f"Under compress, {group[0]} and {group[1]} are the same. Remove one."
                )
        for plan in plans:
            variants: dict[str | None, CompressedVariant] = {}
            for name, choice in choices.items():
                variants[name] = CompressedVariant(
                    plan, name, choice, variants.get(spec.compress[name].after)
                )
                with prefix_errors(variants[name].name):
                    choice.method.check_config(plan.config)
            self.variants += variants.values()

    def list_variants(self, plan: ArmPlan) -> list[CompressedVariant]:
        return [variant for variant in self.variants if variant.plan is plan]

    def describe_arms(self, plan: ArmPlan) -> list[dict[str, Any]]:
        """Return the study.json entries of `plan` and of its variants."""
        return [plan.to_dict(), *(variant.to_dict() for variant in self.list_variants(plan))]

    def iterate_runs(self) -> Iterator[tuple[CompressedVariant, int]]:
        return ((v, seed) for seed in self.spec.seeds for v in self.variants if seed in v.plan.runs)

    def compress_runs(self) -> Failures:
        """Compress each finished run, continuing after errors, and return the failures."""
        failures = {}
        for variant, seed in self.iterate_runs():
            source, out = variant.list_sources(seed)[-1], variant.get_directory(seed)
            trial, name = variant.plan.runs[seed], f"{variant.name} seed={seed}"
            if not is_finished(source):
                continue
            if not is_finished(out):
                print_on_rank_zero(f"{name}: compressing into {out}")
            try:
                result = compress(variant.get_original(seed), variant.choice, out, timed=False)
            except Exception as error:
                if getattr(error, "status", None) == "interrupted":
                    raise
                if not isinstance(error, InvalidInputError | ExecutionError):
                    traceback.print_exc()
                failures[out] = f"{name}: {error}"
                continue
            config = trial.job.config | {"method": variant.choice.settings}
            trial.recipe.logger.backfill_run(Job(config, out, name, self.spec.name), result)
        return failures

    def list_untimed_runs(self) -> list[Path]:
        """Return the directories of the runs to benchmark, ordered by seed.

        Times from another machine are kept if every run has one from that machine and these
        settings.
        """
        if not self.benchmark:
            return []
        directories = [
            directory
            for seed in self.spec.seeds
            for plan in self.plans
            if seed in plan.runs
            for directory in (
                plan.runs[seed].job.directory,
                *(v.get_directory(seed) for v in self.list_variants(plan)),
            )
            if is_finished(directory)
        ]
        times = {directory: serving.read_timings(directory) for directory in directories}
        machines = {
            str([*map(record.get, ("threads", *self.machine))]) for record in times.values()
        }
        expected = self.benchmark.settings
        requested = {
            (k, v) for k, v in expected.items() if k != "threads" or self.benchmark.threads
        }
        if len(machines) == 1 and all(
            requested <= {*flatten_config(x).items()} for x in times.values()
        ):
            return []
        expected |= self.machine
        return [
            directory
            for directory in directories
            if expected.items() - flatten_config(times[directory]).items()
        ]

    def benchmark_runs(self) -> Failures:
        return (
            self.benchmark.benchmark_runs(self.list_untimed_runs(), trust=True)
            if self.benchmark
            else {}
        )

    def show_preview(self) -> None:
        seed_count = len(self.spec.seeds)
        pending = {
            v: seed_count - sum(is_finished(v.get_directory(s)) for s in v.plan.runs)
            for v in self.variants
        }
        if count := sum(pending.values()):
            steps = sum(n * variant.choice.method.steps for variant, n in pending.items())
            print(
                f"Then {count} runs to compress ({', '.join(self.spec.compress)}), with {steps:,} "
                "steps of recovery in all. No estimate includes them."
            )
        finished_count = sum(
            is_finished(run.job.directory) for plan in self.plans for run in plan.runs.values()
        )
        if self.benchmark and (
            count := count
            + seed_count * len(self.plans)
            - finished_count
            + len(self.list_untimed_runs())
        ):
            print(f"Last, {count} runs to time, one after another, on this machine.")
