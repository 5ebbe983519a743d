"""Write run and study directories with synthetic outputs and their scores, without training."""

import json
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from archlab.evaluation.metrics import (
    compute_corpus_scores,
    compute_text_statistics,
    get_signatures,
)
from archlab.runs.storage import write_config, write_result

WORDS = [
    "ein",
    "Mann",
    "Frau",
    "Hund",
    "läuft",
    "über",
    "die",
    "Straße",
    "im",
    "Park",
    "und",
    "mit",
]
HASHES = ("train", "val", "test", "val_spans", "test_spans", "tokenizer")


def write_run(
    directory,
    keys=None,
    *,
    seed=0,
    skill=0.7,
    parameters=1_000_000,
    status="finished",
    hashes=None,
    result=None,
    examples=60,
    text="",
    generates=True,
):
    """Write a run that predicts each word correctly with probability `skill`.

    Entries of `keys` without a dot select config group options.
    """
    directory.mkdir(parents=True)
    config = {
        "choices": {"arch": "prefix"},
        "optim": {"lr": 0.01},
        "seed": seed,
        "out": str(directory),
    }
    for key, value in (keys or {}).items():
        group, _, leaf = key.rpartition(".")
        config.setdefault(group or "choices", {})[leaf] = value
    write_config(directory, config)
    if status != "finished":
        write_result(directory, {"status": status, **(result or {})})
        return directory

    data_rng = np.random.default_rng(0)
    rng = np.random.default_rng([seed, zlib.crc32(repr(keys).encode())])
    references = [data_rng.choice(WORDS, data_rng.integers(4, 16)) for _ in range(examples)]
    tokens = np.array([len(words) for words in references])
    loss = -np.log(skill) + 0.01
    columns = {
        "nll": tokens * loss * rng.gamma(20, 1 / 20, examples),
        "tokens": tokens,
        "bytes": 5 * tokens,
        "source_tokens": tokens + 1,
    }
    texts, extras = {}, {}
    if generates:
        outputs = [np.where(rng.random(len(words)) < skill, words, "Katze") for words in references]
        texts = {
            "source": [" ".join(words[::-1]) + text for words in references],
            "references": [[" ".join(words) + text] for words in references],
            "hypothesis": [" ".join(words) + text for words in outputs],
        }
        columns |= compute_text_statistics(texts["hypothesis"], texts["references"], "13a")
        extras = {"signatures": get_signatures(texts["references"], "13a")}
    table = pa.table({name: column.tolist() for name, column in columns.items()} | texts)
    pyarrow.parquet.write_table(table, directory / "test.parquet")

    flops, seconds = 6e6 * parameters, parameters / 2e4
    lines = ["step,tokens,flops,seconds,train/loss,val/nll,val/bits_per_byte"]
    for step in range(1, 21):
        nll = loss * (20 / step) ** 0.6 * rng.normal(1, 0.02)
        val = f"{nll},{nll / 3.5}" if step % 2 == 0 else ","
        lines.append(f"{step},{5e4 * step},{flops * step / 20},{seconds * step / 20},{nll},{val}")
    (directory / "metrics.csv").write_text("\n".join(lines) + "\n")
    decode = {"examples_per_second": 4e8 / parameters, "cache_bytes_per_example": parameters / 20}
    default_result = {
        "status": "finished",
        "parameters": parameters,
        "embedding_parameters": parameters // 10,
        "train_tokens": 1_000_000,
        "train_flops": flops,
        "train_seconds": seconds,
        "tokens_per_second": 1e6 / seconds,
        "peak_memory_bytes": 900 * parameters,
        "identity": {"code": {"model": "a"}, "data": dict.fromkeys(HASHES, "a") | (hashes or {})},
        "val": {"nll": nll, "bits_per_byte": nll / 3.5},
        "test": compute_corpus_scores({name: c.sum(0) for name, c in columns.items()}, examples)
        | extras,
        **({"decode": decode} if generates else {}),
    }
    write_result(directory, default_result | (result or {}))
    return directory


def write_arm(directory, keys, seeds=(0, 1, 2), **options):
    return [write_run(directory / f"seed={seed}", keys, seed=seed, **options) for seed in seeds]


def write_study(directory, skills, question="Which is best?", **options):
    """Write an arm per name in `skills`, with three learning rates. The highest diverges."""
    arms = []
    for i, (name, skill) in enumerate(skills.items()):
        keys, arm_directory = {"arch": name}, directory / "runs" / f"arm{i}"
        runs = write_arm(
            arm_directory, keys, skill=skill, parameters=1_000_000 + 4000 * i, **options
        )
        tuning = {
            0.003: write_run(arm_directory / "low", keys, skill=0.8 * skill, result={"test": {}}),
            0.01: runs[0],
            0.03: write_run(arm_directory / "high", keys, status="diverged"),
        }
        arms.append(
            {
                "name": name,
                "overrides": [f"arch={name}"],
                "lr": 0.01,
                "notes": [],
                "tuning": [
                    {"lr": lr, "run": str(r.relative_to(directory))} for lr, r in tuning.items()
                ],
                "runs": [
                    {"seed": s, "run": str(r.relative_to(directory))} for s, r in enumerate(runs)
                ],
            }
        )
    match = {"by": "parameters", "solve": "width"}
    manifest = {
        "format": 1,
        "name": "trial",
        "question": question,
        "metric": "chrf",
        "match": match,
    }
    (directory / "study.json").write_text(json.dumps(manifest | {"seeds": [0, 1, 2], "arms": arms}))
    return directory


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
