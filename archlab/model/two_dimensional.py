"""GLM's two-dimensional positions (Du et al. 2022, section 2.2).

For the source `a <1> c <0>` and the target `d e <end> b </s>` of blank infilling:

    tokens   a  M  c  M     M  d  e   M  b
    first    0  1  2  3     3  3  3   1  1     the source position of the token, or of its blank
    second   0  0  0  0     1  2  3   1  2     the position within the span

So the model learns which blank to fill from the position alone, and never how long a span is.
A source without blanks, as in a pair, is treated as having one after its end.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from archlab.errors import InvalidInputError
from archlab.model.design import Design
from archlab.model.position import Learned, Position, Rotary
from archlab.model.position_tracker import PositionTracker, TokensWithLayout

POSITION_STRIDE = 2**32  # a position is first + second * POSITION_STRIDE


class BlankPositionTracker(PositionTracker):
    """Tracks which blank each target token fills, and its position within the span."""

    def __init__(
        self, source: TokensWithLayout, examples: int, cross: bool, design: Design
    ) -> None:
        ids, layout = source
        self.end_id, *blank_ids = design.blanks or (-1, design.bos)
        blanks = torch.tensor(blank_ids)
        span_indices = torch.full((design.vocabulary,), -1)
        span_indices[blanks] = torch.arange(len(blanks)) if design.blanks else -1
        is_blank, width = span_indices[ids] >= 0, len(blanks) + 1
        flat_indices = (layout.segment * width + span_indices[ids])[is_blank]
        blank_positions = torch.full((examples * width,), -1)
        blank_positions = blank_positions.scatter_reduce(
            0, flat_indices, layout.position[is_blank], "amax"
        )
        self.blank_positions = blank_positions.view(examples, width)  # per span; -1 if absent
        # Cross-attention has no position term, so with it the blanks keep their distinct ids.
        self.span_start_ids = torch.cat([blanks, blanks[:1]]) if cross else blanks[:1].expand(width)
        self.source = source if cross else (torch.where(is_blank, blanks[0], ids), layout)
        self.state: Tensor | None = None  # [3, B, beams]: the arguments of `assign_positions`

    def assign_positions(
        self, target: TokensWithLayout, span_index: Tensor, span_position: Tensor, start: Tensor
    ) -> TokensWithLayout:
        """Return `target` with 2D positions, and with the start id at the start of each span.

        `start` is the position that the architecture assigned to the target's first token.
        """
        ids, layout = target
        span_index = span_index.clamp(max=len(self.span_start_ids) - 1)
        blank_position = self.blank_positions[layout.segment, span_index]
        position = (
            torch.where(blank_position < 0, start, blank_position) + span_position * POSITION_STRIDE
        )
        return torch.where(span_position == 1, self.span_start_ids[span_index], ids), replace(
            layout, position=position
        )

    def transform_sequence(self, target: TokensWithLayout) -> TokensWithLayout:
        ids, layout = target
        index = torch.arange(len(ids))
        is_example_start = layout.segment.diff(prepend=torch.tensor([-1])) != 0
        is_span_start = is_example_start | (ids == self.end_id)
        example_start, span_start = (
            (index * flags).cummax(0).values for flags in (is_example_start, is_span_start)
        )
        span_index = is_span_start.cumsum(0) - is_span_start.cumsum(0)[example_start]
        return self.assign_positions(
            target, span_index, index - span_start + 1, layout.position[example_start]
        )

    def transform_step(self, target: TokensWithLayout) -> TokensWithLayout:
        ids, layout = target
        if self.state is None:
            self.blank_positions, self.span_start_ids = (
                self.blank_positions.to(ids.device),
                self.span_start_ids.to(ids.device),
            )
            state = [torch.zeros_like(ids), torch.ones_like(ids), layout.position]
            self.state = torch.stack(state).view(3, len(self.blank_positions), -1)
        else:  # in place, so that a CUDA graph can replay it
            is_span_start = (ids == self.end_id).view_as(self.state[0])
            self.state[0].add_(is_span_start)
            self.state[1].masked_fill_(is_span_start, 0).add_(1)
        return self.assign_positions(target, *self.state.flatten(1))

    def reorder_beams(self, parents: Tensor) -> None:
        assert self.state is not None
        self.state.copy_(self.state.take_along_dim(parents[None], 2))

    def select_rows(self, rows: Tensor) -> None:
        assert self.state is not None
        self.state = self.state[:, rows]


class TwoDimensional(Position):
    def __init__(self, design: Design, causal: bool, *keys: int) -> None:
        super().__init__(design, causal, *keys)
        if design.markers.start is not None:
            raise InvalidInputError(
                "Two-dimensional positions start each span with the mask token, not tokens.start="
                f"{list(design.markers.start)}. Set tokens.start=null, or change position."
            )
        self.design = design

    def create_tracker(
        self, source: TokensWithLayout, example_count: int, cross: bool
    ) -> PositionTracker:
        return BlankPositionTracker(source, example_count, cross, self.design)


class Learned2D(TwoDimensional, Learned):
    """The paper's scheme: one embedding table per coordinate."""

    def __init__(self, design: Design, causal: bool, max_length: int = 512) -> None:
        super().__init__(design, causal, max_length)
        self.within = nn.Embedding(max_length + 1, design.size.width)

    def embed(self, x: Tensor, position: Tensor) -> Tensor:
        # Finished rows may overrun.
        span_position = (position // POSITION_STRIDE).clamp(max=self.max_positions)
        return super().embed(x, position % POSITION_STRIDE) + self.within(span_position)


class Rotary2D(TwoDimensional):
    """Each coordinate rotates one half of every head, as in ChatGLM-6B."""

    def __init__(self, design: Design, causal: bool, base: float = 10_000.0) -> None:
        super().__init__(design, causal)
        if design.size.head_dim % 4:
            raise InvalidInputError(
                f"position=rope-2d needs heads whose width is a multiple of 4, not "
                f"{design.size.head_dim}. Change size.width or size.heads, or use "
                "position=learned-2d."
            )
        half_design = replace(
            design, size=replace(design.size, head_width=design.size.head_dim // 2)
        )
        self.plain = Rotary(half_design, causal, base)

    def rotation(self, position: Tensor) -> Callable[[Tensor], Tensor]:
        rotate_first, rotate_second = map(
            self.plain.rotation, (position % POSITION_STRIDE, position // POSITION_STRIDE)
        )

        def rotate(x: Tensor) -> Tensor:
            a, b = x.chunk(2, -1)
            return torch.cat([rotate_first(a), rotate_second(b)], -1)

        return rotate
