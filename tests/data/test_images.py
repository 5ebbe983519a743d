"""Image inputs: files, tables and the generated datasets."""

import io
import struct
import tracemalloc
import zlib
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from archlab.batch import IMAGE_TOKEN_ID, ImageSpec
from archlab.data import hub, pixels
from archlab.data.corpus import prepare_corpus
from archlab.data.digits import Digits, DigitStrips
from archlab.data.generated import Copy
from archlab.data.objectives.seq2seq import Seq2Seq
from archlab.data.pixels import load_image, resize_image
from archlab.data.sources import Table
from archlab.data.tokenizer import Char, Word
from archlab.errors import InvalidInputError
from archlab.studies.checks.audit import audit_corpus

IMAGE_SPEC = ImageSpec(4, 6, 3, "bilinear", token_count=2)
GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 11
COLOUR = np.stack([GREY, 255 - GREY, GREY // 2], -1)


def encode_image(image, image_format="PNG", **save_options):
    stream = io.BytesIO()
    image.save(stream, image_format, **save_options)
    return stream.getvalue()


def create_rotated_png():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_image(Image.fromarray(np.rot90(COLOUR)), exif=exif)


def create_transparent_png():
    alpha = np.where(GREY < 100, 0, 255).astype(np.uint8)
    return encode_image(Image.fromarray(np.dstack([COLOUR, alpha])))


RGB = Image.fromarray(COLOUR)
IMAGE_CASES = {
    "grey": (encode_image(Image.fromarray(GREY)), GREY[..., None]),
    "16 bits": (encode_image(Image.fromarray(GREY.astype(np.uint16) * 257)), GREY[..., None]),
    "float": (encode_image(Image.fromarray(GREY / np.float32(255)), "TIFF"), GREY[..., None]),
    "1 bit": (encode_image(Image.fromarray(GREY > 99)), 255 * (GREY[..., None] > 99)),
    "palette": (encode_image(RGB.quantize(method=Image.Quantize.MEDIANCUT), "GIF"), COLOUR),
    "RGBA": (create_transparent_png(), np.where(GREY[..., None] < 100, 255, COLOUR)),
    "CMYK": (encode_image(RGB.convert("CMYK"), "TIFF"), COLOUR),
    "rotated": (create_rotated_png(), COLOUR),
    "WebP": (encode_image(RGB, "WEBP", lossless=True), COLOUR),
    "oddly sized": (encode_image(Image.new("RGB", (1001, 1), (1, 2, 3))), np.array([1, 2, 3])),
}


@pytest.mark.parametrize("kind", IMAGE_CASES)
def test_image_modes_decode_to_expected_rgb(kind):
    data, expected = IMAGE_CASES[kind]
    for image in (data, Image.open(io.BytesIO(data))):
        actual = resize_image(load_image(image, ""), IMAGE_SPEC)
        assert actual.dtype == np.uint8 and (actual.transpose(1, 2, 0) == expected).all()


def create_grey_image(level):
    return Image.new("L", (9, 5), level)


def write_image_table(directory, count=40, name="rows.csv", first=0):
    """Write a CSV file and its images. Image n has the uniform grey level n, and the label n."""
    (directory / "images").mkdir(parents=True, exist_ok=True)
    for n in range(first, first + count):
        create_grey_image(n).save(directory / f"images/{n}.png")
    lines = [f"images/{n}.png,{n}\n" for n in range(first, first + count)]
    (directory / name).write_text("image,label\n" + "".join(lines))
    return directory / name


def prepare_image_corpus(train, image_spec=IMAGE_SPEC, tokenizer=Char, **options):
    options = {k: str(v) if k in ("val", "test") else v for k, v in options.items()}
    source = Table(train=str(train), source="image", target="label", **options)
    return prepare_corpus(source.bind_image_spec(image_spec), tokenizer(), Seq2Seq())


def get_levels_and_references(split):
    indices = np.arange(len(split))
    return split.get_batch(indices).images[:, 0, 0, 0].tolist(), split.get_references(indices)


@pytest.mark.parametrize("keys", [{}, {"subset": 7}, {"max_length": 2}])
def test_images_stay_aligned_with_rows_and_names(tmp_path, keys):
    data = prepare_image_corpus(write_image_table(tmp_path), **keys)
    for split in (data.train, data.val, data.test):
        levels, references = get_levels_and_references(split)
        assert references == [[str(n)] for n in levels]
        assert split.get_source_texts([0]) == [f"images/{levels[0]}.png"]
        assert split.get_batch([0]).source.tolist() == [IMAGE_TOKEN_ID] * 2
        assert split.get_inputs(np.array([0]))[0].pixels.max() == levels[0]
    vocabulary = prepare_image_corpus(
        tmp_path / "rows.csv", tokenizer=Word
    ).tokenizer.backend.get_vocab()
    assert max(map(len, vocabulary)) < 6  # the tokenizer was not trained on paths or hashes
    assert data.train.get_batch([]).images.shape == (0, 3, 4, 6)


def test_parquet_and_saved_datasets_match_image_files(tmp_path):
    import datasets

    expected = prepare_image_corpus(write_image_table(tmp_path)).hashes
    labels = [str(n) for n in range(40)]
    embedded = [encode_image(create_grey_image(n), "BMP") for n in range(40)]
    pq.write_table(pa.table({"image": embedded, "label": labels}), tmp_path / "plain.parquet")
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=labels[::-1])}
    columns = {"image": [*map(create_grey_image, range(40))], "label": [*range(40)][::-1]}
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "set.parquet")
    for name in ("plain.parquet", "saved", "set.parquet"):
        assert prepare_image_corpus(tmp_path / name).hashes == expected
    assert prepare_image_corpus(tmp_path / "saved").test.get_source_texts([0])[0].startswith("row ")
    # Rows are cached.
    with mock.patch.object(pixels, "resolve_image_path", side_effect=AssertionError):
        assert prepare_image_corpus(tmp_path / "saved").hashes == expected
    with pytest.raises(InvalidInputError, match="add vision=vit"):
        prepare_image_corpus(tmp_path / "saved", None)


