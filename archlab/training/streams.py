"""Recurrent memory in training: row i of each batch continues row i of the previous step."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from archlab.batch import Batch
from archlab.config.composition import Config
from archlab.data.objectives.language_model import CausalLM
from archlab.data.samplers import StepBatchSampler, StreamBatchSampler, get_stream_slice
from archlab.errors import InvalidInputError
from archlab.model.memory.state import MemoryState, forward_segment
from archlab.model.transformer import Transformer
from archlab.runtime import distributed


def check_memory_config(
    config: Config, model: Transformer, objective: object, consecutive: bool
) -> None:
    """Raise if `model` has a memory but the data is not consecutive causal-LM text."""
    if not model.design.memory.stateful:
        return
    name = f"memory={config['choices']['memory']}"
    if not isinstance(objective, CausalLM):
        raise InvalidInputError(
            f"{name} is defined for running text that is predicted from end to end. "
            "Use data=text or the like, with objective=causal-lm batch.consecutive=true."
        )
    if not consecutive:
        raise InvalidInputError(
            f"{name} needs each batch to continue the text of the previous one. Add "
            "batch.consecutive=true, also to arms without a memory, so that all use the same data."
        )


def compute_memory_flops(model: Transformer, order: StepBatchSampler, step_count: int) -> int:
    """Return the FLOPs that the memory adds to `step_count` steps, extrapolated from epoch 0."""
    if not (model.design.memory.stateful and isinstance(order, StreamBatchSampler)):
        return 0
    sizes, (epochs, remaining_steps) = (
        order.count_context_tokens(),
        divmod(step_count, order.steps_per_epoch),
    )

    def compute_prefix_flops(count: int) -> int:
        context_lengths, lengths = (torch.tensor(x[:, :count]).long().flatten() for x in sizes)
        return 3 * model.design.memory.count_flops(model.decoder, context_lengths, lengths)

    epoch_flops = compute_prefix_flops(order.steps_per_epoch)
    return epochs * epoch_flops + compute_prefix_flops(remaining_steps)


def list_memory_notes(model: Transformer, order: StepBatchSampler, step_count: int) -> list[str]:
    """Return a caveat if training never fills the memory, since streams restart in each epoch."""
    if not (model.design.memory.stateful and isinstance(order, StreamBatchSampler)):
        return []
    peak = int(order.count_context_tokens()[0][:, :step_count].max(initial=0))
    slots = model.design.memory.max_slots
    document_starts = np.flatnonzero(~order.continues)
    if peak >= slots or np.diff(document_starts, append=order.epoch_weight).max() <= min(
        order.steps_per_epoch, step_count
    ):
        return []
    return [
        f"In training the memory holds at most {peak:,} of its {slots:,} tokens, and in scoring it "
        "may be fuller. A smaller batch makes each lane longer."
    ]


class StreamStates:
    """The memory state of each of this rank's micro-batches.

    It is saved per stream, so that a run can resume with another world size or `batch.accumulate`.
    """

    def __init__(
        self, stream_count: int, accumulate: int, saved_state: Mapping[str, Tensor]
    ) -> None:
        global_state = (
            MemoryState.from_tensors([saved_state])
            if saved_state
            else MemoryState.create_empty(stream_count)
        )
        local_indices = range(
            distributed.get_rank() * accumulate, (distributed.get_rank() + 1) * accumulate
        )
        self.states = {
            index: global_state[
                get_stream_slice(stream_count, index, distributed.get_world_size() * accumulate)
            ]
            for index in local_indices
        }

    def compute_loss(
        self, model: Transformer, batch: Batch, global_index: int, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        """Return the loss and NLL of `batch`, and advance the state at `global_index`."""
        assert batch.continues is not None
        state = self.states[global_index].reset_new_documents(batch.continues)
        loss, nll, self.states[global_index] = forward_segment(model, batch, state, smoothing)
        return loss, nll

    def gather_state(self) -> dict[str, Tensor]:
        """Return the state of all streams on all ranks. All ranks must call this."""
        rank_states = distributed.all_gather_object(
            [state.to_tensors() for state in self.states.values()]
        )
        return MemoryState.from_tensors(
            [tensors for states in rank_states for tensors in states]
        ).to_tensors()
