"""Compute corpus scores from additive per-example statistics.

BLEU and chrF are not means of sentence scores, but their n-gram counts can be summed. So ranks,
subsets and resamples of a test set are all scored the same way: sum the columns, then call
`compute_corpus_score`.
"""

import math
from collections.abc import Mapping
from functools import cache
from itertools import zip_longest
from typing import Any

import numpy as np
import regex
from sacrebleu.metrics import BLEU, CHRF

from archlab.errors import InvalidInputError, suggest_match

ROUGE_METRICS = ("rouge1", "rouge2", "rougeL")
RECALL_CUTOFFS = {"recall1": 1, "recall5": 5, "recall10": 10}

# The columns that each metric is computed from.
METRIC_COLUMNS = {
    "nll": ("nll", "tokens"),
    "bits_per_byte": ("nll", "bytes"),
    **{name: (name,) for name in ("bleu", "chrf", *ROUGE_METRICS, "exact_match")},
    "accuracy": ("restored", "blanks"),
    **{name: (name,) for name in (*RECALL_CUTOFFS, "probe_accuracy", "log_rank")},
}

# sacrebleu's other tokenizers download a model or need packages of their own.
BLEU_TOKENIZERS = ("13a", "intl", "zh", "char", "none")


class UnicodeWordTokenizer:
    """rouge_score's tokenizer, extended from a-z and 0-9 to every script.

    In scripts written without spaces, each character is a word.
    """

    unspaced_pattern = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
    word_pattern = regex.compile(
        rf"({unspaced_pattern}|[\p{{L}}\p{{M}}\p{{N}}--{unspaced_pattern}]+)", regex.V1
    )

    def tokenize(self, text: str) -> list[str]:
        return self.word_pattern.findall(text.lower())


@cache
def _get_sacrebleu_metrics(tokenize: str) -> dict[str, Any]:
    if tokenize not in BLEU_TOKENIZERS:
        raise InvalidInputError(
            f"BLEU has no tokenizer {tokenize!r}. {suggest_match(tokenize, BLEU_TOKENIZERS)}"
        )
    return {"bleu": BLEU(tokenize=tokenize, force=True), "chrf": CHRF()}


def compute_text_statistics(
    hypotheses: list[str], references: list[list[str]], tokenize: str
) -> dict[str, np.ndarray]:
    """Return per-example statistics: `bleu` [n, 10], `chrf` [n, 18], `exact_match`, ROUGE [n].

    `references[i]` holds example i's references, one or more. ROUGE is the F-measure against the
    best of them, from 0 to 100. An exact match with any counts, ignoring leading and trailing
    whitespace.
    """
    from rouge_score.rouge_scorer import RougeScorer  # imports nltk, which takes a second

    examples = list(zip(hypotheses, references, strict=True))
    metrics = _get_sacrebleu_metrics(tokenize)
    rouge = RougeScorer(ROUGE_METRICS, tokenizer=UnicodeWordTokenizer())
    columns = {
        "bleu": np.zeros((len(examples), 10), np.int64),
        "chrf": np.zeros((len(examples), 18), np.int64),
        **{name: np.zeros(len(examples)) for name in ("exact_match", *ROUGE_METRICS)},
    }
    for i, (hypothesis, example_references) in enumerate(examples):
        # One example at a time: given a corpus, sacrebleu holds all its n-grams at once.
        for name, metric in metrics.items():
            streams = [[reference] for reference in example_references]
            [columns[name][i]] = metric._extract_corpus_statistics([hypothesis], streams)
        for name, score in rouge.score_multi(example_references, hypothesis).items():
            columns[name][i] = 100 * score.fmeasure
        columns["exact_match"][i] = hypothesis.strip() in map(str.strip, example_references)
    return columns


def get_signatures(references: list[list[str]], tokenize: str) -> dict[str, str]:
    """Return sacrebleu's signatures for BLEU and chrF against `references`."""
    # A signature records only the number of references per example, so empty strings suffice.
    empty_references = [
        [""] * count
        for count in {len(example_references) for example_references in references} or {1}
    ]
    metrics = _get_sacrebleu_metrics(tokenize)
    for metric in metrics.values():
        metric._cache_references(list(zip_longest(*empty_references)))
    return {name: str(metric.get_signature()) for name, metric in metrics.items()}


def compute_corpus_score(name: str, totals: Mapping[str, np.ndarray], example_count: int) -> float:
    """Return metric `name` from the column `totals` of `example_count` examples; NaN if empty."""
    if name in ("bleu", "chrf"):
        counts = np.asarray(totals[name]).tolist()
        return _get_sacrebleu_metrics("none")[name]._compute_score_from_stats(counts).score
    if name == "nll":
        numerator, denominator = float(totals["nll"]), float(totals["tokens"])
    elif name == "bits_per_byte":
        numerator, denominator = float(totals["nll"]) / math.log(2), float(totals["bytes"])
    elif name == "accuracy":
        numerator, denominator = float(totals["restored"]), float(totals["blanks"])
    else:
        numerator, denominator = float(totals[name]), float(example_count)
    return numerator / denominator if denominator else math.nan


def compute_corpus_scores(totals: Mapping[str, np.ndarray], example_count: int) -> dict[str, float]:
    """Return every metric whose columns are in `totals`."""
    return {
        name: compute_corpus_score(name, totals, example_count)
        for name, columns in METRIC_COLUMNS.items()
        if all(column in totals for column in columns)
    }


def get_validation_loss(scores: Mapping[str, float]) -> float:
    """Return the criterion that selects a run's weights and a study's learning rate.

    It is the NLL, or for an embedding model the mean log rank of the correct answer.
    """
    return scores.get("nll", scores.get("log_rank", math.inf))
