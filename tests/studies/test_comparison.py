import json
import re

import numpy as np
import pytest
from synthetic import write_arm, write_run

from archlab.errors import InvalidInputError
from archlab.studies.reports import cells, tables, verdicts
from archlab.studies.reports.arms import StudyResults, find
from archlab.studies.reports.comparison import compare


def write_and_compare(directory, arms, **options):
    """Write an arm for each name, with its options, and compare them."""
    for i, (name, arm_options) in enumerate(arms.items()):
        write_arm(directory / str(i), {"arch": name}, **{"examples": 30} | arm_options)
    return compare(find([directory]), **options)


def render_conclusions(comparison):
    study = comparison.study
    return "\n".join([*verdicts.verdicts(comparison), *verdicts.caveats(study)])


def get_pair_names(comparison):
    return {(d.first.name, d.second.name) for d in comparison.differences}


@pytest.mark.parametrize("metric", ["chrf", "nll"])
def test_only_true_differences_are_significant(tmp_path, metric):
    arms = {"a": {"skill": 0.2}, "good": {"skill": 0.98}, "b": {"skill": 0.2}}
    comparison = write_and_compare(tmp_path, arms, metric=metric)
    text = render_conclusions(comparison)
    assert "good is best" in text and "good beats a by" in text and "good beats b by" in text
    assert "No detectable difference between a and b" in text
    effects = [difference.detectable_effect for difference in comparison.differences]
    low, high = (cells.format_score(metric, bound(effects), 1) for bound in (min, max))
    assert f"could detect is about {low} to {high} " in text
    assert 0 < max(comparison.list_detectable_effects(extra_seeds=2)) < max(effects)
    assert tables.build_results(comparison)[0].bold == {(2, 5)}


def test_rows_contain_mean_recorded_scores(tmp_path):
    comparison = write_and_compare(tmp_path, {"a": {}})
    [row] = [dict(zip(comparison.columns, row, strict=True)) for row in comparison.rows]
    results = [json.loads(path.read_text()) for path in tmp_path.rglob("result.json")]
    for name in results[0]["test"].keys() - {"signatures"}:
        assert row[f"test.{name}"] == pytest.approx(np.mean([r["test"][name] for r in results]))
    assert row["test.bleu.low"] < row["test.bleu"] < row["test.bleu.high"]
    assert row["test.accuracy"] is None  # these runs have no infilling objective
    assert {type(value) for value in row.values()} <= {str, int, float, type(None)}


def test_single_seed_has_no_interval_or_winner(tmp_path):
    comparison = write_and_compare(
        tmp_path, {"a": {"skill": 0.1, "seeds": [0]}, "b": {"seeds": [0]}}
    )
    assert not comparison.differences and not comparison.winners
    assert "No verdict on a and b" in render_conclusions(comparison)
    assert "±" not in str(tables.build_results(comparison))


def test_different_seeds_are_unpaired_and_exclusions_are_reported(tmp_path):
    write_run(tmp_path / "lost", {"arch": "b"}, seed=2, status="diverged")
    comparison = write_and_compare(tmp_path, {"a": {}, "b": {"seeds": [0, 1]}})
    [difference], (a, b) = comparison.differences, comparison.study.arms
    assert not difference.is_paired
    assert difference.estimate.value == pytest.approx(
        a.get_mean("test.bleu") - b.get_mean("test.bleu")
    )
    assert "Left out of b: 1 diverged." in render_conclusions(
        comparison
    ) and "flatters" in render_conclusions(comparison)


@pytest.mark.parametrize(
    ("changed", "metric", "refusal"),
    [
        ("test", "bleu", "test data differ"),
        ("test_spans", "bits_per_byte", "spans of text differ"),
        ("tokenizer", "nll", "tokenizers differ: .*metric=bits_per_byte"),
        ("tokenizer", "bits_per_byte", None),
        ("tokenizer", "bleu", None),
    ],
)
def test_only_comparable_arms_are_ranked(tmp_path, changed, metric, refusal):
    arms = {"a": {"seeds": [0, 1]}, "b": {"seeds": [0, 1], "hashes": {changed: "other"}}}
    comparison = write_and_compare(tmp_path, arms, metric=metric)
    assert get_pair_names(comparison) == (set() if refusal else {("a", "b")})
    assert bool(re.search(f"Not ranked.*{refusal or ''}", render_conclusions(comparison))) == bool(
        refusal
    )
    headings = tables.build_summary(comparison.study.arms).headings
    assert ("Test set" in headings) == ("Val NLL" in headings) == (changed != "tokenizer")


