import numpy as np
import pytest

from archlab.evaluation import retrieval
from archlab.evaluation.linear_probe import LinearProbe

NAMES = list("abcd")


def test_rank_uses_best_correct_candidate_and_ignores_other_correct_ones(monkeypatch):
    monkeypatch.setattr(retrieval, "MAX_CHUNK_SCORES", 8)
    scores = np.array([[4, 3, 2, 1]] * 4 + [[1, 1, 0, 1]], float)
    actual = retrieval.rank_candidates(scores, np.eye(4), [[0], [2], [3, 1], [], [0, 1]], NAMES)
    assert actual.ranks.tolist() == [1, 3, 2, 5, 2]
    assert actual.top_candidates == [*"aaaad"] and actual.metadata == {"candidates": 4}


def test_collapsed_vectors_rank_last_and_nan_vectors_give_nan():
    vectors, correct_indices = 0.5 + 1e-8 * np.eye(4), [[i] for i in range(4)]
    assert (
        retrieval.rank_candidates(vectors, vectors, correct_indices, NAMES).ranks.tolist()
        == [4] * 4
    )
    assert np.isnan(
        retrieval.rank_candidates(np.nan * vectors, vectors, correct_indices, NAMES).ranks
    ).all()


def test_probe_matches_sklearn_logistic_regression():
    linear_model = pytest.importorskip("sklearn.linear_model")
    generator = np.random.default_rng(0)
    labels = generator.integers(3, size=90)
    probe = LinearProbe(generator.normal(size=(90, 5)) + np.eye(3, 5)[labels], labels)
    for penalty, weights in probe.iterate_fits():
        reference = linear_model.LogisticRegression(alpha=90 * penalty, tol=1e-8)
        reference.fit(probe.inputs[:, :-1], labels)
        assert weights[:, :-1] == pytest.approx(reference.coef_, abs=5e-3)
