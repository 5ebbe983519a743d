"""The exit status of each rank of a job, and the root cause of the job's failure."""

import signal
import traceback
from collections.abc import Mapping
from dataclasses import dataclass

from archlab.errors import InvalidInputError
from archlab.training.failures import RANK_LOST_MESSAGE, translate_error


@dataclass(frozen=True)
class WorkerOutcome:
    status: str  # as in result.json, or "refused"
    message: str = ""

    @classmethod
    def from_error(cls, error: Exception) -> "WorkerOutcome":
        translated = translate_error(error)
        if translated is None:
            traceback.print_exception(error)
            return cls("failed", repr(error)[:2000])
        return cls(
            "refused" if isinstance(translated, InvalidInputError) else translated.status,
            str(translated),
        )

    @classmethod
    def from_exit_code(cls, exit_code: int) -> "WorkerOutcome":
        """Build the outcome of a worker that died with `exit_code` before reporting one."""
        reason = (
            f"killed by {signal.Signals(-exit_code).name}"
            if exit_code < 0
            else f"exit code {exit_code}"
        )
        hint = " If memory ran out, raise batch.accumulate." if exit_code == -signal.SIGKILL else ""
        return cls("failed", f"The process died ({reason}).{hint}")


def find_root_cause(outcomes: Mapping[int, WorkerOutcome], world_size: int) -> WorkerOutcome | None:
    """Return the failure in `outcomes` that caused the others, or None if all ranks finished."""
    failed = {rank: o for rank, o in sorted(outcomes.items()) if o.status != "finished"}
    if not failed:
        return None
    # Once a rank has failed, srun sends SIGTERM to the rest.
    rank = min(
        failed,
        key=lambda n: (failed[n].message == RANK_LOST_MESSAGE, failed[n].status == "interrupted"),
    )
    if list(failed.values()) == [failed[rank]] * world_size:
        return failed[rank]
    return WorkerOutcome(failed[rank].status, f"Rank {rank}: {failed[rank].message}")
