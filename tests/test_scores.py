import json
import math
import subprocess
import sys

import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from archlab.errors import InvalidInputError
from archlab.evaluation.metrics import (
    ROUGE_METRICS,
    compute_corpus_score,
    compute_corpus_scores,
    compute_text_statistics,
    get_signatures,
)

GERMAN = [
    ("Ein Mann fährt über die Brücke.", ["Ein Mann fährt über eine Brücke.", "Ein Mann fährt."]),
    ("", ["Zwei Hunde spielen im Schnee.", "Hunde im Schnee"]),
    ("Kinder &amp; Eltern, 3.5 km ", ["Kinder & Eltern, 3.5 km weit", ""]),
    ("Die Frau liest ein Buch im Park .", ["Die Frau liest ein Buch im Park.", "Sie liest."]),
]
CHINESE = [("我喜欢在公园里读书。", ["我喜欢在家里读书。"]), ("他有2只cat", ["他有两只猫。"])]
CORPORA = {
    "one reference": [(hypothesis, truths[:1]) for hypothesis, truths in GERMAN],
    "two references": GERMAN,
    "varying references": GERMAN + CHINESE,
    "chinese": CHINESE,
    "all empty": [("", truths) for _, truths in GERMAN],
}


def score_examples(examples, tokenize="13a"):
    columns = compute_text_statistics([h for h, _ in examples], [r for _, r in examples], tokenize)
    return compute_corpus_scores(
        {name: column.sum(0) for name, column in columns.items()}, len(examples)
    )


@pytest.mark.parametrize("tokenize", ["13a", "zh", "none", "intl", "char"])
@pytest.mark.parametrize("corpus", CORPORA)
def test_bleu_chrf_and_signatures_match_sacrebleu(corpus, tokenize):
    hypotheses, references = zip(*CORPORA[corpus], strict=True)
    max_reference_count = max(map(len, references))
    streams = [
        [r[k] if k < len(r) else None for r in references] for k in range(max_reference_count)
    ]
    for name, metric in {
        "bleu": sacrebleu.BLEU(tokenize=tokenize),
        "chrf": sacrebleu.CHRF(),
    }.items():
        expected = metric.corpus_score(hypotheses, streams).score
        assert score_examples(CORPORA[corpus], tokenize)[name] == expected
        assert get_signatures(references, tokenize)[name] == str(metric.get_signature())


def test_scores_match_sacrebleu_command(tmp_path):
    lines = {"hyp": [h for h, _ in GERMAN]} | {f"ref{k}": [r[k] for _, r in GERMAN] for k in (0, 1)}
    for name, text in lines.items():
        (tmp_path / name).write_text("\n".join(text) + "\n", encoding="utf-8")
    command = [sys.executable, "-m", "sacrebleu", "ref0", "ref1", "-i", "hyp", "-w", "8"]
    output = subprocess.check_output([*command, "-m", "bleu", "chrf"], cwd=tmp_path)
    for name, expected in zip(("bleu", "chrf"), json.loads(output), strict=True):
        assert score_examples(GERMAN)[name] == pytest.approx(expected["score"])
        assert get_signatures([r for _, r in GERMAN], "13a")[name] == expected["signature"]


def test_rouge_matches_default_tokenizer_on_english():
    hypothesis = "The cat's I_JUMP sat, 3.5 times!"
    references = ["A dog sat.", "the cat sat 3 times"]
    expected = RougeScorer(ROUGE_METRICS).score_multi(references, hypothesis)
    for name in ROUGE_METRICS:
        assert score_examples([(hypothesis, references)])[name] == pytest.approx(
            100 * expected[name].fmeasure
        )


@pytest.mark.parametrize(
    ("hypothesis", "truth", "rouge1"),
    [
        ("schön", "schün", 0),
        ("Über", "über", 100),
        ("我喜欢猫", "我喜欢狗", 75),
        ("किताब", "कातिब", 0),
    ],
)
def test_rouge_tokenizes_non_ascii_scripts(hypothesis, truth, rouge1):
    assert score_examples([(hypothesis, [truth])])["rouge1"] == pytest.approx(rouge1)


def test_exact_match_accepts_any_reference_and_is_case_sensitive():
    examples = [("a b", ["c", "a b"]), (" a\n", ["a"]), ("A", ["a"]), ("", ["a"])]
    assert score_examples(examples)["exact_match"] == 0.5


def test_empty_input_returns_empty_columns():
    shapes = {name: column.shape for name, column in compute_text_statistics([], [], "13a").items()}
    assert shapes == {"bleu": (0, 10), "chrf": (0, 18)} | dict.fromkeys(
        ("exact_match", *ROUGE_METRICS), (0,)
    )
    assert math.isnan(compute_corpus_score("exact_match", {"exact_match": np.zeros(())}, 0))


def test_likelihoods_are_per_token_and_per_byte():
    totals = {"nll": np.array(8 * math.log(2)), "tokens": np.array(2), "bytes": np.array(16)}
    assert compute_corpus_scores(totals, 3) == pytest.approx(
        {"nll": math.log(16), "bits_per_byte": 0.5}
    )


def test_unknown_bleu_tokenizer_raises_input_error():
    with pytest.raises(InvalidInputError, match="Did you mean 13a"):
        get_signatures([["a"]], "13")
