"""Build the train, val and test splits from a source, a tokenizer and an objective."""

import json
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tokenizers

from archlab.data import rows
from archlab.data.cache import compute_code_digest, compute_digest, get_or_build_entry
from archlab.data.keys import MAX_TOKENS, check_value
from archlab.data.objectives import Objective
from archlab.data.ragged import RaggedArray, open_ragged_writer
from archlab.data.sources import SPLITS, FileSource, Source
from archlab.data.split import Encoded, Split
from archlab.data.tokenizer import Tokenizer, TokenizerTrainer
from archlab.errors import InvalidInputError
from archlab.runtime.snapshot import compute_once

TOKENIZER_SAMPLE_BYTES = 32_000_000  # larger training splits are sampled to about this size
IMAGE_PATH_PATTERN = re.compile(r"\.(png|jpe?g|webp|avif|gif|bmp|tiff?|p[pg]m)\s*$", re.IGNORECASE)


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: Split
    val: Split
    test: Split

    @property
    def hashes(self) -> dict[str, str]:
        return self.train.hashes | self.val.hashes | self.test.hashes

    @property
    def skipped(self) -> dict[str, int]:
        return self.train.skipped | self.val.skipped | self.test.skipped

    @property
    def notes(self) -> list[str]:
        return self.val.notes + self.test.notes

    @property
    def bleu_tokenize(self) -> str:
        return self.test.bleu_tokenize


def prepare_corpus(
    source: Source, tokenizer: TokenizerTrainer | Tokenizer, objective: Objective
) -> Corpus:
    _check_compatibility(source, objective)
    if isinstance(source, FileSource):
        compute_once(rows.get_source_key(source, "overlap"), source.check_split_overlap)
    # Read the small splits first, so that invalid input fails early.
    read_order = sorted(SPLITS, key=lambda split: split == "train" or not source.has(split))
    cached_splits = {split: rows.load_split(source, split) for split in read_order}
    if not isinstance(tokenizer, Tokenizer):
        tokenizer = _train_tokenizer(tokenizer, cached_splits["train"], source)
    tokenizer = _add_objective_marks(source, tokenizer, objective)
    splits = (
        _build_split(source, tokenizer, objective, split, cached_splits[split]) for split in SPLITS
    )
    return Corpus(tokenizer, *splits)


def prepare_split(source: Source, tokenizer: Tokenizer, objective: Objective, split: str) -> Split:
    """Prepare only `split`. Training data is read only if `split` is held out from it."""
    _check_compatibility(source, objective)
    extended_tokenizer = _add_objective_marks(source, tokenizer, objective)
    if missing_marks := [name for name in extended_tokenizer.marks if name not in tokenizer.marks]:
        raise InvalidInputError(
            f"This objective needs the special token {missing_marks[0]}, which the model does not "
            "have. Keep the objective and the data.context that it was trained with."
        )
    return _build_split(
        source, extended_tokenizer, objective, split, rows.load_split(source, split)
    )


def _add_objective_marks(source: Source, tokenizer: Tokenizer, objective: Objective) -> Tokenizer:
    if not hasattr(objective, "marks"):
        return tokenizer
    return tokenizer.copy_with_marks(objective.marks(getattr(source, "context", source.max_length)))


def _check_compatibility(source: Source, objective: Objective) -> None:
    if source.running and not objective.running:
        raise InvalidInputError(
            "This data is running text, and the objective needs pairs. "
            "Use objective=prefix-lm, objective=causal-lm or objective=span-corruption."
        )
    if objective.running and not source.running:
        raise InvalidInputError(
            "This data contains pairs, and the objective needs running text. "
            "Use objective=seq2seq, or data=text."
        )


def _train_tokenizer(
    trainer: TokenizerTrainer, train: rows.CachedSplit, source: Source
) -> Tokenizer:
    running = source.running

    def iterate_sample() -> Iterator[str]:
        has_source_text = not running and not source.canvas
        columns = [train.rows.sources] * has_source_text + [train.rows.references]
        fraction = TOKENIZER_SAMPLE_BYTES / sum(column.lengths.sum() for column in columns)
        sample_mask = np.random.default_rng(0).random(len(columns[0])) < fraction
        for column in columns:
            yield from column[sample_mask].iterate_strings()

    def build(directory: Path) -> None:
        trainer.train(iterate_sample(), running).save(directory / "tokenizer.json")

    content = trainer.read_json() if hasattr(trainer, "read_json") else None
    key = (
        trainer,
        content,
        compute_code_digest(trainer),
        tokenizers.__version__,
        train.digest,
        running,
    )
    return Tokenizer.load(get_or_build_entry("tokenizers", key, build) / "tokenizer.json")


