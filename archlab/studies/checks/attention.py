"""Record a model's attention masks and weights on one example, and show them as text or a plot."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.batch import IMAGE_TOKEN_ID, Batch, Example
from archlab.data.tokenizer import Tokenizer
from archlab.model.attention import Attention, CrossAttention
from archlab.model.kernels.reference import Reference
from archlab.model.patterns.linformer import LowRankAttention
from archlab.model.special_tokens import SpecialTokenTemplate
from archlab.model.stack import Stack
from archlab.model.transformer import Transformer
from archlab.studies.reports.runs import sanitize_text
from archlab.studies.reports.tables import ReportTable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class AttentionMap:
    """One layer's attention. `labels` has each query's label in the loss, or an empty string."""

    kind: str  # encoder, decoder or cross
    queries: list[str]
    keys: list[str]
    labels: list[str]
    weights: Tensor  # [H, Q, K]
    is_low_rank: bool = False  # whether the keys are linear combinations of the tokens

    @property
    def mask(self) -> Tensor:
        return (self.weights > 0).any(0)

    def build_table(self, name: str) -> ReportTable:
        mask_rows = [" ".join(".#"[attends] for attends in row) for row in self.mask.tolist()]
        if self.is_low_rank:
            mask_rows = [f"{len(self.keys)} mixtures of all"] * len(mask_rows)
        rows = [list(row) for row in zip(self.queries, mask_rows, self.labels, strict=True)]
        return ReportTable(
            f"{name}: {self.kind}", "", ["Reads", "Sees", "Predicts"], rows, labels=3
        )

    def build_overview(self, name: str, block_count: int = 32) -> ReportTable:
        """Return the last head's mask, pooled into at most `block_count` blocks per axis."""
        mask = (self.weights[-1] > 0).float()
        block_size = -(-len(mask) // block_count)
        densities = F.avg_pool2d(mask[None], block_size, ceil_mode=True)[0]
        levels = ((densities > 0).int() + (densities == 1)).tolist()
        rows = [
            [str(n * block_size), " ".join(".+#"[m] for m in row)] for n, row in enumerate(levels)
        ]
        caption = (
            f"Squares of {block_size} by {block_size} tokens: # all pairs, + some, . none. "
            f"A token sees {float(mask.sum(1).mean()):.0f} of the {len(mask)} on average."
        )
        return ReportTable(f"{name}: {self.kind}", caption, ["From token", "Sees"], rows, labels=2)


class RecordingKernel(Reference):
    """Records each layer's attention weights, with the stack and sublayer that computed them."""

    def __init__(self) -> None:
        self.active_modules: dict[type, Any] = {}
        self.records: list[tuple[Stack, Attention, Tensor]] = []

    def set_active_module(self, module_type: type, module: torch.nn.Module, _: object) -> None:
        self.active_modules[module_type] = module

    def observe_weights(self, weights: Tensor) -> Tensor:
        self.records.append(
            (self.active_modules[Stack], self.active_modules[Attention], weights.cpu())
        )
        return weights


@torch.no_grad()
def maps(
    model: Transformer, tokenizer: Tokenizer, example: Example, places: Tensor | None = None
) -> list[AttentionMap]:
    """Return each layer's attention on `example` under teacher forcing, in execution order.

    An encoder-only model needs `places`, the source positions at which it predicts the target.
    """
    model, kernel = copy.deepcopy(model).float().eval(), RecordingKernel()
    model.design = replace(model.design, kernel=kernel, markers=SpecialTokenTemplate())
    for module in model.modules():
        for module_type in (Stack, Attention):
            if isinstance(module, module_type):
                module.register_forward_pre_hook(partial(kernel.set_active_module, module_type))
    batch = replace(Batch.from_examples([example]), prediction_indices=places)
    if batch.images is None:  # image placeholders: masks do not depend on their values
        batch = replace(batch, source=batch.source.clamp(min=0))
    # So that the last block computes every position.
    model.compute_hidden_states(batch, on_source=True)

    routes = model.plan_teacher_forcing(batch)  # a position scheme may change the input ids
    source_ids = (
        example[0] if IMAGE_TOKEN_ID in example[0] else routes[0].ids[: len(example[0])].tolist()
    )
    source = decode_tokens(tokenizer, source_ids)
    vision_modules = {*model.vision.modules()} if model.vision else ()
    target = decode_tokens(tokenizer, routes[-1].ids[-len(example[1]) :].tolist())
    labels, no_labels = decode_tokens(tokenizer, example[1]), [""] * len(source)
    layers, source_labels = [], no_labels
    if places is not None and not model.generates:
        label_by_position = dict(zip(places.tolist(), labels, strict=True))
        source_labels = [label_by_position.get(n, "") for n in range(len(source))]
    for stack, sublayer, weights in kernel.records:
        if stack in vision_modules:
            continue
        if isinstance(sublayer, LowRankAttention):
            mixtures = [f"mixture {n + 1}" for n in range(sublayer.rank)]
            layers.append(
                AttentionMap("encoder", source, mixtures, source_labels, weights, is_low_rank=True)
            )
        elif stack is not model.decoder or not model.generates:
            layers.append(AttentionMap("encoder", source, source, source_labels, weights))
        elif isinstance(sublayer, CrossAttention):
            layers.append(AttentionMap("cross", target, source, labels, weights))
        elif model.cross_attends:
            layers.append(AttentionMap("decoder", target, target, labels, weights))
        else:
            layers.append(
                AttentionMap(
                    "decoder", source + target, source + target, no_labels + labels, weights
                )
            )
    return layers


def last_layers(found: Sequence[AttentionMap]) -> list[AttentionMap]:
    """Return the last attention map of each `kind`."""
    return list({layer.kind: layer for layer in found}.values())


def decode_tokens(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    if IMAGE_TOKEN_ID in ids:
        return [f"<image {n + 1}>" for n in range(len(ids))]
    texts = tokenizer.backend.decode_batch([[i] for i in ids], skip_special_tokens=False)
    return [sanitize_text(text) or repr(text) for text in texts]


def plot(panels: dict[str, AttentionMap], masks: bool = False) -> "Figure":
    """Plot a panel per title: the mean weights over heads, or with `masks` the attention mask."""
    from matplotlib.figure import Figure

    widths = [len(layer.keys) + 2 for layer in panels.values()]
    height = max(len(layer.queries) for layer in panels.values())
    size = 0.22 * sum(widths) + 0.7 * len(panels), 0.22 * height + 1.4
    figure = Figure(size, layout="constrained")
    axes = figure.subplots(1, len(panels), squeeze=False, width_ratios=widths)[0]
    for ax, (title, layer) in zip(axes, panels.items(), strict=True):
        values = layer.mask.float() if masks else layer.weights.mean(0)
        ax.pcolormesh(values, cmap="Blues", vmin=0, vmax=1, edgecolors="0.9", linewidth=0.5)
        ticks = {"fontsize": 8, "parse_math": False}
        ax.set_xticks(torch.arange(len(layer.keys)) + 0.5, layer.keys, rotation=90, **ticks)
        ax.set_yticks(torch.arange(len(layer.queries)) + 0.5, layer.queries, **ticks)
        ax.set(title=title, aspect="equal", anchor="N", ylim=(len(layer.queries), 0))
    figure.supxlabel("key", fontsize=10), figure.supylabel("query", fontsize=10)
    return figure
