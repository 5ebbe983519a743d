"""Audit a corpus: lengths, duplicates, overlap with the training split, and unknown tokens."""

import numpy as np

from archlab.batch import IMAGE_TOKEN_ID
from archlab.data.corpus import Corpus
from archlab.data.ragged import RaggedArray
from archlab.data.split import Split
from archlab.studies.reports.cells import BLANK
from archlab.studies.reports.tables import ReportTable


def hash_sequences(sequences: RaggedArray) -> np.ndarray:
    """Return a 64-bit hash of each of the `sequences`."""
    values = (
        sequences.values[start : start + length]
        for start, length in zip(sequences.starts, sequences.lengths, strict=True)
    )
    return np.fromiter((hash(value.tobytes()) for value in values), np.int64, len(sequences))


def count_tokens(split: Split) -> np.ndarray:
    counts = np.zeros(split.tokenizer.size, np.int64)
    for chunk in (*split.source.iterate_chunks(), *split.target.iterate_chunks()):
        ids = chunk.flatten()
        counts += np.bincount(ids[ids != IMAGE_TOKEN_ID], minlength=len(counts))
    return counts


def audit_corpus(corpus: Corpus) -> tuple[ReportTable, list[str]]:
    """Return a table of statistics with a column per split, and a list of warnings."""
    columns: dict[str, dict[str, str]] = {}
    warnings = [f"Skipped: {count:,} {reason}." for reason, count in corpus.skipped.items()]
    for name in ("train", "val", "test"):
        split: Split = getattr(corpus, name)
        sources = hash_sequences(
            split.text.sources if split.images and split.text else split.source
        )
        counts = count_tokens(split)
        pairs = sources * 1_000_003 + hash_sequences(split.target)
        if name == "train":
            train_sources, train_pairs, train_tokens = sources, pairs, counts > 0
        unk = corpus.tokenizer.unk
        unknown_count = 0 if unk is None else counts[unk]
        columns[name] = column = {
            "Examples": f"{len(split):,}",
            "Source tokens: median, 99%, most": format_lengths(split.source_lengths),
            "Target tokens: median, 99%, most": format_lengths(split.target_lengths),
            "Repeats of an earlier example": format_count(
                len(pairs) - len(np.unique(pairs)), len(pairs)
            ),
            "Unknown tokens": format_count(unknown_count, counts.sum()),
        }
        if unknown_count:
            warnings.append(f"The tokenizer does not know {unknown_count:,} tokens of {name}.")
        if name == "train":
            continue
        column["Tokens never trained on"] = format_count(counts[~train_tokens].sum(), counts.sum())
        overlap = int(np.isin(pairs, train_pairs).sum())
        column["Examples also in train"] = format_count(overlap, len(pairs))
        if split.generates:
            column["Sources also in train"] = format_count(
                int(np.isin(sources, train_sources).sum()), len(pairs)
            )
        unpaired = corpus.train.source is corpus.train.target
        if (split.images or unpaired) and (
            source_overlap := np.isin(sources, train_sources).sum()
        ) > overlap:
            noun = "images" if split.images else "sources"
            warnings.append(
                f"Training holds {source_overlap:,} of the {name} {noun}: scores will flatter."
            )
        elif overlap:
            warnings.append(
                f"Training holds {overlap:,} of the {name} examples: scores will flatter."
            )
    rows = [
        [key, *(statistics.get(key, BLANK) for statistics in columns.values())] for key in column
    ]
    caption = f"The vocabulary has {corpus.tokenizer.size:,} tokens."
    return ReportTable("Data", caption, ["", *columns], rows), warnings + corpus.notes


def format_lengths(values: np.ndarray) -> str:
    return ", ".join(f"{n:.0f}" for n in np.quantile(values, [0.5, 0.99, 1], method="nearest"))


def format_count(count: int, total: int) -> str:
    return f"{count:,} ({count / total:.2%})" if count else "0"
