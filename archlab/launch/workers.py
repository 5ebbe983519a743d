"""A job's local worker processes, forked from a server that has only imported modules."""

import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from archlab.launch.launcher import probe_before_launch
from archlab.launch.outcome import WorkerOutcome
from archlab.runtime import distributed
from archlab.runtime.snapshot import Snapshot, get_snapshot, use_snapshot
from archlab.training.failures import RANK_LOST_MESSAGE
from archlab.training.job import Job
from archlab.training.signals import STOP_SIGNALS, SignalHandler

SHUTDOWN_TIMEOUT_SECONDS = 30  # for the other ranks to exit after one has failed
FORK_CONTEXT = multiprocessing.get_context("forkserver")
TIMEOUT_OUTCOME = WorkerOutcome("failed", RANK_LOST_MESSAGE)


@dataclass(frozen=True)
class WorkerSpec:
    """The process settings of one rank."""

    environment: dict[str, str]
    thread_count: int
    store_prefix: str | None = None  # in the store at MASTER_ADDR; None for a single process


def start_fork_server() -> None:
    """Start the fork server, with stop signals blocked and without initialising CUDA.

    Signals sent to the whole process group therefore do not terminate it.
    """
    FORK_CONTEXT.set_forkserver_preload(["archlab.training.run", "rouge_score.rouge_scorer"])
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    multiprocessing.resource_tracker.ensure_running()  # first, as it unblocks signals
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


class WorkerGroup:
    def __init__(
        self, job: Job, specs: list[WorkerSpec], gpus: list[str], store: dist.Store | None = None
    ) -> None:
        start_fork_server()
        probe_before_launch(job)
        self.job, self.gpus, self.store = job, gpus, store
        self.deadline = float("inf")
        self.outcomes: list[WorkerOutcome | None] = [None] * len(specs)
        self.pipes, self.processes = [], []
        for spec in specs:
            receiver, sender = FORK_CONTEXT.Pipe(duplex=False)
            self.pipes.append(receiver)
            self.processes.append(
                FORK_CONTEXT.Process(target=run_worker, args=(job, spec, get_snapshot(), sender))
            )
            self.processes[-1].start()
            sender.close()

    def terminate_workers(self) -> None:
        for process in self.processes:
            process.terminate()

    def poll_outcomes(self) -> list[WorkerOutcome] | None:
        """Return the outcome of every rank on every node, or None while any is still running."""
        is_timed_out = time.monotonic() > self.deadline
        for index, (process, pipe) in enumerate(zip(self.processes, self.pipes, strict=True)):
            if is_timed_out:  # NCCL would wait for a dead rank until its timeout
                process.kill()
                process.join()
            if self.outcomes[index] is None and process.exitcode is not None:
                try:
                    self.outcomes[index] = pipe.recv()
                except EOFError:
                    self.outcomes[index] = (
                        TIMEOUT_OUTCOME
                        if is_timed_out
                        else WorkerOutcome.from_exit_code(process.exitcode)
                    )
        all_outcomes = [
            outcome
            for node_outcomes in distributed.all_gather_object(self.outcomes)
            for outcome in node_outcomes
        ]
        completed = [outcome for outcome in all_outcomes if outcome]
        if any(outcome.status != "finished" for outcome in completed):
            self.deadline = min(self.deadline, time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS)
        return completed if len(completed) == len(all_outcomes) else None


def run_worker(job: Job, spec: WorkerSpec, snapshot: Snapshot, pipe: Connection) -> None:
    from archlab.training.run import run_job

    os.environ.clear()
    os.environ.update(spec.environment)
    torch.set_num_threads(spec.thread_count)
    threading.Thread(target=watch_parent, daemon=True).start()
    with use_snapshot(snapshot), SignalHandler(deferred=True) as signals:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        try:
            if spec.store_prefix:
                address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
                distributed.init_process_group(
                    dist.PrefixStore(spec.store_prefix, dist.TCPStore(*address))
                )
            outcome = WorkerOutcome(run_job(job, signals)["status"])
            distributed.destroy_process_group()
        except Exception as error:
            outcome = WorkerOutcome.from_error(error)
        with suppress(BrokenPipeError):
            pipe.send(outcome)


def watch_parent() -> None:
    """Send SIGTERM to this worker when the launcher dies, so that it saves and exits."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
