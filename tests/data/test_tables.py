import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from archlab.data.sources import Table
from archlab.errors import InvalidInputError

PAIRS = [
    ("null", "NA"),
    ('"Stop," he said', "007"),
    ("1.10", "2020-01-02"),
    ("a, b; c", " spaced "),
    ("x\u2028y", "你好"),
    ('"Whole."', "it's"),
]
ROWS = [(source, [target]) for source, target in PAIRS]


def read_rows(path, source="source", target="target", split="train", **options):
    return list(Table(**{split: str(path)}, source=source, target=target, **options).rows(split))


def format_csv(*preamble, header=("source", "target"), rows=PAIRS, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([*preamble, header, *rows])
    return text.getvalue()


def format_unquoted_tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


RECORDS = [{"source": source, "target": target} for source, target in PAIRS]
TABLE_FILES = {
    "crlf.csv": format_csv(),
    "bom.csv": "\ufeff" + format_csv(quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "semicolons.csv": format_csv(delimiter=";"),
    "excel-hint.csv": "sep=;\n" + format_csv(delimiter=";"),
    "tabs.csv": format_csv(delimiter="\t"),
    "header.csv": format_csv(header=("Source ", "TARGET")),
    "title.csv": "Report\n" + format_csv(["My source, and more", ""], []),
    "empty-rows.csv": format_csv(rows=[[], *PAIRS[:2], ["", ""], *PAIRS[2:], [" "]]),
    "empty-columns.csv": format_csv(
        header=("", "source", "target", ""), rows=[("", *p) for p in PAIRS]
    ),
    "spaces.csv": format_csv(quoting=csv.QUOTE_ALL)
    .replace('","', '", "')
    .replace('"target"', "target"),
    "plain.tsv": format_unquoted_tsv([("source", "target"), *PAIRS]),
    "spreadsheet.tsv": format_csv(delimiter="\t"),
    "all-quoted.txt": format_csv(delimiter="\t", quoting=csv.QUOTE_ALL),
    "a.jsonl": "\ufeff" + "\r\n\r\n".join(json.dumps(r, ensure_ascii=False) for r in RECORDS),
    "array.json": json.dumps(RECORDS, indent=2),
    "one-line.json": json.dumps(RECORDS),
}


@pytest.mark.parametrize("name", TABLE_FILES)
def test_table_formats_yield_same_rows(write, name):
    assert read_rows(write(name, TABLE_FILES[name])) == ROWS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", format_unquoted_tsv(PAIRS)),
        ("a.txt", format_unquoted_tsv((*pair, "credit") for pair in PAIRS)),
        ("a.csv", format_csv(header=())),
        ("a.csv", format_csv(header=(), delimiter=";")),
        ("a.jsonl", "\n".join(map(json.dumps, PAIRS))),
    ],
    ids=range(5),
)
def test_column_indices_imply_no_header(write, name, content):
    assert read_rows(write(name, content), 0, 1) == ROWS


@pytest.mark.parametrize("cell", ['"never closed', '"Whole."', '"a" and "b"'])
def test_leading_quote_in_tsv_cell_is_literal(write, cell):
    pairs = [(cell if n == 1 else f"s{n}", f"t{n}") for n in range(6)]
    assert read_rows(write("a.tsv", format_unquoted_tsv(pairs)), 0, 1) == [
        (s, [t]) for s, t in pairs
    ]


def test_ambiguous_quoting_requires_quoted_option(write):
    path = write("a.tsv", 'a\tb\n"c, d"\te\n')
    with pytest.raises(InvalidInputError, match=r"line 2.*data\.quoted"):
        read_rows(path, 0, 1)
    assert [read_rows(path, 0, 1, quoted=q)[1][0] for q in (False, True)] == ['"c, d"', "c, d"]


