"""Objectives convert tokenised rows to (source, target) examples. Each has its own module."""

from typing import ClassVar, Protocol

from archlab.data.split import Encoded, Split


class Objective(Protocol):
    """The interface of objectives.

    An objective may also define `in_place = True`, if each target token is predicted at a source
    index, and `marks(context)`, which returns the names of the special tokens that it requires.
    """

    running: ClassVar[bool]  # whether the input is running text rather than pairs

    def examples(self, data: Encoded) -> Split: ...
