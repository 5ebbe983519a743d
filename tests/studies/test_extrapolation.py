import numpy as np
import pyarrow.parquet
import pytest
from synthetic import write_arm

from archlab.studies.reports import cells, figures, tables
from archlab.studies.reports.arms import find
from archlab.studies.reports.comparison import compare


def write_and_compare(directory, source, target, arms=({},), **result_fields):
    """Write and compare `arms`. Synthetic targets have 4 to 15 tokens, and sources one more."""
    for n, keys in enumerate(arms):
        result = {"longest_trained": {"source": source, "target": target}, **result_fields}
        write_arm(directory / str(n), keys, (0, 1), skill=0.9, result=result, examples=40)
    return compare(find([directory]), "exact_match")


@pytest.mark.parametrize(
    ("source", "target", "side", "column"),
    [(10, 9, "source", "source_tokens"), (16, 9, "target", "tokens")],
)
def test_scores_are_split_at_max_training_length(tmp_path, source, target, side, column):
    [actual] = write_and_compare(tmp_path, source, target).extrapolations.values()
    assert (actual.side, actual.max_length) == (side, source if side == "source" else target)
    rows = pyarrow.parquet.read_table(list(tmp_path.rglob("test.parquet"))).to_pydict()
    is_correct = np.array(rows["exact_match"])
    is_longer = np.array(rows[column]) > actual.max_length
    assert actual.within.value == pytest.approx(is_correct[~is_longer].mean())
    assert actual.beyond.value == pytest.approx(is_correct[is_longer].mean())


@pytest.mark.parametrize(("longest", "within"), [(16, None), (2, cells.BLANK)])
def test_table_when_no_or_all_examples_exceed_training_length(tmp_path, longest, within):
    tables_by_title = {
        table.title: table
        for table in tables.build_results(write_and_compare(tmp_path, longest, longest))
    }
    table = tables_by_title.get("Beyond the training length")
    assert (table and table.rows[0][2]) == within


def test_pretrained_arm_has_no_extrapolation(tmp_path):
    assert not write_and_compare(tmp_path, 10, 9, init={"name": "first"}).extrapolations


def test_length_figure_facets_by_architecture_and_marks_training_length(tmp_path):
    arms = [{"arch": arch, "position": p} for arch in ("a", "b") for p in "stuvwxy"]
    comparison = write_and_compare(tmp_path, 10, 9, arms)
    figure, _ = figures.lengths(comparison, comparison.study.arms)
    assert [ax.get_title() for ax in figure.axes] == ["a", "b"]
    for ax in figure.axes:
        *curves, boundary = ax.lines
        assert len(curves) == 7 and list(boundary.get_xdata()) == [10.5, 10.5]
        assert list(curves[0].get_xdata()) == list(range(5, 17))


def test_active_parameters_column_requires_sparse_arm(tmp_path):
    write_arm(tmp_path / "dense", {"ffn": "relu"}, [0], examples=5)
    write_arm(tmp_path / "moe", {"ffn": "moe"}, [0], examples=5, result={"active_parameters": 4e5})
    assert "Active params" not in tables.build_summary(find([tmp_path / "dense"]).arms).headings
    table = tables.build_results(compare(find([tmp_path])))[0]
    assert [row[table.headings.index("Active params")] for row in table.rows] == ["400k", "1.00M"]