COLUMN_NAMES, COLUMN_INDICES = ("source", "target"), (0, 1)


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        (
            "a.csv",
            "Title\nid;sorce;target\n1;a;b\n",
            COLUMN_NAMES,
            r"line 2.*'id', 'sorce'.*mean sorce",
        ),
        (
            "a.csv",
            "x,y\n1,2\n",
            COLUMN_NAMES,
            r"no column 'source'.*\['x', 'y'\].*number the columns",
        ),
        ("a.csv", "source,source,target\n1,2,3\n", COLUMN_NAMES, "2 columns named 'source'"),
        (
            "a.csv",
            "source,target\na,b,c\nd,e,f\n",
            COLUMN_NAMES,
            "line 2: expected 2 cells.*found 3",
        ),
        (
            "a.csv",
            'source,target\n"a\nb",c\nd\n',
            COLUMN_NAMES,
            "line 4: expected 2 cells.*found 1",
        ),
        ("a.csv", 'source,target\na,b\n"c,d\ne,f\n', COLUMN_NAMES, "line 3, has broken quoting"),
        (
            "a.csv",
            "source,target\na,b\n\ufeffsource,target\n",
            COLUMN_NAMES,
            "line 3, repeats the header",
        ),
        ("a.csv", "\n", COLUMN_NAMES, "is empty"),
        ("a.csv", "a,b;c\nd,e;f\n", COLUMN_INDICES, r"data\.delimiter"),
        ("a.csv", "Source,Target\na,b\n", COLUMN_INDICES, "line 1, looks like a header"),
        ("a.csv", "Title\na,b\nc,d\n", COLUMN_INDICES, "line 1: expected 2 cells"),
        ("a.tsv", "a\tb\nc\td\te\nf\tg\n", COLUMN_INDICES, "line 2: expected 2 cells"),
        ("a.txt", "a,a\tb\nc,c d\ne,e\tf\n", COLUMN_INDICES, "line 2: expected 2 cells"),
        ("a.tsv", "a\tb\n", (0, 2), "no column 2: it has 2"),
        (
            "a.jsonl",
            '{"source": "a", "target": "b"}\n{"source"\n',
            COLUMN_NAMES,
            "line 2, is not JSON",
        ),
        (
            "a.jsonl",
            '{"source": "a", "t": {"x": 1}}',
            COLUMN_NAMES,
            r"line 1.*\['source', 't\.x'\]",
        ),
        ("a.jsonl", '{"source": {"x": 1}, "target": "b"}', COLUMN_NAMES, "must be text"),
        ("a.jsonl", '{"source": "\\ud800", "target": "b"}', COLUMN_NAMES, "surrogate"),
        ("a.jsonl", "true", COLUMN_NAMES, "must be an object"),
        ("a.jsonl", "[" * 100_000, COLUMN_NAMES, "nested too deeply"),
        ("a.parquet", "text", COLUMN_NAMES, "Cannot read .* as Parquet"),
        ("a.xlsx", "PK", COLUMN_NAMES, "Save the sheet as CSV"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_table_error_names_cause(write, name, content, columns, message):
    with pytest.raises(InvalidInputError, match=message):
        read_rows(write(name, content), *columns)


def test_json_scalars_keep_literal_text(write):
    path = write("a.jsonl", '{"source": 1.10, "target": true}\n{"source": 1e3, "target": null}')
    assert read_rows(path) == [("1.10", ["true"]), ("1e3", [""])]


def test_lists_and_multiple_columns_are_combined(write):
    path = write(
        "a.jsonl", json.dumps({"t": "T", "s": ["a.", "b."], "r": ["x", "", "y"], "q": "z"})
    )
    assert read_rows(path, ["t", "s"], ["r", "q"]) == [("T | a. b.", ["x", "y", "z"])]


NESTED_RECORDS = [{"translation": {"en": source, "de": target}} for source, target in PAIRS]


def test_parquet_shards_with_nested_fields(tmp_path):
    for shard, records in enumerate((NESTED_RECORDS[:4], NESTED_RECORDS[4:])):
        pq.write_table(pa.Table.from_pylist(records), tmp_path / f"{shard}.parquet")
    assert read_rows(tmp_path / "*.parquet", "en", "translation.de") == ROWS


def test_single_line_json_array_may_exceed_line_limit(write):
    content = json.dumps([{"source": "a" * 1000, "target": "b"}] * 1000)
    assert read_rows(write("a.json", content)) == [("a" * 1000, ["b"])] * 1000


def test_saved_dataset_directory_resolves_splits(tmp_path):
    import datasets

    splits = {"train": NESTED_RECORDS[:4], "validation": NESTED_RECORDS[4:]}
    dataset = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    dataset.save_to_disk(tmp_path)
    assert read_rows(tmp_path, "en", "de") == read_rows(tmp_path / "train", "en", "de") == ROWS[:4]
    assert read_rows(tmp_path, "en", "de", split="val") == ROWS[4:]
    with pytest.raises(InvalidInputError, match=r"one of its splits: .*train, .*validation"):
        read_rows(tmp_path, "en", "de", split="test")
