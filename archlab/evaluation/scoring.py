"""Score a model on a split. Examples are sharded over ranks, and gathered once each, in order."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from archlab.batch import Example
from archlab.data.corpus import Corpus
from archlab.data.objectives.contrastive import RankingSplit
from archlab.data.split import Split
from archlab.evaluation import metrics
from archlab.evaluation.retrieval import compute_ranking
from archlab.inference.predictor import Predictor
from archlab.runs.storage import replace_line_breaks, write_atomically
from archlab.runtime import distributed


class PerExampleMetric(Metric):
    """One statistic per example. Ranks write disjoint rows, so a sum reduction gathers them."""

    rows: Tensor

    def __init__(self, count: int, shape: tuple[int, ...]) -> None:
        super().__init__(sync_on_compute=distributed.get_world_size() > 1)
        self.add_state("rows", torch.zeros(count, *shape, dtype=torch.float64), "sum")

    def update(self, indices: np.ndarray, values: np.ndarray) -> None:
        self.rows[torch.from_numpy(indices)] = torch.from_numpy(values).double()

    def compute(self) -> Tensor:
        return self.rows


def gather_per_example(example_count: int, indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Gather each rank's `values` at its `indices` into an array of `example_count` rows."""
    metric = PerExampleMetric(example_count, values.shape[1:])
    metric.update(indices, values)
    return metric.compute().numpy().reshape(example_count, *values.shape[1:]).astype(values.dtype)


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, Any]
    columns: dict[str, Any]  # one entry per example in each
    decode: dict[str, float] = field(default_factory=dict)

    def __len__(self) -> int:
        return count_examples(self.columns)

    def serialize(self) -> dict[str, bytes]:
        """Return the contents of the per-example files, by file name."""
        import pyarrow as pa  # imported late: its 35 MB would add to peak training memory
        import pyarrow.parquet

        columns = {
            name: list(column) if getattr(column, "ndim", 1) > 1 else column
            for name, column in self.columns.items()
        }
        pyarrow.parquet.write_table(pa.table(columns), table := pa.BufferOutputStream())
        lines = self.columns.get("hypothesis", [""] * len(self))
        return {
            "test.parquet": table.getvalue().to_pybytes(),
            "test.hyp": "".join(f"{line}\n" for line in lines).encode(),
        }

    def save(self, directory: Path) -> None:
        for name, content in self.serialize().items():
            with write_atomically(directory / name) as path:
                path.write_bytes(content)


def evaluate_likelihood(
    predictor: Predictor, split: Split, corpus: Corpus | None = None, limit: int | None = None
) -> Evaluation:
    """Compute each example's NLL, without dropout or label smoothing.

    An embedding model has no likelihood, so it is scored by the rank of the correct answer.
    """
    if isinstance(split, RankingSplit):
        return evaluate_ranking(predictor, split, corpus)
    lengths = (split.source_lengths + split.target_lengths)[:limit].tolist()
    nll, local_indices = np.zeros(len(lengths)), [np.zeros(0, np.int64)]
    continues = None if split.continues is None else split.continues[:limit]
    batches = predictor.decoder.iterate_scoring_batches(lengths, continues)
    for batch_indices in list(batches)[distributed.get_rank() :: distributed.get_world_size()]:
        local_indices.append(np.array(batch_indices))
        nll[batch_indices] = [
            float(x.sum())
            for x in predictor.decoder.compute_nll(split.get_batch(local_indices[-1]))
        ]
    indices = np.concatenate(local_indices)
    columns = {
        "nll": gather_per_example(len(nll), indices, nll[indices]),
        "tokens": np.array(split.target_lengths[:limit]),
        "bytes": np.array(split.target_bytes[:limit]),
        "source_tokens": np.array(split.source_lengths[:limit]),
    }
    return Evaluation(aggregate_scores(columns), columns)


def evaluate_ranking(
    predictor: Predictor, split: RankingSplit, corpus: Corpus | None
) -> Evaluation:
    result, all_indices = compute_ranking(predictor, split, corpus), np.arange(len(split))
    outcomes = {name: result.ranks <= k for name, k in metrics.RECALL_CUTOFFS.items()}
    outcomes |= {"probe_accuracy": result.ranks == 1, "log_rank": np.log(result.ranks)}
    columns: dict[str, Any] = {name: outcomes[name].astype(float) for name in split.metrics}
    summary = aggregate_scores(columns) | result.metadata
    columns |= {
        "tokens": np.array(split.target_lengths),
        "source_tokens": np.array(split.source_lengths),
        "source": split.get_source_texts(all_indices),
        "references": split.get_references(all_indices),
        "hypothesis": [*map(replace_line_breaks, result.top_candidates)],
    }
    return Evaluation(summary, columns)


