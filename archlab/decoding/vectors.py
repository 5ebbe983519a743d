"""Batched embedding of texts or images: sort by length, batch, and restore the order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from archlab.batch import Batch
from archlab.decoding.decoder import Decoder
from archlab.errors import InvalidInputError
from archlab.model.embedder import Embedder

SIDES = "source", "target"


@torch.no_grad()
def compute_embeddings(
    decoder: Decoder, inputs: Sequence[Sequence[int]], side: str, batch_slice: slice = slice(None)
) -> Tensor:
    """Return unit vectors [n, d] for `inputs`, on the CPU.

    Only the batches in `batch_slice` are computed; the other rows are zeros.
    """
    model, lengths = decoder.model, torch.tensor([*map(len, inputs)], dtype=torch.long)
    if not isinstance(model, Embedder):
        raise InvalidInputError(
            "This model has no embedding output. Train one with objective=simcse, clip or moco; "
            "init=RUN trainer.max_steps=0 pools an encoder as it is."
        )
    if side not in SIDES:
        raise InvalidInputError(f'side={side!r} must be "source" or "target".')
    if side == "target" and not model.reads_text:
        raise InvalidInputError(
            "This model was trained on images alone. For text too, use objective=clip."
        )
    for i in (~model.can_fit_lengths(lengths, lengths)).nonzero()[:1, 0].tolist():
        raise InvalidInputError(
            f"Input {i + 1} has {len(inputs[i]):,} tokens, and this model has "
            f"{model.decoder.position.max_positions:,} positions. Shorten or split it."
        )
    vectors = torch.zeros(len(inputs), model.design.size.width)
    for indices in list(decoder.iterate_scoring_batches(lengths.tolist()))[batch_slice]:
        batch = Batch.from_examples([(inputs[i], []) for i in indices])
        with decoder.enable_autocast():
            vectors[indices] = model.compute_embeddings(
                batch, SIDES.index(side), model.keep_projection
            ).cpu()
    return vectors
