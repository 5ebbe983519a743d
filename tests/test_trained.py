"""Test a finished run's directory, and `load`, `generate` and `evaluate` on it."""

import json
import math
import os
import shutil
import sys

import pyarrow.parquet
import pytest
import sacrebleu
import small
import yaml

import archlab
from archlab.errors import InvalidInputError
from archlab.runs.storage import read_result

TRAINING_OVERRIDES = (
    *("size.width=32", "trainer.max_steps=250", "validation.every_steps=50", "batch.examples=16"),
    *("data.train_lengths=[3,4]", "data.train_examples=2000"),
    *("loss.label_smoothing=0.1", "dropout=0.05"),
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("runs") / "a run, 模型"
    small.train_run(run_directory, "arch=prefix", *TRAINING_OVERRIDES)
    return run_directory


def read_test_table(run_directory):
    return pyarrow.parquet.read_table(run_directory / "test.parquet").to_pydict()


def test_run_files_are_consistent_with_result(run):
    result, rows, test = read_result(run), small.read_metrics(run), read_test_table(run)
    hypotheses = (run / "test.hyp").read_text().splitlines()
    references = [[row_references[0] for row_references in test["references"]]]
    assert result["test"]["bleu"] > 5  # otherwise the equalities below hold trivially
    assert result["test"]["bleu"] == pytest.approx(
        sacrebleu.corpus_bleu(hypotheses, references).score
    )
    assert result["test"]["chrf"] == pytest.approx(
        sacrebleu.corpus_chrf(hypotheses, references).score
    )
    bits = sum(test["nll"]) / math.log(2)
    assert result["test"]["bits_per_byte"] == pytest.approx(bits / len("".join(references[0])))
    assert [int(row["step"]) for row in rows] == list(range(1, 251))
    assert result["train_tokens"] == int(rows[-1]["tokens"])
    assert result["val"]["nll"] == min(float(row["val/nll"]) for row in rows if row["val/nll"])
    group_norms = [
        float(v) for k, v in rows[-1].items() if k.startswith("grad_norm/") and "total" not in k
    ]
    assert len(group_norms) == 4
    assert math.hypot(*group_norms) == pytest.approx(float(rows[-1]["grad_norm/total"]), rel=1e-4)


def test_load_reproduces_outputs_and_likelihoods(run):
    model, test = archlab.load(run), read_test_table(run)
    assert model.generate(test["source"]) == test["hypothesis"]
    scores = model.score(test["source"], [references[0] for references in test["references"]])
    assert scores == pytest.approx([-nll for nll in test["nll"]], abs=1e-4)
    assert model.generate([]) == model.score([], []) == []
    beam = archlab.load(run, "decode=beam", "decode.beams=3").generate(test["source"])
    assert model.generate(test["source"], decode="beam", beams=3) == beam
    sampling = {"decode": "sample", "temperature": 5.0}
    assert model.generate(test["source"], **sampling) != model.generate(
        test["source"], **sampling, seed=1
    )


def test_cut_off_counts_truncated_outputs_with_decode_overrides(run):
    model, sources = archlab.load(run), read_test_table(run)["source"][:5]
    model.generate(sources, max_length=1)
    assert model.cut_off == 5


def test_generate_writes_one_line_per_input_line(run, tmp_path, call, monkeypatch):
    monkeypatch.setattr("archlab.generate.MAX_CHUNK_LINES", 2)
    lines = ["a b", "", "c\u2028d", "e f g", ""]
    sampling = "decode=sample", "decode.temperature=9.0"
    texts = archlab.load(run, *sampling).generate(lines)
    expected = "".join(" ".join(text.splitlines()) + "\n" for text in texts)
    content = "\ufeff" + "".join(f"{line}\r\n" for line in lines)
    (tmp_path / "in, 1.txt").write_bytes(content.encode())
    files = f"input={tmp_path}/in, 1.txt", f"output={tmp_path}/out.txt"
    assert call("generate", f"run={run}", *sampling, *files)[0] == 0
    assert (tmp_path / "out.txt").read_text() == expected
    assert call("generate", f"run={run}", *sampling, stdin=content.encode())[:2] == (0, expected)


def test_generate_limits_characters_per_chunk():
    from archlab.generate import iterate_chunks

    assert len(next(iterate_chunks(["a" * 400_000] * 9, 2048))) == 3


@pytest.mark.parametrize(
    ("command", "argument", "message"),
    [
        ("generate", "inptu=a", "Did you mean input"),
        ("generate", "decode.beams=3", "goes with decode=beam"),
        ("generate", "seed.x=1", "not a key"),
        ("evaluate", "splt=val", "Did you mean split"),
        ("evaluate", "data.val=a", "split=val"),
    ],
)
def test_ineffective_argument_is_rejected(run, call, command, argument, message):
    code, _, errors = call(command, f"run={run}", argument)
    assert code == 2
    assert message in errors


def test_evaluate_rejects_new_holdout_from_training_data(tmp_path, call):
    from archlab.training.job import Job
    from archlab.training.run import run_job

    (tmp_path / "pairs.tsv").write_text("".join(f"a {n}\tb\n" for n in range(40)))
    data = "data=table", f"data.train={tmp_path}/pairs.tsv", "data.source=0", "data.target=1"
    run_job(
        Job(
            small.compose_config(*data, *small.RUN[3:], "trainer.max_steps=1"),
            tmp_path / "run",
            "test",
        )
    )
    assert call("evaluate", f"run={tmp_path}/run", "data.bleu_tokenize=char")[0] == 0
    code, _, errors = call("evaluate", f"run={tmp_path}/run", "data.holdout=0.4")
    assert code == 2
    assert "was trained on" in errors


def test_exact_match_supports_multiline_output(run, tmp_path, call, monkeypatch):
    (tmp_path / "code.jsonl").write_text(json.dumps(["a", "b\nc"]))
    ids = archlab.load(run).tokenizer.encode(["b\nc"])
    monkeypatch.setattr("archlab.inference.predictor.Predictor.generate_tokens", lambda *_: ids)
    data = "data=table", f"data.test={tmp_path}/code.jsonl", "data.source=0", "data.target=1"
    scores = json.loads(call("evaluate", f"run={run}", *data, f"out={tmp_path}")[1])
    assert scores["exact_match"] == 1
    assert (tmp_path / "test.hyp").read_text() == "b c\n"


def test_generate_replaces_line_breaks_with_spaces(run, call, monkeypatch):
    monkeypatch.setattr(
        "archlab.inference.predictor.Predictor.generate", lambda *_: ["a\nb\r\nc", "d\x85e"]
    )
    assert call("generate", f"run={run}", stdin=b"1\n2\n")[1] == "a b c\nd e\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"a\n\xe9\n", "encoding"), (b"a\n" + b"a " * 70_000, "Input 2 has")],
    ids=["undecodable", "too long"],
)
def test_invalid_input_preserves_existing_output(run, tmp_path, call, content, message):
    (tmp_path / "in").write_bytes(content)
    (tmp_path / "out").write_text("older")
    code, _, errors = call(
        "generate", f"run={run}", f"input={tmp_path}/in", f"output={tmp_path}/out"
    )
    assert code == 2
    assert message in errors
    assert (tmp_path / "out").read_text() == "older"