def evaluate(
    predictor: Predictor, split: Split, corpus: Corpus | None = None, limit: int | None = None
) -> Evaluation:
    """Compute the likelihood and, if `split` has sources, the scores of the model's outputs."""
    base_evaluation = evaluate_likelihood(predictor, split, corpus, limit)
    if not split.generates or isinstance(split, RankingSplit):
        return base_evaluation
    all_indices = np.arange(len(base_evaluation))
    local_indices = all_indices[distributed.get_rank() :: distributed.get_world_size()]
    references = split.get_references(all_indices)
    start, cut_off_before = time.perf_counter(), predictor.cut_off
    outputs = (generate_outputs if predictor.model.generates else predict_masked_tokens)(
        predictor, split, local_indices
    )
    cost = [time.perf_counter() - start, sum(map(len, outputs)), predictor.cut_off - cut_off_before]
    seconds, tokens, cut_off = distributed.all_reduce_sum(
        torch.tensor(cost, dtype=torch.float64)
    ).tolist()

    local_references = [references[i] for i in local_indices]
    texts = [  # score the line as written to test.hyp, unless a reference has line breaks too
        replace_line_breaks(text)
        if all(reference == replace_line_breaks(reference) for reference in example_references)
        else text
        for text, example_references in zip(
            split.decode_outputs(local_indices, outputs), local_references, strict=True
        )
    ]
    statistics = split.compute_output_statistics(
        local_indices, outputs
    ) or metrics.compute_text_statistics(texts, local_references, split.bleu_tokenize)
    columns = base_evaluation.columns | {
        k: gather_per_example(len(base_evaluation), local_indices, v) for k, v in statistics.items()
    }
    summary = aggregate_scores(columns)
    if "bleu" in statistics:
        summary["signatures"] = metrics.get_signatures(references, split.bleu_tokenize)
    texts_by_rank = distributed.all_gather_object(texts)
    hypotheses = [
        replace_line_breaks(texts_by_rank[i % len(texts_by_rank)][i // len(texts_by_rank)])
        for i in all_indices
    ]
    columns |= {
        "source": split.get_source_texts(all_indices),
        "references": references,
        "hypothesis": hypotheses,
    }
    mean_lengths = split.source_lengths.mean(), split.target_lengths.mean()
    cache_bytes = (
        predictor.decoder.compute_cache_bytes(*mean_lengths) if predictor.model.generates else 0
    )
    decode = {  # rates are per device
        "examples_per_second": len(base_evaluation) / seconds,
        "tokens_per_second": tokens / seconds,
        "cache_bytes_per_example": cache_bytes,
        "cut_off": int(cut_off),
    }
    return Evaluation(summary, columns, decode)


def generate_outputs(predictor: Predictor, split: Split, indices: np.ndarray) -> list[list[int]]:
    examples: list[Example] = [(source, []) for source in split.get_inputs(indices)]
    lengths = None if split.append_eos else split.target_lengths[indices].tolist()
    return predictor.generate_tokens(examples, indices.tolist(), lengths)


@torch.inference_mode()
def predict_masked_tokens(
    predictor: Predictor, split: Split, indices: np.ndarray
) -> list[list[int]]:
    """Return an encoder's argmax token at each masked position of the examples at `indices`."""
    model, decoder, outputs = predictor.model, predictor.decoder, dict[int, Tensor]()
    for batch_indices in decoder.iterate_scoring_batches(split.source_lengths[indices].tolist()):
        batch = split.get_batch(indices[batch_indices])
        with decoder.enable_autocast():
            predictions = model.compute_logits(model.compute_hidden_states(batch)).argmax(-1)
        outputs |= dict(
            zip(batch_indices, predictions.split(batch.target_lengths.tolist()), strict=True)
        )
    return [outputs[i].tolist() for i in range(len(indices))]


def aggregate_scores(columns: dict[str, np.ndarray]) -> dict[str, Any]:
    sums = {name: column.sum(0) for name, column in columns.items()}
    return metrics.compute_corpus_scores(sums, count_examples(columns))


def count_examples(columns: dict[str, Any]) -> int:
    return len(next(iter(columns.values())))