def _build_split(
    source: Source,
    tokenizer: Tokenizer,
    objective: Objective,
    name: str,
    cached_split: rows.CachedSplit,
) -> Split:
    is_training, text = name == "train", cached_split.rows

    def build(directory: Path) -> None:
        _encode_texts(
            tokenizer, text.sources[:0] if source.canvas else text.sources, directory / "source"
        )
        lossy_count = _encode_texts(
            tokenizer, text.targets, directory / "target", verify=not is_training
        )
        (directory / "altered.json").write_text(json.dumps(lossy_count))
        if source.running and not is_training:
            np.save(directory / "offsets.npy", _compute_byte_offsets(tokenizer, text.references))

    key = (
        cached_split.digest,
        tokenizer.digest,
        compute_code_digest(tokenizer),
        is_training,
        source.running,
    )
    directory = get_or_build_entry("tokens", key, build)
    sources, targets = (
        RaggedArray.load(directory / side, np.int32) for side in ("source", "target")
    )
    if source.canvas:
        from archlab.data.images import ImageStore, build_placeholders

        sources = build_placeholders(len(targets), source.canvas)
    skipped, notes = dict(cached_split.skipped), list(cached_split.notes)
    if lossy_count := json.loads((directory / "altered.json").read_text()):
        notes.append(
            f"The tokenizer loses part of {lossy_count:,} of the {len(targets):,} {name} "
            f"{'lines' if source.running else 'targets'} (unknown tokens, case or spacing), "
            "so bits per byte are too low to compare with a lossless tokenizer's."
        )
    if (
        name == "test"
        and not source.canvas
        and all(map(IMAGE_PATH_PATTERN.search, text.sources[:20].to_strings()))
    ):
        notes.append("The sources look like paths of images, but are read as text. Add vision=vit.")
    offsets, hashes = None, {name: cached_split.digest, "tokenizer": tokenizer.digest}
    if not source.running:
        lengths = sources.lengths + targets.lengths + 1
        text_lengths = targets.lengths + 1 if source.canvas else lengths  # excludes image tokens
        if is_training and not (length_mask := text_lengths <= source.max_length).all():
            if not length_mask.any():
                raise InvalidInputError(
                    f"Every training pair is longer than data.max_length={source.max_length} "
                    f"tokens. The shortest has {text_lengths.min()}."
                )
            skipped["training pairs over data.max_length"] = int((~length_mask).sum())
            sources, targets, text = (
                sources[length_mask],
                targets[length_mask],
                text.select_examples(length_mask),
            )
        if is_training and source.subset:
            subset_indices = _sample_subset(source.subset, len(sources))
            sources, targets, text = (
                sources[subset_indices],
                targets[subset_indices],
                text.select_examples(subset_indices),
            )
            hashes[name] = compute_digest(cached_split.digest, source.subset)
        if not is_training and lengths.max() > MAX_TOKENS:
            raise InvalidInputError(
                f"Example {lengths.argmax() + 1} of data.{name} has {lengths.max():,} tokens, "
                f"over the limit of {MAX_TOKENS:,}. Shorten or remove it."
            )
    elif not len(targets.values):
        raise InvalidInputError(f"The tokenizer finds no tokens in data.{name}.")
    elif not is_training:
        offsets = np.load(directory / "offsets.npy", "r")

    context = getattr(source, "context", None)
    split = objective.examples(
        Encoded(tokenizer, sources, targets, text, is_training, context, offsets)
    )
    if source.canvas:
        split = replace(
            split, images=ImageStore.load(cached_split.directory, source.canvas, text.sources)
        )
    if not is_training:
        # Without sources, the entire text is scored, regardless of window boundaries.
        scoring_digest = split.compute_scoring_digest()
        hashes[f"{name}_spans"] = scoring_digest or compute_digest(cached_split.digest)
    bleu_tokenize = source.bleu_tokenize or _detect_bleu_tokenizer(text.references)
    notes += split.notes * (name == "test")
    return replace(split, hashes=hashes, skipped=skipped, notes=notes, bleu_tokenize=bleu_tokenize)


def _sample_subset(size: int, count: int) -> np.ndarray:
    """Return `size` indices below `count`. Subsets are nested and independent of the seed."""
    check_value(
        "data.subset", size, size <= count, f"at most {count:,}, the number of training pairs"
    )
    return np.sort(np.random.default_rng(0).permutation(count)[:size])


def _encode_texts(
    tokenizer: Tokenizer, texts: RaggedArray, path: Path, verify: bool = False
) -> int:
    """Write the token ids of `texts` to `path`.

    With `verify`, return the number of texts that do not round-trip; otherwise return 0.
    """
    lossy_count = 0
    with open_ragged_writer(path) as writer:
        for chunk in texts.iterate_chunks():
            strings = chunk.to_strings()
            encoded = tokenizer.encode(strings)  # uses all cores
            for ids in encoded:
                writer.append(array("i", ids))
            if verify:
                lossy_count += sum(map(str.__ne__, strings, tokenizer.decode(encoded)))
    return lossy_count


def _compute_byte_offsets(tokenizer: Tokenizer, texts: RaggedArray) -> np.ndarray:
    """Return the byte offset of each token's first character, followed by the text length."""
    offsets = array("q")
    for chunk in texts.iterate_chunks():
        strings = chunk.to_strings()
        for text_start, text, starts in zip(
            chunk.starts, strings, tokenizer.get_token_offsets(strings), strict=True
        ):
            offsets.extend(text_start + len(text[:start].encode()) for start in starts)
    return np.array([0, *offsets[1:], len(texts.values)])


def _detect_bleu_tokenizer(references: RaggedArray) -> str:
    """Choose a sacrebleu tokenizer. The default splits at spaces, which some scripts lack."""
    sample = "".join(next(references[:: len(references) // 200 + 1].iterate_chunks()).to_strings())

    def compute_script_fraction(script: str) -> float:
        return len(re.findall(f"[{script}]", sample)) / max(len(sample), 1)

    if compute_script_fraction("\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff") > 0.1:
        return "char"  # Japanese, Thai, Lao, Burmese, Khmer
    return "zh" if compute_script_fraction("\u3400-\u9fff") > 0.1 else "13a"
