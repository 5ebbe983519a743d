"""Translation of training exceptions into errors that name the remedy."""

import safetensors
import torch

from archlab.errors import ExecutionError, InvalidInputError

OUT_OF_MEMORY_MESSAGE = (
    "Out of memory. These keys use less memory without changing the result, so the run can resume: "
    "raise batch.accumulate, set gradient_checkpointing=1, lower decode.batch, use trainer=fsdp. "
    "For a new run, try attention=chunked, or a smaller size or data.max_length."
)
RANK_LOST_MESSAGE = (
    "Another rank failed or cannot be reached; see its output. The same command continues."
)


def translate_error(error: Exception) -> InvalidInputError | ExecutionError | None:
    """Return `error` as an error with a remedy, or None if no remedy is known."""
    if isinstance(error, InvalidInputError | ExecutionError):
        return error
    if isinstance(error, OSError | safetensors.SafetensorError):
        return ExecutionError(
            f"{error}. Free disk space or repair the disk, then run the same command."
        )
    # The CPU's allocator and Gloo have no dedicated exception types.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
        return ExecutionError(OUT_OF_MEMORY_MESSAGE)
    if isinstance(error, RuntimeError) and "gloo/transport" in str(error):
        return ExecutionError(RANK_LOST_MESSAGE)
    return None
