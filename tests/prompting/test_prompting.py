"""Prompting, compared with running the same prompts directly through `transformers`."""

import json
import sys

import hub
import pandas as pd
import pytest
import small
from tokenizers import normalizers

import archlab
from archlab import evaluate
from archlab.data.sources import Table
from archlab.errors import InvalidInputError
from archlab.evaluation.prompting import answers
from archlab.evaluation.prompting.prompt import Prompt
from archlab.evaluation.prompting.questions import Question, build_questions

TEMPLATE = r"prompt.template=Q: {source}\nA: {target}"
TRAIN = [("the cat", "1"), ("a dog", "0"), ("the mat", "1"), ("rain", "0"), (" so", "1")]
TEST = [("so", "0"), ("the plain {target}", "1"), ("${oc.env:HOME} {0.__class__}", "0")]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for name, rows in (("train", TRAIN), ("test", TEST)):
        records = [{"q": q, "label": a, "options": [f"no {q}", "yes"]} for q, a in rows]
        (directory / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    paths = {name: str(directory / f"{name}.jsonl") for name in ("train", "test")}
    return paths | {"source": "q", "target": "label"}


@pytest.fixture(scope="module", params=["gpt2", "t5"])
def model(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    return directory, *hub.save_model(request.param, directory)


@pytest.fixture
def command(files, tmp_path, monkeypatch, capsys):
    def run_evaluate(name, *arguments):
        data = "data=table", *(f"data.{key}={value}" for key, value in files.items())
        argv = "evaluate", f"run={name}", f"out={tmp_path}", "device=cpu", *data, *arguments
        monkeypatch.setattr(sys, "argv", argv)
        evaluate.main.__wrapped__()
        return json.loads(capsys.readouterr().out), pd.read_parquet(tmp_path / "test.parquet")

    return run_evaluate


def test_context_joins_instruction_shots_and_question():
    overrides = {"prompt.template": r"{a} {source}\\n\t{target}", "prompt.instruction": "Say."}
    context = Prompt.from_overrides(overrides).format_context("{target}", [("{source}", "b")])
    assert context == "Say.\n\n{a} {source}\\n\tb\n\n{a} {target}\\n\t"
    assert Prompt.from_overrides({"prompt.choices": "[no,007,'a, b']"}).choices == (
        "no",
        "007",
        "a, b",
    )


def test_shots_are_seeded_and_exclude_scored_rows(files):
    def sample_shots(shot_count, seed):
        prompt = Prompt("{source}={target}", separator="|", shots=shot_count)
        return [
            q.context.split("|")[:-1] for q in build_questions(Table(**files), "test", prompt, seed)
        ]

    assert all(
        sorted(shot_texts) == sorted(f"{q}={a}" for q, a in TRAIN[:4])
        for shot_texts in sample_shots(4, 0)
    )
    assert sample_shots(2, 0) == sample_shots(2, 0) != sample_shots(2, 1)
    with pytest.raises(InvalidInputError, match="has 4 rows whose source is not also in the test"):
        sample_shots(5, 0)


def test_conflicting_rows_remain_separate_questions(tmp_path):
    (tmp_path / "test.csv").write_text("q,a\nso,no\nso,yes\n")
    table = Table(test=str(tmp_path / "test.csv"), source="q", target="a")
    actual = build_questions(table, "test", Prompt(choices=("no", "yes")), 0)
    assert [question.answers for question in actual] == [["no"], ["yes"]]


def test_per_row_choices_preserve_holdout_split(files):
    table = Table(**files | {"test": None})
    actual = build_questions(table, "test", Prompt(columns=("options",), labels=("1", "0")), 0)
    assert [q.source for q in actual] == [
        q.source for q in build_questions(table, "test", Prompt(), 0)
    ]
    assert actual[0].answers == [actual[0].choices[dict(TRAIN)[actual[0].source] == "0"]]


@pytest.mark.parametrize("key", ["prompt.choices=[no,yes]", "prompt.columns=options"])
def test_ranking_matches_transformers(model, command, key):
    directory, reference, tokenizer = model
    scores, rows = command(
        f"hf:{directory}", TEMPLATE, "prompt.shots=2", "prompt.labels=[0,1]", key
    )
    is_correct = []
    for (source, label), row in zip(TEST, rows.itertuples(), strict=True):
        assert row.prompt.endswith(f"\n\nQ: {source}\nA: ")
        context = tokenizer(row.prompt[:-1]).input_ids
        space = "" if reference.config.is_encoder_decoder else " "
        choices = [f"no {source}" if "columns" in key else "no", "yes"]
        expected = [
            hub.compute_log_probability(reference, context, tokenizer(space + c).input_ids)
            for c in choices
        ]
        assert list(row.log_probabilities) == pytest.approx(expected, rel=1e-4)
        per_byte = [score / len(choice) for score, choice in zip(expected, choices, strict=True)]
        is_correct.append([x.index(max(x)) == int(label) for x in (expected, per_byte)])
    means = [sum(column) / 3 for column in zip(*is_correct, strict=True)]
    assert [scores["accuracy"], scores["accuracy_per_byte"]] == pytest.approx(means)


def test_generated_answers_match_transformers_until_stop(model, command):
    directory, reference, tokenizer = model
    _, rows = command(f"hf:{directory}", TEMPLATE, "prompt.stop=", "decode.max_length=6")
    outputs = [
        hub.generate_tokens(reference, tokenizer(f"Q: {q}\nA:").input_ids, 6) for q, _ in TEST
    ]
    texts = archlab.load(f"hf:{directory}").tokenizer.decode(outputs)
    assert list(rows.hypothesis) == [" ".join(text.splitlines()).strip() for text in texts]
    stop = next(
        letter for text in texts for letter in text if letter.isascii() and letter.isalnum()
    )
    scores, rows = command(
        f"hf:{directory}", TEMPLATE, f"prompt.stop={stop}", "decode.max_length=6"
    )
    truncated = [" ".join(text.split(stop)[0].splitlines()).strip() for text in texts]
    assert (list(rows.hypothesis), scores["examples"]) == (truncated, 3)
    assert scores["decode"]["cut_off"] < 3


@pytest.mark.parametrize("model", ["gpt2"], indirect=True)
def test_boundary_token_is_scored_for_every_choice(model):
    predictor = archlab.load(f"hf:{model[0]}")
    context, choices = answers.tokenise_question(predictor, Question("", [], ["at", "?"], "the c"))
    assert predictor.tokenizer.decode([context, *choices]) == ["the", " cat", " c?"]
    assert len(choices[0]) == 1


@pytest.mark.parametrize("model", ["gpt2"], indirect=True)
def test_identically_tokenised_choices_raise_input_error(model):
    predictor = archlab.load(f"hf:{model[0]}")
    predictor.tokenizer.backend.normalizer = normalizers.Lowercase()
    with pytest.raises(InvalidInputError, match="cannot tell apart the choices of example 1"):
        answers.evaluate_by_ranking(predictor, [Question("", ["No"], ["No", "no"], "so ")])


def test_causal_lm_receives_prompt_in_target(command, tmp_path_factory):
    from archlab.training.job import Job
    from archlab.training.run import run_job

    directory = tmp_path_factory.mktemp("lm")
    (directory / "text").write_text("Q: so A: no\n" * 200)
    options = (
        "data=text",
        f"data.train={directory / 'text'}",
        "data.context=16",
        "objective=causal-lm",
    )
    base_options = [o for o in small.RUN if not o.startswith("data")]
    run_job(
        Job(
            small.compose_config(*base_options, *options, "arch=decoder-only", "seed=3"),
            directory / "run",
            "test",
        )
    )
    scores, rows = command(
        directory / "run", TEMPLATE, "prompt.choices=[no,yes]", "prompt.labels=[0,1]"
    )
    expected = archlab.load(directory / "run").score(["Q: so\nA:"] * 2, [" no", " yes"])
    assert list(rows.log_probabilities[0]) == pytest.approx(expected, rel=1e-4)
    assert scores["prompt"]["seed"] == 0


@pytest.mark.parametrize("model", ["gpt2"], indirect=True)
@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("prompt.template={question} {target}", "must contain {source} once"),
        ("prompt.template={source} {target}.", "end with {target}"),
        ("prompt.shot=1", "Did you mean prompt.shots"),
        ("prompt.shots=-1", "non-negative integer"),
        ("prompt.choices=[no,no]", "distinct strings"),
        ("prompt.choices=[no,[yes]]", "must be a list"),
        ("prompt.labels=[0,1]", "needs prompt.columns"),
        ("prompt.choices=[no,yes]", "Example 1 of data.test has the target '0'.*prompt.labels"),
        ("prompt.instruction=" + "x y" * 99, "Input 1 has .* lower prompt.shots"),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_prompt_raises_input_error(model, command, argument, message):
    with pytest.raises(InvalidInputError, match=message):
        command(f"hf:{model[0]}", argument)