def test_hub_dataset_resolves_paths_and_class_labels(tmp_path, monkeypatch):
    import datasets

    expected = prepare_image_corpus(write_image_table(tmp_path)).hashes
    labels = datasets.ClassLabel(names=[str(n) for n in range(40)][::-1])
    paths = [{"bytes": None, "path": str(tmp_path / f"images/{n}.png")} for n in range(40)]
    rows = {"image": [*paths, paths[0]], "label": [*range(39, -2, -1)]}  # the last has no label
    dataset = datasets.Dataset.from_dict(rows)
    dataset = dataset.cast(datasets.Features({"image": datasets.Image(), "label": labels}))
    monkeypatch.setattr(hub, "is_hub_reachable", lambda: True)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: dataset)
    source = hub.Hub(name="a/b", train="train", source="image", target="label").bind_image_spec(
        IMAGE_SPEC
    )
    data = prepare_corpus(source, Char(), Seq2Seq())
    assert data.hashes == expected and data.skipped == {"training pairs with a blank side": 1}


def test_hash_depends_on_pixels_not_model_input_size(tmp_path):
    path = write_image_table(tmp_path)
    before = prepare_image_corpus(path).hashes
    assert prepare_image_corpus(path, ImageSpec(2, 2, 1, "bicubic", 1)).hashes == before
    create_grey_image(3).convert("RGB").save(tmp_path / "images/3.png", "BMP")
    assert prepare_image_corpus(path).hashes == before
    create_grey_image(200).save(tmp_path / "images/3.png")
    after = prepare_image_corpus(path)
    assert after.hashes != before
    assert 200 in [
        n
        for split in (after.train, after.val, after.test)
        for n in get_levels_and_references(split)[0]
    ]


def test_duplicate_images_share_split_and_leakage_is_reported(tmp_path):
    path = write_image_table(tmp_path / "a")
    for n in range(40):
        create_grey_image(n).save(tmp_path / f"a/copy{n}.bmp")
    path.write_text(path.read_text() + "".join(f"copy{n}.bmp,a {n}\n" for n in range(40)))
    data = prepare_image_corpus(path, holdout=0.2)
    (train_levels, _), (test_levels, references) = (
        get_levels_and_references(data.train),
        get_levels_and_references(data.test),
    )
    assert not {*train_levels} & {*test_levels} and references == [
        [f"{n}", f"a {n}"] for n in test_levels
    ]
    assert not any("flatter" in warning for warning in audit_corpus(data)[1])
    test = write_image_table(tmp_path / "b", 5, first=38)
    test.write_text(test.read_text().replace(",3", ",other"))
    leaked_data = prepare_image_corpus(
        path, val=write_image_table(tmp_path / "c", 2, first=90), test=test
    )
    assert (
        "Training holds 2 of the test images: scores will flatter." in audit_corpus(leaked_data)[1]
    )


