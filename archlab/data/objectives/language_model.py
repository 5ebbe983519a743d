"""Language modelling on windows of running text.

With a context of 4, the text a b c d e f gives these (source, target) examples:

    causal-lm   (, a b c d)   (, e f)
    prefix-lm   (a b, c d)    (e, f)
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from archlab.data.keys import check_fraction
from archlab.data.ragged import RaggedArray
from archlab.data.rows import TextExamples
from archlab.data.split import Encoded, Split


def build_windows(data: Encoded, prefix: float) -> Split:
    """Divide `data` into windows that neither overlap nor cross documents.

    The first fraction `prefix` of each window is its source.
    """
    assert data.context is not None
    tokens = data.target.values
    document_starts = data.target.starts[data.text.sources.lengths > 0]
    bounds = np.unique(np.r_[0, document_starts, len(tokens)])  # document boundaries
    counts = -(-np.diff(bounds) // data.context)
    should_shift = data.training and not len(document_starts)
    if should_shift and len(tokens) > data.context:
        counts[0] = len(tokens) // data.context  # shifted windows cover the remainder
    window_indices = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    starts = np.repeat(bounds[:-1], counts) + window_indices * data.context
    stops = np.minimum(starts + data.context, np.repeat(bounds[1:], counts))
    prefix_lengths = np.maximum((stops - starts) * prefix, prefix > 0).astype(np.int64)
    target_starts = np.minimum(starts + prefix_lengths, stops - 1)

    def split_windows(
        values: np.ndarray, a: np.ndarray, b: np.ndarray, c: np.ndarray
    ) -> list[RaggedArray]:
        return [RaggedArray(values, a, b - a), RaggedArray(values, b, c - b)]

    text = None
    if data.offsets is not None:
        byte_offsets = (data.offsets[boundary] for boundary in (starts, target_starts, stops))
        text = TextExamples.from_pairs(*split_windows(data.text.references.values, *byte_offsets))
    source, target = split_windows(tokens, starts, target_starts, stops)
    return Split(
        data.tokenizer,
        source,
        target,
        text,
        append_eos=False,
        generates=prefix > 0,
        shift_windows=should_shift,
        continues=window_indices > 0,
    )


@dataclass(frozen=True)
class CausalLM:
    running: ClassVar[bool] = True

    def examples(self, data: Encoded) -> Split:
        return build_windows(data, 0)


@dataclass(frozen=True)
class PrefixLM:
    prefix: float = 0.5

    running: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_fraction("objective.prefix", self.prefix)

    def examples(self, data: Encoded) -> Split:
        return build_windows(data, self.prefix)
