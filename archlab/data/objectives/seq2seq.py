"""Sequence-to-sequence training: predict the target, then the EOS token, from the source."""

from dataclasses import dataclass
from typing import ClassVar

from archlab.data.split import Encoded, Split


@dataclass(frozen=True)
class Seq2Seq:
    running: ClassVar[bool] = False

    def examples(self, data: Encoded) -> Split:
        return Split(
            data.tokenizer, data.source, data.target, data.text, append_eos=True, generates=True
        )
