"""Process groups and collective operations. Each function also works in a single process."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from archlab.errors import ExecutionError, InvalidInputError

PROCESS_GROUP_TIMEOUT = timedelta(minutes=30)  # for a slow rank; a crash is detected at once
IS_SINGLE_RANK = ContextVar("is_single_rank", default=False)


def is_launched() -> bool:
    """Return whether this process is already a rank of a job, as under `torchrun` or `srun`."""
    return {"RANK", "WORLD_SIZE"} <= os.environ.keys() or is_under_srun()


def is_under_srun() -> bool:
    """Return whether this process is one of several tasks of an `srun` step.

    A batch script also has SLURM_NTASKS, and `srun --pty` has a step, but each is one process.
    """
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not os.isatty(0)


def read_slurm_environment() -> dict[str, str]:
    """Return the environment variables that `torchrun` would set for this Slurm task."""

    def query_slurm(*command: str) -> str:
        return subprocess.check_output(command, text=True).split()[0]

    slurm = {k.removeprefix("SLURM_"): v for k, v in os.environ.items() if k.startswith("SLURM_")}
    node = query_slurm("scontrol", "show", "hostnames", slurm["STEP_NODELIST"])
    return {
        "RANK": slurm["PROCID"],
        "LOCAL_RANK": slurm["LOCALID"],
        "WORLD_SIZE": slurm["STEP_NUM_TASKS"],
        "MASTER_ADDR": query_slurm(
            "sinfo", "--all", "--noheader", f"--nodes={node}", "--format=%o"
        ),
        # Below Linux's ephemeral ports, and distinct for the jobs and steps that share a node.
        "MASTER_PORT": str(20_000 + (int(slurm["JOB_ID"]) + 1009 * int(slurm["STEP_ID"])) % 12_000),
    }


def init_process_group(store: dist.Store | None = None) -> None:
    """Initialise the process group.

    CPU tensors use Gloo, so their collectives never wait for a GPU.
    """
    if dist.is_initialized():
        return
    if "RANK" not in os.environ:
        os.environ.update(read_slurm_environment() | dict(os.environ))
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo",
        store=store,
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=PROCESS_GROUP_TIMEOUT,
    )


def destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def select_device(device_type: str) -> torch.device:
    """Select and return this rank's device. A rank may see all of its node's GPUs, or only one."""
    if device_type == "cpu":
        return torch.device("cpu")
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) if dist.is_initialized() else 0
    torch.cuda.set_device(local_rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


@contextmanager
def disable_collectives() -> Iterator[None]:
    """Act as the only rank, so that nothing in this context communicates."""
    token = IS_SINGLE_RANK.set(True)
    try:
        yield
    finally:
        IS_SINGLE_RANK.reset(token)


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() and not IS_SINGLE_RANK.get() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() and not IS_SINGLE_RANK.get() else 1


def all_reduce_sum(x: torch.Tensor) -> torch.Tensor:
    if get_world_size() > 1:
        dist.all_reduce(x)
    return x


def all_gather_rows(rows: torch.Tensor) -> tuple[torch.Tensor, slice]:
    """Concatenate all ranks' `rows`, whose counts may differ. Also return this rank's slice."""
    counts = all_reduce_sum(len(rows) * (torch.arange(get_world_size()) == get_rank())).tolist()
    local_slice = slice(sum(counts[: get_rank()]), sum(counts[: get_rank() + 1]))
    gathered = rows.new_zeros(sum(counts), *rows.shape[1:])
    gathered[local_slice] = rows
    return all_reduce_sum(gathered), local_slice


def start_all_reduce_max(read_values: Callable[[], list[int]]) -> Callable[[], list[int]]:
    """Start an asynchronous elementwise maximum of `read_values()` over all ranks.

    Return a function that waits for the result.
    """
    if get_world_size() == 1:
        return read_values
    values = torch.tensor(read_values())
    handle = dist.all_reduce(values, dist.ReduceOp.MAX, async_op=True)

    def wait_for_result() -> list[int]:
        handle.wait()
        return values.tolist()

    return wait_for_result


def all_gather_object[T](value: T) -> list[T]:
    if get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * get_world_size()
    dist.all_gather_object(values, value)
    return values


def run_on_rank_zero[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0 and broadcast its result or exception."""
    if get_world_size() == 1:
        return function()
    outcome: list[Any] = [None, None]
    if get_rank() == 0:
        try:
            outcome[0] = function()
        except (InvalidInputError, ExecutionError, OSError) as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]