def test_evaluate_reproduces_scores_and_accepts_other_data(run, tmp_path, call):
    before = {path: path.read_bytes() for path in run.iterdir()}
    result = read_result(run)
    for split in ("val", "test"):
        scores = json.loads(call("evaluate", f"run={run}", f"split={split}")[1])
        assert {key: scores[key] for key in result[split]} == result[split]
    (tmp_path / "other.x").write_text("a b\nc d e\n")
    (tmp_path / "other.y").write_text("b a\ne d c\n")
    data = "data=parallel", f"data.test={tmp_path}/other", "data.source=x", "data.target=y"
    scores = json.loads(call("evaluate", f"run={run}", *data, f"out={tmp_path}/o")[1])
    model = archlab.load(run)
    assert scores["nll"] == pytest.approx(-sum(model.score(["a b", "c d e"], ["b a", "e d c"])) / 7)
    assert (tmp_path / "o/test.hyp").read_text().splitlines() == model.generate(["a b", "c d e"])
    assert call("evaluate", f"run={run}", f"out={run}")[0] == 2
    assert before == {path: path.read_bytes() for path in run.iterdir()}


@pytest.mark.parametrize(
    "name", ["result.json", "config.yaml", "tokenizer.json", "model.safetensors"]
)
@pytest.mark.parametrize("content", [None, b"", b"[1]", b'{"choices": {}}', b"\x80\x04\xff"])
def test_corrupt_run_error_names_directory(run, tmp_path, name, content):
    copy = shutil.copytree(run, tmp_path / "corrupt-run")
    (copy / name).unlink() if content is None else (copy / name).write_bytes(content)
    with pytest.raises(InvalidInputError, match="corrupt-run"):
        archlab.load(copy)


