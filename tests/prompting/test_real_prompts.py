"""End-to-end scores on real models and data, recomputed with `transformers` and sacrebleu."""

import json
import os
from pathlib import Path

import hub
import pandas as pd
import pytest
import sacrebleu
import small
from hub import transformers

DATA_DIRECTORY = Path(os.environ.get("ARCHLAB_DATA", ""), "multi30k")
EXAMPLE_COUNT = 50

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not DATA_DIRECTORY.is_dir(), reason="needs multi30k under ARCHLAB_DATA"),
]


def read_lines(name):
    return (DATA_DIRECTORY / name).read_text(encoding="utf-8").splitlines()[:EXAMPLE_COUNT]


def run_evaluate(name, directory, splits, *arguments):
    for split, rows in splits.items():
        (directory / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = "data=table", "data.source=source", "data.target=target", "device=cpu"
    files = (f"data.{split}={directory / split}.jsonl" for split in splits)
    process = small.run_command(
        "evaluate", f"run=hf:{name}", f"out={directory}", *data, *files, *arguments
    )
    assert process.returncode == 0, process.stderr
    print(process.stdout)
    return json.loads(process.stdout), pd.read_parquet(directory / "test.parquet")


def test_two_shot_last_word_ranking_matches_transformers(tmp_path):
    def build_rows(name):
        parts = [line.rstrip(".").rpartition(" ")[::2] for line in read_lines(name)]
        words = [word for _, word in parts]
        return [
            {"source": start, "target": word, "options": sorted({word, words[i - 1], words[i - 2]})}
            for i, (start, word) in enumerate(parts)
        ]

    name, splits = (
        "distilbert/distilgpt2",
        {"train": build_rows("val.en"), "test": build_rows("test2016.en")},
    )
    prompt = "prompt.template={source} {target}", "prompt.shots=2", "prompt.columns=options"
    scores, results = run_evaluate(name, tmp_path, splits, *prompt)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer, correct_count = transformers.AutoTokenizer.from_pretrained(name), 0
    for row, prompt_text, actual in zip(
        splits["test"], results.prompt, results.log_probabilities, strict=True
    ):
        context = tokenizer(prompt_text.rstrip()).input_ids
        full_ids = (tokenizer(prompt_text + word).input_ids for word in row["options"])
        log_p = [
            hub.compute_log_probability(model, context, ids[len(context) :]) for ids in full_ids
        ]
        assert list(actual) == pytest.approx(log_p, abs=1e-3)
        correct_count += row["options"][log_p.index(max(log_p))] == row["target"]
    assert scores["accuracy"] == correct_count / EXAMPLE_COUNT > 0.5


def test_zero_shot_translation_matches_transformers(tmp_path):
    name, task = "google-t5/t5-small", "translate English to German: "
    sources, targets = read_lines("test2016.en"), read_lines("test2016.de")
    rows = [{"source": s, "target": t} for s, t in zip(sources, targets, strict=True)]
    scores, _ = run_evaluate(
        name, tmp_path, {"test": rows}, f"prompt.template={task}{{source}}{{target}}"
    )
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer([task + source for source in sources], padding=True, return_tensors="pt")
    outputs = tokenizer.batch_decode(model.generate(**batch, max_new_tokens=80), True)
    assert scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(outputs, [targets]).score)