@pytest.mark.parametrize(
    ("options", "caveat"),
    [
        ({"parameters": 2_000_000}, "Unequal parameters: from 1.00M (a) to 2.00M (b)."),
        ({"result": {"train_flops": 9e12}}, "Unequal training FLOPs"),
        (
            {"result": {"train_seconds": 7200}},
            "Unequal training time: from 50.0s (a) to 2.00h (b).",
        ),
        ({"result": {"hardware": {"device": "H100"}}}, "hardware differs"),
        ({"result": {"compiled": True}}, "Only some runs were compiled"),
        ({"result": {"kernel": "tiled"}}, "attention kernels differ"),
        ({"result": {"halves": True}}, "Only some runs gave each half"),
        ({"result": {"notes": ["A bag of words."]}}, "b: A bag of words."),
        ({"result": {"skipped": {"too long": 4}}}, "too long"),
        ({"hashes": {"train": "other"}}, "training data differ"),
        ({"hashes": {"val_spans": "other"}}, "validation losses cover different spans"),
    ],
)
def test_unequal_conditions_add_caveat(tmp_path, options, caveat):
    small = {"seeds": [0], "examples": 2}
    assert caveat not in render_conclusions(
        write_and_compare(tmp_path / "equal", {"a": small, "b": small})
    )
    assert caveat in render_conclusions(
        write_and_compare(tmp_path / "unequal", {"a": small, "b": small | options})
    )


def test_language_models_are_compared_in_bits_per_byte(tmp_path):
    assert write_and_compare(tmp_path, {"a": {"generates": False}}).metric == "bits_per_byte"
    with pytest.raises(
        InvalidInputError, match=r"metric=bleu is not a test score.*bits_per_byte, nll"
    ):
        compare(find([tmp_path]), "bleu")


@pytest.mark.parametrize(
    ("reader", "metric"),
    [("generated.Scan", "exact_match"), ("recall.Recall", "exact_match"), ("Table", "bleu")],
)
def test_default_metric_depends_on_task(tmp_path, reader, metric):
    write_run(tmp_path / "a", {"data._target_": f"archlab.data.{reader}"}, examples=2)
    assert compare(find([tmp_path])).metric == metric


def test_size_grid_fits_law_per_family_and_pairs_differ_in_one_key(tmp_path):
    for arch, exponent in {"a": 0.1, "b": 0.3}.items():
        for width in (1, 2, 4):
            skill = np.exp(0.01 - (width**2) ** -exponent)
            options = {"skill": skill, "parameters": 1000 * width**2, "generates": False}
            write_arm(tmp_path / f"{arch}{width}", {"arch": arch, "size.width": width}, **options)
    comparison = compare(find([tmp_path]))
    laws = {f.family: f.law.exponent.value for f in comparison.laws if f.axis == "train_flops"}
    assert laws == pytest.approx({"a": 0.1, "b": 0.3}, abs=0.01)
    assert len(get_pair_names(comparison)) == 7
    assert all(len({*a.split()} & {*b.split()}) == 1 for a, b in get_pair_names(comparison))
    baseline_pairs = get_pair_names(compare(find([tmp_path]), baseline="b size.width=4"))
    assert len(baseline_pairs) == 5 and {b for _, b in baseline_pairs} == {"b size.width=4"}
    with pytest.raises(InvalidInputError, match=r"Did you mean b size\.width=4"):
        compare(find([tmp_path]), baseline="b width=4")


def test_budget_caveat_respects_match_per(tmp_path):
    for size, parameters in (("tiny", 1000), ("small", 8000)):
        for arch, factor in (("a", 1), ("b", 1.01)):
            keys = {"arch": arch, "size": size}
            write_run(tmp_path / size / arch, keys, parameters=parameters * factor, examples=2)
    study = StudyResults(find([tmp_path]).arms, match={"by": "parameters", "per": "size"})
    matched, unequal, *_ = verdicts.caveats(study)
    assert matched == "Arms with the same size were matched in parameters, to within 1.0%."
    assert unequal.startswith("Unequal parameters: from 1.00k")