def test_windows_separators_and_macos_normalization_resolve(tmp_path):
    path = write_image_table(tmp_path)
    expected = prepare_image_corpus(path).hashes
    (tmp_path / "images").rename(tmp_path / "cafe\u0301")
    path.write_text(path.read_text().replace("images/", " caf\u00e9\\"), encoding="utf-8")
    assert prepare_image_corpus(path).hashes == expected


def create_oversized_png(side):
    """Return a PNG whose header declares `side` by `side` pixels."""
    data = bytearray(encode_image(create_grey_image(0)))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("cell", "content", "message"),
    [
        ("gone.png", None, "there is no image file .*gone.png"),
        ("images", None, "there is no image file"),
        ("x" * 5000, None, "there is no image file"),
        ("", None, "this is blank"),
        ("http://127.0.0.1:9/a.png", None, "is a URL, and images are never fetched"),
        ("bad.png", b"", "cannot read .*bad.png. It is damaged"),
        (
            "bad.png",
            encode_image(RGB.resize((99, 99)))[:-200],
            "cannot read .*bad.png: .*truncated",
        ),
        ("bad.eps", encode_image(RGB, "EPS"), "none of PNG"),
        ("bad.tif", encode_image(Image.fromarray(GREY - np.float32(1)), "TIFF"), "from -1 to 252"),
        (
            "bad.tif",
            encode_image(Image.fromarray(GREY.astype(np.int32)), "TIFF"),
            "white is unknown",
        ),
        ("bad.png", create_oversized_png(10_000), "over the limit of 80,000,000 pixels"),
        ("bad.png", create_oversized_png(100_000), "over the limit of 80,000,000 pixels"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_unreadable_image_error_names_row(tmp_path, cell, content, message):
    path = write_image_table(tmp_path, 3)
    if content is not None:
        (tmp_path / cell).write_bytes(content)
    path.write_text(path.read_text() + f"\n{cell},a\n")
    with pytest.raises(InvalidInputError, match=f"rows.csv, line 6: .*{message}"):
        prepare_image_corpus(path)


def test_full_size_images_are_not_retained_in_memory(tmp_path):
    """The encoded bytes are Python allocations, which tracemalloc measures."""
    large_images = [encode_image(Image.new("L", (200, 200), n), "BMP") for n in range(250)]
    pq.write_table(
        pa.table({"image": large_images, "label": ["a"] * 250}), tmp_path / "set.parquet"
    )
    prepare_image_corpus(write_image_table(tmp_path))  # triggers lazy imports before tracing
    tracemalloc.start()
    data = prepare_image_corpus(tmp_path / "set.parquet")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(map(len, large_images)) / 2
    assert isinstance(data.train.images.pixels.base, np.memmap)


def test_modality_mismatch_is_reported(tmp_path):
    with pytest.raises(InvalidInputError, match="holds no images"):
        Copy().bind_image_spec(IMAGE_SPEC)
    with pytest.raises(InvalidInputError, match="Use vision=vit"):
        Digits().bind_image_spec(None)
    with pytest.raises(InvalidInputError, match="one column of images"):
        Table(source=["a", "b"], target="c").bind_image_spec(IMAGE_SPEC)
    assert "Add vision=vit" in prepare_image_corpus(write_image_table(tmp_path), None).notes[0]


def test_digit_strips_vary_and_splits_are_disjoint():
    source = DigitStrips(train_lengths=[2, 5], test_lengths=6, train_examples=60, test_examples=9)
    train, repeated, val, test = (
        [*source.iterate_images(s)] for s in ("train", "train", "val", "test")
    )
    assert [row.image.tobytes() for row in train] == [row.image.tobytes() for row in repeated]
    assert len({row.image.tobytes() for row in train + val + test}) == 78
    lengths = [{len(row.references[0]) for row in rows} for rows in (train, test)]
    assert lengths == [{2, 3, 4, 5}, {6}]
    assert len({(np.asarray(row.image).max(0) > 150).argmax() for row in train}) > 10
    with pytest.raises(InvalidInputError, match="at most 6 digits"):
        DigitStrips(train_lengths=7)


def test_sklearn_digit_splits_are_disjoint():
    pytest.importorskip("sklearn")
    train, test = (
        {row.name for row in Digits().iterate_images(split)} for split in ("train", "test")
    )
    assert (len(train), len(test), len(train | test)) == (1437, 360, 1797)
