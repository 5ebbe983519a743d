"""Rank processes that persist between tests, forked cheaply from the launcher's fork server."""

import os
import signal
import socket
from unittest.mock import patch

import torch
import torch.distributed as dist

from archlab.errors import ExecutionError, InvalidInputError
from archlab.launch.workers import FORK_CONTEXT, start_fork_server
from archlab.runtime import distributed


def serve_requests(pipe, store_path, rank, world_size):
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    torch.set_num_threads(1)
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(world_size)}
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    distributed.init_process_group(dist.FileStore(store_path, world_size))
    while True:
        function, arguments, environment = pipe.recv()
        with patch.dict(os.environ, environment):
            try:
                pipe.send(function(*arguments))
            except (InvalidInputError, ExecutionError) as error:
                pipe.send(error)


class RankPool:
    def __init__(self, world_size, directory):
        start_fork_server()
        self.pipes, self.processes = [], []
        for rank in range(world_size):
            parent_pipe, child_pipe = FORK_CONTEXT.Pipe()
            process = FORK_CONTEXT.Process(
                target=serve_requests, args=(child_pipe, str(directory / "store"), rank, world_size)
            )
            process.start()
            child_pipe.close()
            self.pipes.append(parent_pipe)
            self.processes.append(process)

    def __call__(self, function, *arguments):
        """Call `function` on every rank, and return each one's result or archlab error."""
        for pipe in self.pipes:
            pipe.send((function, arguments, dict(os.environ)))
        assert all(pipe.poll(120) for pipe in self.pipes), "a rank did not reply within 120 s"
        return [pipe.recv() for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