def copy_with_edited_config(run_directory, directory, group, **values):
    config = yaml.safe_load((shutil.copytree(run_directory, directory) / "config.yaml").read_text())
    config[group] |= values
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    return directory


def test_config_incompatible_with_weights_raises_input_error(run, tmp_path):
    with pytest.raises(InvalidInputError, match=r"resized.*do not fit"):
        archlab.load(
            copy_with_edited_config(run, tmp_path / "resized", "size", width=32768, depth=100)
        )


@pytest.mark.parametrize(("command", "group"), [("generate", "ffn"), ("evaluate", "objective")])
def test_external_target_is_imported_only_with_trust(
    run, tmp_path, call, monkeypatch, command, group
):
    base = {"ffn": "model.ffn import Relu", "objective": "data.objectives.seq2seq import Seq2Seq"}
    module = f"external_{group}"
    (tmp_path / f"{module}.py").write_text(f"from archlab.{base[group]} as External\n")
    monkeypatch.syspath_prepend(tmp_path)
    directory = copy_with_edited_config(
        run, tmp_path / "external", group, _target_=f"{module}.External"
    )
    code, _, errors = call(command, f"run={directory}")
    assert (code, module in sys.modules) == (2, False)
    assert "trust=true" in errors
    assert (call(command, f"run={directory}", "trust=true")[0], module in sys.modules) == (0, True)


@pytest.mark.parametrize("target", ["archlab.runs.storage.Path", "archlab.errors.import_optional"])
def test_archlab_target_must_be_class_defined_in_archlab(run, tmp_path, target):
    with pytest.raises(InvalidInputError, match=r"outside archlab|must be a class"):
        archlab.load(copy_with_edited_config(run, tmp_path / "external", "decode", _target_=target))


@pytest.mark.parametrize("objective", ["causal-lm", "prefix-lm"])
@pytest.mark.parametrize("arch", small.ARCHS)
def test_language_model_continues_prompt(tmp_path, arch, objective):
    from archlab.training.job import Job
    from archlab.training.run import run_job

    (tmp_path / "text.txt").write_text(("abcde" * 20 + "\n") * 60)
    data = "data=text", f"data.train={tmp_path}/text.txt", "data.context=12", "tokenizer=char"
    budget = *small.RUN[3:], "trainer.max_steps=80", "validation.every_steps=80", "optim.lr=0.03"
    config = small.compose_config(
        *data, *budget, "size.width=32", f"arch={arch}", f"objective={objective}"
    )
    result = run_job(Job(config, tmp_path / "run", "test"))
    model = archlab.load(tmp_path / "run")
    assert ("bleu" in result["test"]) == (objective == "prefix-lm")
    assert model.generate(["abcdea", "cdeabc"], max_length=4) == ["bcde", "deab"]
    correct_score, incorrect_score = model.score(["abcdea"] * 2, ["bc", "ba"])
    assert correct_score > -1 > incorrect_score


def test_report_prints_with_ascii_stdout(run, tmp_path):
    ascii_environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    process = small.run_command("report", run, f"out={tmp_path}", env=ascii_environment)
    assert (process.returncode, "BLEU" in process.stdout) == (0, True), process.stderr
