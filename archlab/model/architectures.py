"""The three architectures of Raffel et al. 2020 (figure 4), and the BERT encoder."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.batch import Batch
from archlab.errors import InvalidInputError
from archlab.model.design import Design
from archlab.model.kernels.kernel import Kernel
from archlab.model.layout import Layout
from archlab.model.position_tracker import TokensWithLayout
from archlab.model.special_tokens import wrap_sequences
from archlab.model.stack import Route
from archlab.model.sublayer import TokenCounts
from archlab.model.transformer import Transformer


class DecoderOnly(Transformer):
    """One causal stack over the concatenated source and target."""

    causal_source = True

    def __init__(self, design: Design, restart_positions: bool = False) -> None:
        super().__init__(design)
        self.restart_positions = restart_positions
        self.decoder = design.stack(design, design.size.depth, causal=self.causal_source)

    def target_layout(self, segment: Tensor, index: Tensor, source_length: Tensor) -> Layout:
        position = index if self.restart_positions else source_length + index
        return Layout(segment, position, index + (source_length if self.causal_source else 1))

    def routes(
        self,
        source: TokensWithLayout,
        target: TokensWithLayout,
        kernels: tuple[Kernel, Kernel],
        on_source: bool = False,
    ) -> tuple[Route, ...]:
        ids, layout = torch.cat([source[0], target[0]]), source[1] + target[1]
        first_output = 0 if on_source else len(source[0])
        return (Route.from_layout(ids, layout, kernels[0], self.device.type, first_output),)

    def read(self, routes: tuple[Route, ...]) -> Tensor:
        (route,) = routes
        return self.decoder(self.embed(route), route)

    def flops(self, source_lengths: Tensor, target_lengths: Tensor, on_source: bool) -> int:
        s, t, n = source_lengths, target_lengths, source_lengths + target_lengths
        count_pairs = self.design.pattern.count_pairs
        last_counts = TokenCounts(int(n.sum()), int(t.sum()), count_pairs(t, n, True))
        counts = replace(
            last_counts,
            outputs=last_counts.tokens,
            pairs=last_counts.pairs + count_pairs(s, n, self.causal_source),
        )
        return self.decoder.flops(counts, counts if on_source else last_counts)


class PrefixDecoder(DecoderOnly):
    """A decoder-only stack with bidirectional attention among the source tokens."""

    causal_source = False


class EncoderDecoder(Transformer):
    """A bidirectional encoder of the source, and a causal decoder that cross-attends to it."""

    cross_attends = True

    def __init__(
        self,
        design: Design,
        encoder_depth: int | None = None,
        decoder_depth: int | None = None,
        shared: bool = False,
    ) -> None:
        super().__init__(design)
        depth = design.size.depth  # an unspecified stack depth gets the remaining blocks
        if encoder_depth is None:
            encoder_depth = depth // 2 if decoder_depth is None else depth - decoder_depth
        if decoder_depth is None:
            decoder_depth = depth - encoder_depth
        depth_message = (
            f"The encoder would have {encoder_depth} blocks and the decoder {decoder_depth}"
        )
        remedy = "Change size.depth, arch.encoder_depth or arch.decoder_depth."
        if min(encoder_depth, decoder_depth) < 1:
            raise InvalidInputError(f"{depth_message}, but each needs one. {remedy}")
        if shared and encoder_depth != decoder_depth:
            raise InvalidInputError(
                f"{depth_message}, but arch.shared=true needs equal depths. {remedy}"
            )
        self.encoder = design.stack(design, encoder_depth, causal=False)
        decoder_design = replace(design, pattern=design.pattern.get_decoder_pattern())
        self.decoder = design.stack(decoder_design, decoder_depth, causal=True, cross=True)
        if shared:
            for block, encoder_block in zip(self.decoder.blocks, self.encoder.blocks, strict=True):
                block.share_weights(encoder_block)

    def target_layout(self, segment: Tensor, index: Tensor, source_length: Tensor) -> Layout:
        return Layout(segment, index, index)

    def routes(
        self,
        source: TokensWithLayout,
        target: TokensWithLayout,
        kernels: tuple[Kernel, Kernel],
        on_source: bool = False,
    ) -> tuple[Route, ...]:
        device = self.device.type
        cross_plan = kernels[1].build_plan(target[1].to_bidirectional(), source[1], device)
        decoder_route = replace(
            Route.from_layout(*target, kernels[0], device), cross_plan=cross_plan
        )
        return Route.from_layout(
            *source, self.design.pattern.over(self.design.kernel), device
        ), decoder_route

    def read(self, routes: tuple[Route, ...]) -> Tensor:
        source, target = routes
        states = self.embed(source)
        if states.shape[0] or torch.is_grad_enabled():  # all ranks need the same gradient set
            states = self.encoder(states, source)
        return self.decoder(self.embed(target), target, states)

    def flops(self, source_lengths: Tensor, target_lengths: Tensor, on_source: bool) -> int:
        s, t = source_lengths, target_lengths
        encoder_counts = TokenCounts(
            int(s.sum()), int(s.sum()), self.design.pattern.count_pairs(s, s, False)
        )
        self_pairs = self.decoder.design.pattern.count_pairs(t, t, True)
        decoder_counts = TokenCounts(
            int(t.sum()), int(t.sum()), self_pairs, int(s.sum()), int(t @ s)
        )
        return self.encoder.flops(encoder_counts) + self.decoder.flops(decoder_counts)


@dataclass(frozen=True, kw_only=True)
class MaskedRoute(Route):
    """A route that also locates the masked tokens to predict."""

    target_indices: Tensor  # [T], indices into the route's tokens


class Encoder(Transformer):
    """One bidirectional stack that predicts the target tokens at the masked source positions."""

    generates = False

    def __init__(self, design: Design) -> None:
        super().__init__(design)
        self.decoder = design.stack(design, design.size.depth, causal=False)

    def target_layout(self, segment: Tensor, index: Tensor, source_length: Tensor) -> Layout:
        return Layout(segment, index, index)

    def build_source_route(self, batch: Batch) -> Route:
        """Return the route of the batch's sources (texts or images), with their special tokens."""
        design, template = self.design, self.design.markers
        ids, lengths = wrap_sequences(
            batch.source, batch.source_lengths, template.before, template.after
        )
        kernel = design.pattern.over(design.kernel)
        route = Route.from_layout(ids, self.build_source_layout(lengths), kernel, self.device.type)
        return self.attach_images((route,), batch)[0]

    def plan_teacher_forcing(self, batch: Batch, on_source: bool = False) -> tuple[Route, ...]:
        if batch.prediction_indices is None:
            raise InvalidInputError(
                "arch=encoder cannot generate a target. Use objective=masked-lm."
            )
        template = self.design.markers
        lengths = batch.source_lengths + len(template.before) + len(template.after)
        starts = lengths.cumsum(0) - lengths + len(template.before)
        indices = (
            starts.repeat_interleave(batch.target_lengths)[: len(batch.prediction_indices)]
            + batch.prediction_indices
        )
        indices = F.pad(indices, (0, len(batch.target) - len(indices)))  # for padding targets
        return (MaskedRoute(**vars(self.build_source_route(batch)), target_indices=indices),)

    def read(self, routes: tuple[Route, ...]) -> Tensor:
        (route,) = routes
        assert isinstance(route, MaskedRoute)
        return self.decoder(self.embed(route), route)[route.target_indices]

    def flops(self, source_lengths: Tensor, target_lengths: Tensor, on_source: bool) -> int:
        s, count_pairs = source_lengths, self.design.pattern.count_pairs
        return self.decoder.flops(TokenCounts(int(s.sum()), int(s.sum()), count_pairs(s, s, False)))
