"""The conclusions and caveats of a comparison, as sentences."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING

from archlab.runs import migrations
from archlab.studies.reports.arms import StudyResults
from archlab.studies.reports.cells import (
    FRACTIONS,
    METRICS,
    format_duration,
    format_p_value,
    format_quantity,
    format_score,
)
from archlab.studies.reports.runs import (
    Arm,
    RunRecord,
    group_by,
    group_comparable,
    list_budget_keys,
    sanitize_text,
    select_loss_metric,
)

if TYPE_CHECKING:
    from archlab.studies.reports.comparison import Comparison, Difference

# Each budget's display name, and the maximum ratio at which two values count as equal.
BUDGETS = {
    "parameters": ("parameters", 1.02),
    "active_parameters": ("active parameters", 1.02),
    "train_flops": ("training FLOPs", 1.05),
    "train_seconds": ("training time", 1.1),
    "train_tokens": ("training tokens", 1.02),
}
MATCHED_RESULT_KEYS = {"flops": "train_flops", "time": "train_seconds"}


def verdicts(comparison: "Comparison") -> Iterator[str]:
    arms, metric = comparison.study.arms, comparison.metric
    name, groups = METRICS[metric], group_comparable(arms, metric)
    if not groups:
        yield "No run has finished, so there is nothing to compare."
    yield from explain_unranked(arms, metric)
    if unscored := [arm for arm in arms if arm.finished and metric not in comparison.scores[arm]]:
        yield f"No verdict on {join_names(unscored)}: no {name} was recorded."
    if no_ci := [arm for g in groups for arm in g if not comparison.scores[arm][metric].noise]:
        yield (
            f"No verdict on {join_names(no_ci)}: one finished seed (or one test example) gives no "
            "interval and no winner. Run three seeds or more."
        )
    if len(groups) == 1 and len(groups[0]) > 2:
        yield from (f"{arm.name} is best on {name}." for arm in comparison.winners)
    yield from (_format_verdict(difference, metric) for difference in comparison.differences)
    if sizes := comparison.list_detectable_effects():
        pair_note = ", depending on the pair" * (len(sizes) > 1)
        yield (
            "The smallest difference this study could detect is about "
            f"{_format_range(metric, sizes)} {_get_unit(metric)}{pair_note}. Two more seeds would "
            "bring that to about "
            f"{_format_range(metric, comparison.list_detectable_effects(extra_seeds=2))}."
        )


def _format_verdict(difference: "Difference", metric: str) -> str:
    a, b, estimate = difference.first, difference.second, difference.estimate
    if difference.winner:
        a, b = difference.winner, b if difference.winner is a else a
        value = abs(estimate.value)
    else:
        value = estimate.value
    low, high = (format_score(metric, value + sign * estimate.get_margin(), 1) for sign in (-1, 1))
    p = f"p = {format_p_value(difference.p)}".replace("= <", "< ")
    evidence = f"95% interval {low} to {high}, corrected {p}"
    if difference.winner:
        text = f"{a.name} beats {b.name} by {_format_amount(metric, value)} ({evidence})."
        if unequal := list(_iterate_budget_ratios(a, b)):
            text += f" It has {_join_items(unequal)}."
    elif not estimate.get_margin():
        text = f"No detectable difference between {a.name} and {b.name}: they score exactly alike."
    else:
        text = (
            f"No detectable difference between {a.name} and {b.name} "
            f"({_format_amount(metric, value, '+')}, {evidence})."
        )
        if estimate.get_margin() < abs(value):
            text += " The interval excludes zero, but among several comparisons one may by chance."
    exclusions = [f" Left out of {arm.name}: {arm.exclusions}." for arm in (a, b) if arm.exclusions]
    return text + "".join(exclusions)


def _format_amount(metric: str, value: float, sign: str = "") -> str:
    return f"{format_score(metric, value, 1, sign)} {_get_unit(metric)}"


def _get_unit(metric: str) -> str:
    if metric in FRACTIONS:
        return f"points of {METRICS[metric]}"
    return "nats per token" if metric == "nll" else METRICS[metric]


def _format_range(metric: str, values: list[float]) -> str:
    return " to ".join(
        dict.fromkeys(format_score(metric, bound(values), 1) for bound in (min, max))
    )


def _iterate_budget_ratios(a: Arm, b: Arm) -> Iterator[str]:
    for key in list_budget_keys([a, b]):
        (name, tolerance), x, y = BUDGETS[key], a.get_mean(key), b.get_mean(key)
        if x and y and max(x / y, y / x) > tolerance:
            yield f"{x / y:.3g}× the {name}"


def explain_unranked(arms: Sequence[Arm], metric: str) -> Iterator[str]:
    """Yield the reason why some `arms` are not comparable on `metric`, if there is one."""
    groups = group_comparable(arms, metric)
    if len(groups) > 1:
        bases = [group[0].get_conditions(metric) for group in groups]
        cause = next(key for key in bases[0] if len({basis[key] for basis in bases}) > 1)
        remedy = " Use metric=bits_per_byte or a text metric." if cause == "tokenizers" else ""
        if cause == "scored spans of text" and select_loss_metric(chain(*groups)) == "log_rank":
            cause = "queries or candidates"
        group_names = _join_items([f"[{join_names(group)}]" for group in groups])
        yield f"Not ranked against each other, because their {cause} differ: {group_names}.{remedy}"


def describe_failures(arms: Iterable[Arm]) -> Iterator[str]:
    """Yield a line for each run that has no test scores."""
    for arm in arms:
        for run in arm.runs:
            if run.state != "finished":
                message = sanitize_text(run.result.get("message") or "")[:400]
                directory = sanitize_text(run.folder)
                yield f"{arm.name}, seed {run.seed}: {run.state} ({directory}). {message}".strip()


def caveats(study: StudyResults) -> Iterator[str]:
    arms = [arm for arm in study.arms if arm.finished]
    if len(arms) > 1:
        yield from _iterate_budget_caveats(study, arms)
        yield from _iterate_condition_caveats(arms)
    yield from list_version_caveats(arms)
    yield from format_notes(study.arms)


def format_notes(arms: Iterable[Arm]) -> Iterator[str]:
    """Yield each distinct note on `arms`, prefixed with the names of the arms that have it."""
    pairs = [(note, arm) for arm in arms for note in dict.fromkeys(_iterate_notes(arm))]
    for group in group_by(pairs, lambda pair: pair[0]):
        yield f"{join_names([arm for _, arm in group])}: {group[0][0]}"


def _iterate_budget_caveats(study: StudyResults, arms: list[Arm]) -> Iterator[str]:
    by, per = study.match.get("by", ""), study.match.get("per", "").split()
    matched = (
        MATCHED_RESULT_KEYS.get(by, by)
        if by != "active_parameters" or by in list_budget_keys(arms)
        else "parameters"
    )
    trained = [arm for arm in arms if not arm.is_compressed]
    for key in list_budget_keys(arms):
        name, tolerance = BUDGETS[key]
        with_cost = [arm for arm in arms if arm.get_mean(key)] or arms  # not an untrained baseline
        amounts = sorted((arm.get_mean(key) or 0, arm.name) for arm in with_cost)
        (low, smallest), (high, largest) = amounts[0], amounts[-1]
        if key == matched and low and trained:
            solved = f", by solving for {study.match['solve']}" if "solve" in study.match else ""
            subject = f"Arms with the same {_join_items(per)}" if per else "Arms"
            groups = group_by(
                [arm for arm in trained if arm in with_cost],
                lambda arm: tuple(map(arm.settings.get, per)),
            )
            group_costs = [[arm.get_mean(key) or 0 for arm in group] for group in groups]
            error = max((max(group) / min(group) for group in group_costs), default=1) - 1
            phase = " before compression" * (trained != arms)
            yield f"{subject} were matched in {name}{phase}{solved}, to within {error:.1%}."
        if (key != matched or per or trained != arms) and high > low * tolerance:
            fmt = format_duration if key == "train_seconds" else format_quantity
            yield f"Unequal {name}: from {fmt(low)} ({smallest}) to {fmt(high)} ({largest})."


def _iterate_condition_caveats(arms: list[Arm]) -> Iterator[str]:
    runs = [run for arm in arms for run in arm.finished]

    trained = [run for run in runs if not run.is_compressed]

    def is_varied(*keys: str, subset: list[RunRecord] = runs) -> bool:
        return len({str([run.result.get(key) for key in keys]) for run in subset}) > 1

    if is_varied("identity.data.train"):
        yield "The arms' training data differ."
    if is_varied("identity.data.val_spans"):
        noun = (
            "queries or candidates" if select_loss_metric(arms) == "log_rank" else "spans of text"
        )
        yield f"The arms' validation losses cover different {noun}, and are not comparable."
    if select_loss_metric(arms) == "bits_per_byte":
        yield "The arms' tokenizers differ: compare bits per byte, not token counts or NLL."
    if is_varied("hardware.device", "hardware.devices", "hardware.threads", subset=trained):
        yield "The runs' hardware differs, so their training times and speeds are not comparable."
    if is_varied("compiled", "cuda_graphs", subset=trained):
        yield "Only some runs were compiled or used CUDA graphs, which favours their times."
    if len({bool(run.result.get("halves")) for run in trained}) > 1:
        yield "Only some runs gave each half of a batch its own cores, which favours their times."
    if is_varied("kernel", subset=trained):
        yield "The runs' attention kernels differ, which shows in their times and memory."
    if is_varied("precision", subset=trained):
        yield "The runs' numerical precision differs."
    if not any(arm.tuning for arm in arms) and len({r.config.get("optim.lr") for r in runs}) == 1:
        yield "All arms share one learning rate, which may suit some better than others."


def list_version_caveats(arms: Iterable[Arm]) -> Iterator[str]:
    """Yield a caveat if finished runs used different versions of torch or of the code."""
    runs = [run for arm in arms for run in arm.finished]
    versions = {sanitize_text(v) for run in runs if (v := run.result.get("versions.torch"))}
    if len({version.partition("+")[0] for version in versions}) > 1:
        yield (
            f"The runs used torch {_join_items(sorted(versions))}, so their times and speeds are "
            "not comparable."
        )
    hashes = {
        (sanitize_text(name), str(value)) for run in runs for name, value in run.modules.items()
    }
    edited = [group[0][0] for group in group_by(sorted(hashes), lambda pair: pair[0]) if group[1:]]
    if len({run.behaviour is None for run in runs}) > 1:
        edited = ["archlab"]  # the two kinds of record hash modules differently
    if edited:
        yield f"The runs used different versions of {_join_items(edited)}."


def _iterate_notes(arm: Arm) -> Iterator[str]:
    yield from arm.notes
    for run in arm.finished:
        yield from map(sanitize_text, run.result.get("notes") or [])
        if run.is_compressed:
            steps = run.get_number("compression.steps")
            recovery = f", with {steps:,} steps of recovery" if steps else ""
            yield f"Training costs are the source's plus those of compressing it{recovery}."
        if "teacher.name" in run.result:
            flops, student_flops = arm.get_mean("teacher.train_flops"), arm.get_mean("train_flops")
            teacher_cost = (
                f"{format_quantity(flops)} FLOPs, {flops / student_flops:.3g}× the student's"
                if flops and student_flops
                else "an unknown cost"
            )
            yield f"Distilled from a teacher, whose own training is not counted: {teacher_cost}."
        if name := run.result.get("init.uncounted"):
            yield sanitize_text(f"Starts from {name}, whose cost is not counted.")
        for key, count in run.result.items():
            if key.startswith("skipped.") and count:
                yield sanitize_text(f"Examples skipped ({key.removeprefix('skipped.')}): {count}.")
    for key, phrase in (("init", "start from one trained model"), ("teacher", "have one teacher")):
        hashes = [run.result.get(f"identity.{key}") for run in arm.finished]
        if len(hashes) > 1 and hashes[0] and hashes.count(hashes[0]) == len(hashes):
            yield f"All seeds {phrase}, so intervals leave out its luck."
    if len({migrations.is_unprobed_result(run.result) for run in arm.finished}) > 1:
        yield "Seeds from archlab 0.3.1 or earlier were verified only by first steps and scores."
    if arm.finished and any(run.state == "diverged" for run in arm.runs):
        yield "Means leave out the diverged runs, which flatters the arm."
    rates = sorted(lr for lr, _ in arm.tuning)
    if len(rates) > 1 and arm.lr in (rates[0], rates[-1]):
        yield "The chosen learning rate is at the edge of those tried; a better one may lie beyond."


def join_names(arms: Sequence[Arm]) -> str:
    return _join_items([arm.name for arm in arms])


def _join_items(items: Sequence[str], limit: int = 8) -> str:
    if len(items) > limit:
        items = [*items[: limit - 1], f"{len(items) - limit + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
