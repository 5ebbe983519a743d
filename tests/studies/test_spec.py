import pytest

from archlab.config.composition import CONF
from archlab.errors import InvalidInputError
from archlab.studies.planning import spec

CANONICAL = """\
question: Which is better, für wen?
base:
  data: reverse
  optim.weight_decay: 1e-3
cross:
  arch: [enc-dec, prefix]
tune:
  lr: [1e-3, 0.01]
seeds: [0, 1]
"""
ARMS = "cross: {arch: [prefix]}\n"


@pytest.fixture
def read(tmp_path):
    def read(content, *overrides, **options):
        path = tmp_path / "mine.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return spec.read(path, overrides, **options)

    return read


@pytest.mark.parametrize(
    "saved",
    [
        CANONICAL.encode("utf-8-sig"),
        CANONICAL.encode("utf-16"),
        CANONICAL.replace("\n", "\r\n"),
        CANONICAL.replace("  ", "\t"),
        CANONICAL.replace(": ", ":\t").replace("\n", " \t\n"),
        f"---\n# a comment\n{CANONICAL}match:\n",
        CANONICAL.replace("optim.weight_decay:", "optim:\n    weight_decay:"),
        CANONICAL.replace("data: reverse", "- data=reverse").replace(
            "optim.weight_decay: ", "- optim.weight_decay="
        ),
        CANONICAL.replace("[0, 1]", "2").replace("prefix", '"prefix"'),
    ],
    ids=["bom", "utf-16", "crlf", "tabs", "inner-tabs", "marker", "nested", "words", "count"],
)
def test_encoding_and_syntax_variants_parse_identically(read, saved):
    expected = read(CANONICAL)
    assert read(saved) == expected
    assert expected.tune.lr == (0.001, 0.01)
    assert list(expected.base.values()) == ["data=reverse", "optim.weight_decay=1e-3"]


def test_listed_arms_combine_with_cross_values(read):
    arms = read("""
arms:
  plain:
  deep: &deep {size.depth: 8}
  post: {<<: *deep, norm: post}
cross:
  arch: [enc-dec, prefix]
  data.train_lengths: [[1, 4]]
""").arms
    assert len(arms) == 6
    assert list(arms["post prefix data.train_lengths=[1,4]"].values()) == [
        *("size.depth=8", "norm=post", "arch=prefix", "data.train_lengths=[1,4]")
    ]
    assert list(read("arms: [arch=prefix norm=post, {ffn: gelu}]").arms) == [
        *("prefix norm=post", "ffn=gelu")
    ]


@pytest.mark.parametrize(
    ("typed", "value"),
    [("no", "no"), ("'007'", "007"), ("'null'", "null"), ("a, b.tsv", "a, b.tsv"), ("", None)],
)
def test_override_values_keep_source_text(read, typed, value):
    from archlab.config.arguments import parse_override

    assert (
        parse_override(read(f"{ARMS}base:\n  data.source: {typed}").base["data.source"]).value()
        == value
    )


def test_group_override_drops_file_keys_of_that_group(read):
    base = "base: data=reverse data.test_examples=5 launcher.parallel=2 trainer.max_steps=9"
    overrides = ["launcher=slurm", "data=scan", "trainer=ddp"]
    assert list(read(ARMS + base, *overrides).base.values()) == ["trainer.max_steps=9", *overrides]
    assert "data.test_examples" in read(ARMS + base, "data=reverse").base
    assert read(ARMS, seeds="[4,2]").seeds == (2, 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("question: für".encode("latin-1"), "Save it as UTF-8"),
        ("base:\n  a: 1\n\tb: 2", "line 3, is not valid YAML: it is indented with a tab"),
        ("- prefix", "line 1: Expected a mapping"),
        ("seeds: 3", "has 0 arms"),
        (ARMS + "seed: 3", "line 2: seed is not a key of a study. Did you mean seeds"),
        (ARMS + ARMS, "line 2: cross is given twice"),
        (ARMS + "metric: blue", "Did you mean bleu"),
        (ARMS + "seeds: [1, 1]", "listed twice"),
        (ARMS + "seeds: -1", "non-negative integer"),
        (ARMS + "match: params", "Did you mean parameters"),
        (ARMS + "match: {by: parameters, solve: steps}", "Choose from: depth, width"),
        (ARMS + "match: {by: flops, to: prefx}", "Did you mean prefix"),
        (ARMS + "tune: {lr: [0.1, 10%]}", "tune.lr cannot be 10%"),
        (ARMS + "tune: {lr: 0.1}", "two rates or more"),
        (ARMS + "tune: {lr: [1, 2]}\nbase: optim.lr=1", "change tune.lr"),
        (ARMS + "base: {seed: 1}", "set seeds"),
        (ARMS + "base: dropout=0 dropout=0.1", "dropout is set twice"),
        (ARMS + "base: &a {size: *a}", "alias of itself"),
        (ARMS + "arms: {a: arch=enc-dec}", "both crossed and set"),
        ("arms: [prefix]", "as key=value"),
        ("cross: {logger: [csv, wandb]}", "serves the whole study"),
        ("cross: {arch: [prefix, prefix]}", "two arms called prefix"),
        ("cross: {" + ", ".join(f"k{i}: [1, 2]" for i in range(40)) + "}", "from 1 to 100"),
        ("cross: {dropout: [0, 0.1]}\nseeds: 1001", "limit is 2,000"),
        ("#" * 200_000, "over 100,000 bytes"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_invalid_study_file_error_names_cause(read, content, message):
    with pytest.raises(InvalidInputError, match=message):
        read(content)


def test_command_line_cannot_override_arm_keys(read):
    with pytest.raises(InvalidInputError, match="arch=enc-dec would override"):
        read(ARMS, "arch=enc-dec")


def test_study_lookup_by_name_and_help_lists_bundled_studies(tmp_path, monkeypatch, capsys):
    from archlab import study

    (tmp_path / "study").mkdir()
    (tmp_path / "study/mine.yaml").touch()
    assert spec.locate_study("mine", [tmp_path]) == tmp_path / "study/mine.yaml"
    with pytest.raises(InvalidInputError, match="Did you mean quickstart"):
        spec.locate_study("quikstart")
    monkeypatch.setattr("sys.argv", ["study", "--help"])
    study.main()
    stdout = capsys.readouterr().out
    for file in CONF.glob("study/*.yaml"):
        assert file.stem in stdout
        bundled = spec.read(file)
        assert bundled.question and bundled.metric and len(bundled.seeds) > 1
