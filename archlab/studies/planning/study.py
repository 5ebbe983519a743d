"""Run a study: match budgets, tune, train each seed, compress, benchmark and report."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from archlab.config.composition import Config, is_execution_key
from archlab.errors import ExecutionError, InvalidInputError
from archlab.evaluation.metrics import get_validation_loss
from archlab.launch.launcher import Failures, Launcher
from archlab.launch.local import Local
from archlab.launch.stored import report_kept_defaults
from archlab.runs import storage
from archlab.runs.defaults import StoredDefaults
from archlab.runtime import distributed
from archlab.runtime.snapshot import use_snapshot
from archlab.studies.planning import preview, stages, stored
from archlab.studies.planning.deployment import Deployment
from archlab.studies.planning.matching import BudgetMatcher
from archlab.studies.planning.plan import SENTINELS, ArmPlan, StudyContext, Trial, prefix_errors
from archlab.studies.planning.spec import StudySpec
from archlab.studies.planning.tuning import tune_learning_rates
from archlab.studies.reports import tables
from archlab.studies.reports.reporting import check_report_directory, report
from archlab.studies.reports.runs import group_by
from archlab.training.job import lock_run_directory
from archlab.training.logger import TableRows
from archlab.training.provenance import record_verification


class Study:
    """A study's runs. The constructor validates them, and neither trains nor writes files."""

    def __init__(
        self, spec: StudySpec, out: Path, conf: list[Path], launcher: Callable[[Config], Launcher]
    ) -> None:
        if distributed.is_launched():
            raise InvalidInputError(
                "A study starts its own ranks. Run it as one process, without torchrun or srun, "
                "and add trainer=ddp or launcher=slurm."
            )
        self.spec, self.out = spec, out
        self.base = {
            key: o for key, o in spec.base.items() if not is_execution_key(stages.strip_prefix(key))
        }
        # Before any data is read.
        stored.check_same_study(out, spec.name, self.base, data_is_known=True)
        with use_snapshot() as self.snapshot:
            self.plans = self.build_plans(conf)
        self.check_directory()
        check_report_directory(out)
        metrics = {metric for plan in self.plans for metric in plan.metrics}
        if spec.metric and spec.metric not in metrics:
            raise InvalidInputError(
                f"No arm is scored by {spec.metric}. Use {', '.join(sorted(metrics))}."
            )
        self.deployment = Deployment(spec, self.plans, self.plans[0].context)
        report_kept_defaults(self.plans[0].context.defaults, "The study")
        self.launcher = launcher(self.plans[0].config)
        parallel = self.launcher.parallel if isinstance(self.launcher, Local) else "auto"
        if spec.match and spec.match.by == "time" and parallel not in ("auto", 1):
            raise InvalidInputError(
                f"Arms are timed alone, but under launcher.parallel={parallel} they would compete "
                "for devices. To match by time, set launcher.parallel=auto."
            )
        self.failures: Failures = {}

    def build_plans(self, conf: list[Path]) -> list[ArmPlan]:
        """Plan each arm under the defaults that the study was created with."""
        spec = self.spec
        defaults = StoredDefaults(stored.read_study_runs(self.out, conf), SENTINELS)
        varied = {stages.strip_prefix(key) for overrides in spec.arms.values() for key in overrides}
        context = StudyContext(
            spec.name, self.out, conf, defaults, sorted(filter(is_execution_key, varied))
        )

        def plan_arms() -> list[ArmPlan]:
            return [
                ArmPlan(name, spec.base | overrides, overrides, context)
                for name, overrides in spec.arms.items()
            ]

        plans = plan_arms()
        return plan_arms() if defaults.changes else plans

    def check_directory(self) -> None:
        data_is_known = stored.has_data(self.out, [plan.corpus.hashes for plan in self.plans])
        stored.check_same_study(self.out, self.spec.name, self.base, data_is_known)

    def show_preview(self) -> None:
        """Print the plan and its estimated time. Only matching by time launches runs."""

        def have_ended(trials: Sequence[Trial]) -> bool:
            return all(trial.has_ended for trial in trials)

        with use_snapshot(self.snapshot):
            self.match_budgets()
            tuning = self.spec.tune
            if not tuning or tune_learning_rates(
                self.plans, tuning, self.spec.seeds[0], have_ended
            ):
                self.plan_seeds()
            preview.show_plan(self.spec, self.plans)
            preview.show_estimate(self.spec, self.plans, self.launcher)
            self.deployment.show_preview()

    def run(self) -> None:
        with use_snapshot(self.snapshot), lock_run_directory(self.out):
            self.check_directory()
            self.match_budgets()
            preview.show_plan(self.spec, self.plans)
            if self.spec.tune:
                tune_learning_rates(
                    self.plans, self.spec.tune, self.spec.seeds[0], self.record_and_run_trials
                )
            runs = self.plan_seeds()
            for trial in runs:  # log the best tuning runs, and runs that predate the logger
                if (result := trial.read_result())["status"] == "finished":
                    trial.recipe.logger.backfill_run(trial.job, result)
            self.record_and_run_trials(runs)
            self.write_manifest()
            deployment_failures = self.deployment.compress_runs() | self.deployment.benchmark_runs()
            self.write_report(runs)
            tuning = [t for plan in self.plans for t in plan.tuning.values() if not t.has_ended]
            unfinished = {
                trial.job.directory: f"\n  {trial.job.name}: {self.describe_failure(trial)}"
                for trial in (*runs, *tuning)
                if trial.read_result()["status"] != "finished"
            }
        unfinished |= {
            directory: f"\n  {message}" for directory, message in deployment_failures.items()
        }
        if unfinished:
            raise ExecutionError(f"These runs did not finish:{''.join(unfinished.values())}")

    def match_budgets(self) -> None:
        """Reset the plans, match their budgets, and check that the launcher can run each arm."""
        self.failures.clear()
        for plan in self.plans:
            plan.reset()
            plan.notes += plan.caveats
        if self.spec.match:
            BudgetMatcher(self.spec.match, self.run_trials)(self.plans)
        lr = self.spec.tune.lr[0] if self.spec.tune else None
        first_trials = {plan: plan.build_trial(self.spec.seeds[0], lr) for plan in self.plans}
        for arm, *duplicates in group_by(self.plans, lambda plan: first_trials[plan].job.directory):
            if duplicates:
                raise InvalidInputError(
                    f"The arms {arm.name} and {duplicates[0].name} are the same. Remove one."
                )
            with prefix_errors(arm.name):
                for trial in (*first_trials[arm].pretraining, first_trials[arm]):
                    if trial.is_ready:
                        self.launcher.validate_job(trial.job)
                    else:
                        self.launcher.check_recipe(trial.recipe)
                        trial.recipe.order.get_lengths(0)

    def plan_seeds(self) -> list[Trial]:
        """Return a trial per seed and arm. The best tuning run serves as the first seed.

        Trials are ordered by seed, so that an interrupted study has paired runs.
        """
        seeds = self.spec.seeds
        for plan in self.plans:
            if plan.tuning and plan.lr is None:  # its lowest rate reports the failure
                plan.runs = {seeds[0]: plan.build_trial(seeds[0], min(plan.tuning))}
            else:
                plan.runs = {seed: plan.build_trial(seed, plan.lr) for seed in seeds}
        return [plan.runs[seed] for seed in seeds for plan in self.plans if seed in plan.runs]

    def select_pending(self, trials: Sequence[Trial]) -> list[Trial]:
        """Return the `trials` that have not ended. Only the next command retries a failure."""
        return [t for t in trials if t.job.directory not in self.failures and not t.has_ended]

    def run_trials(self, trials: Sequence[Trial]) -> bool:
        """Run `trials` stage by stage. Shared pretraining is trained once."""
        if parents := [trial.parent for trial in trials if trial.parent]:
            self.run_trials(parents)
        for trial in (t for t in trials if t.is_ready):
            record_verification(trial.job, trial.resolved_recipe, trial.read_result())
        if jobs := {t.job.directory: t.job for t in self.select_pending(trials) if t.is_ready}:
            self.failures |= self.launcher(list(jobs.values()))
        return True

    def record_and_run_trials(self, trials: Sequence[Trial]) -> bool:
        """Write study.json before running `trials`, so that reports work during training."""
        if self.select_pending(trials):
            self.write_manifest()
        return self.run_trials(trials)

    def write_manifest(self) -> None:
        spec, match = self.spec, self.spec.match
        arms = [arm for plan in self.plans for arm in self.deployment.describe_arms(plan)]
        content = {
            "format": storage.FORMAT_VERSION,
            "name": spec.name,
            "question": spec.question,
            "metric": spec.metric,
            "match": {"by": match and match.by, "solve": match and match.solve}
            | {"per": match and " ".join(match.per)},
            "seeds": spec.seeds,
            "base": self.base,
            "compress": {
                name: {"method": choice.settings, "explicit_keys": choice.explicit_keys}
                for name, choice in self.deployment.choices.items()
            },
            "arms": stored.keep_finished_arms(arms, stored.read_study(self.out)),
        }
        storage.write_text(self.out / "study.json", json.dumps(content, indent=2) + "\n")

    def write_report(self, runs: list[Trial]) -> None:
        comparison = report([self.out], self.out, back_up_conflicts=True)
        trials = [
            [plan.name, lr, val and get_validation_loss(val), lr == plan.lr]
            for plan in self.plans
            for lr, trial in sorted(plan.tuning.items())
            for val in [trial.read_result().get("val")]
        ]
        loss = "nll" if "nll" in self.plans[0].metrics else "log_rank"
        logged_tables: dict[str, TableRows] = {"comparison": [comparison.columns, *comparison.rows]}
        logged_tables |= {
            t.title.lower(): [t.headings, *t.rows] for t in tables.build_results(comparison)[:2]
        }
        logged_tables |= (
            {"tuning": [["arm", "lr", f"val/{loss}", "chosen"], *trials]} if trials else {}
        )
        runs[0].recipe.logger.log_comparison(self.out, self.spec.name, logged_tables)

    def describe_failure(self, trial: Trial) -> str:
        if trial.parent and not trial.is_ready:
            return f"In pretraining: {self.describe_failure(trial.parent)}"
        return self.failures.get(trial.job.directory) or trial.read_result().get(
            "message", "See above."
        )
