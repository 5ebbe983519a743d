"""Score embeddings by the rank of the correct answer.

Candidates are either the split's own, ranked by cosine similarity, or classes, ranked by a linear
probe.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from archlab import build
from archlab.data.corpus import Corpus, prepare_split
from archlab.data.objectives.contrastive import RankingSplit
from archlab.data.split import Split
from archlab.decoding.vectors import compute_embeddings
from archlab.evaluation.linear_probe import LinearProbe
from archlab.inference.predictor import Predictor
from archlab.runtime import distributed

TIE_TOLERANCE = 1e-6  # smaller score differences are rounding error
MAX_CHUNK_SCORES = 2**22


@dataclass(frozen=True)
class Ranking:
    ranks: np.ndarray  # [n], 1-based
    top_candidates: list[str]  # [n]
    metadata: dict[str, float] = field(default_factory=dict)


def rank_candidates(
    queries: np.ndarray,
    candidates: np.ndarray,
    correct_indices: Sequence[Sequence[int]],
    names: list[str],
) -> Ranking:
    """Return the rank, by dot product, of each query's best candidate in `correct_indices`.

    Ties count against the correct candidate, so identical vectors rank last, not first.
    """
    all_ranks, top_candidates = [], []
    chunk_size = max(MAX_CHUNK_SCORES // len(candidates), 1)
    for start in range(0, len(queries), chunk_size):
        scores = queries[start : start + chunk_size] @ candidates.T
        is_incorrect = np.ones(scores.shape, bool)
        for row, indices in zip(
            is_incorrect, correct_indices[start : start + chunk_size], strict=True
        ):
            row[list(indices)] = False
        best_correct = np.where(is_incorrect, -np.inf, scores).max(1, keepdims=True)
        chunk_ranks = 1 + (is_incorrect & (scores >= best_correct - TIE_TOLERANCE)).sum(1)
        all_ranks.append(np.where(np.isnan(scores).any(1), np.nan, chunk_ranks))
        top_candidates += [names[i] for i in (scores + TIE_TOLERANCE * is_incorrect).argmax(1)]
    return Ranking(np.concatenate(all_ranks), top_candidates, {"candidates": len(candidates)})


def embed_across_ranks(
    predictor: Predictor, inputs: Sequence[Sequence[int]], side: str
) -> np.ndarray:
    local_slice = slice(distributed.get_rank(), None, distributed.get_world_size())
    return (
        distributed.all_reduce_sum(compute_embeddings(predictor.decoder, inputs, side, local_slice))
        .double()
        .numpy()
    )


def index_unique_texts(texts: Sequence[str]) -> dict[str, int]:
    return {text: index for index, text in enumerate(dict.fromkeys(texts))}


def rank_by_retrieval(predictor: Predictor, split: RankingSplit) -> Ranking:
    """Rank the distinct targets for each source, or the sources for each first target.

    A candidate is correct if any row pairs it with the query.
    """
    assert split.text is not None
    references = split.get_references(np.arange(len(split)))
    source_texts = split.text.sources.to_strings()
    sources = index_unique_texts(source_texts)
    targets = index_unique_texts([text for row_references in references for text in row_references])
    rows = np.unique([sources[text] for text in source_texts], return_index=True)[1]
    source_vectors = embed_across_ranks(predictor, split.get_inputs(rows), "source")
    target_vectors = embed_across_ranks(predictor, predictor.tokenizer.encode([*targets]), "target")
    targets_by_source, sources_by_target = defaultdict(set), defaultdict(set)
    for source, row_references in zip(source_texts, references, strict=True):
        for target in row_references:
            targets_by_source[sources[source]].add(targets[target])
            sources_by_target[targets[target]].add(sources[source])
    if split.score == "retrieval":
        query_indices = [sources[text] for text in source_texts]
        return rank_candidates(
            source_vectors[query_indices],
            target_vectors,
            [[*targets_by_source[i]] for i in query_indices],
            [*targets],
        )
    query_indices = [targets[row_references[0]] for row_references in references]
    return rank_candidates(
        target_vectors[query_indices],
        source_vectors,
        [[*sources_by_target[i]] for i in query_indices],
        split.get_source_texts(rows),
    )


def rank_by_probe(predictor: Predictor, split: RankingSplit, corpus: Corpus | None) -> Ranking:
    """Rank classes with a linear probe, whose penalty is selected on the validation split.

    The probe is fitted on the same training rows for every seed.
    """
    config = predictor.config
    train, val = (
        getattr(corpus, name, None)
        or prepare_split(
            build.build_source(config), predictor.tokenizer, build.build_objective(config), name
        )
        for name in ("train", "val")
    )
    rows = np.sort(np.random.default_rng(0).permutation(len(train))[: split.probe_examples])
    labels = [row_references[0] for row_references in train.get_references(rows)]
    classes = index_unique_texts(labels)
    probe = LinearProbe(
        embed_across_ranks(predictor, train.get_inputs(rows), "source"),
        [classes[x] for x in labels],
    )

    def build_ranker(scored_split: Split) -> Callable[[np.ndarray], Ranking]:
        all_indices = np.arange(len(scored_split))
        features = probe.compute_features(
            embed_across_ranks(predictor, scored_split.get_inputs(all_indices), "source")
        )
        correct_indices = [
            [classes[x] for x in row_references if x in classes]
            for row_references in scored_split.get_references(all_indices)
        ]
        return lambda weights: rank_candidates(features, weights, correct_indices, [*classes])

    rank_validation = build_ranker(val)
    penalty, weights = min(
        probe.iterate_fits(), key=lambda fit: np.log(rank_validation(fit[1]).ranks).mean()
    )
    result = (rank_validation if split.hashes == val.hashes else build_ranker(split))(weights)
    metadata = {"probe_penalty": penalty, "probe_examples": len(rows)}
    return Ranking(result.ranks, result.top_candidates, result.metadata | metadata)


def compute_ranking(predictor: Predictor, split: RankingSplit, corpus: Corpus | None) -> Ranking:
    """Rank as `split.score` specifies. If `corpus` is None, a probe loads the config's data."""
    if split.score == "probe":
        return rank_by_probe(predictor, split, corpus)
    return rank_by_retrieval(predictor, split)
