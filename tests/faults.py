"""Optimisers that capture gradients or inject the faults in $FAULT, in any worker process."""

import json
import multiprocessing
import os
import resource
import signal
import sys
import time
from pathlib import Path

import safetensors.torch
import small
import torch

from archlab.runtime import distributed
from archlab.training import optim, strategies
from archlab.training.job import Job

TESTS_DIRECTORY = str(Path(__file__).parent)


def make_job(directory, *overrides):
    config = small.compose_config(*small.RUN, "dropout=0.2", *overrides)
    config["optim"]["_target_"] = config["optim"]["_target_"].replace(optim.__name__, __name__)
    return Job(config, directory, directory.name)


def encode_fault(action, step, rank=0, lr=None):
    """Return a FAULT value that triggers `action` on `rank` at the start of `step`.

    If `lr` is given, only runs with that learning rate are affected.
    """
    return json.dumps({"action": action, "step": step, "rank": rank, "lr": lr})


def inject_fault(action):
    if action == "ctrl-c":
        os.killpg(0, signal.SIGINT)
    elif action == "kill-launcher":
        os.kill(multiprocessing.parent_process().pid, signal.SIGKILL)
    elif action == "memory":
        torch.empty(2**60, dtype=torch.uint8)
    elif action == "disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, resource.RLIM_INFINITY))
    elif action == "half-write":
        safetensors.torch.save_file = write_half_and_die
    elif action == "bug":
        raise ZeroDivisionError("a variant's bug")
    elif action == "dawdle":
        time.sleep(6 * Path("slowly").exists())
    elif action == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        os.kill(os.getpid(), signal.Signals[action])


def write_half_and_die(tensors, path, metadata):
    content = safetensors.torch.save(tensors, metadata)
    path.write_bytes(content[: len(content) // 2])
    os.kill(os.getpid(), signal.SIGKILL)


class FaultInjectionMixin:
    def rate(self, step, steps):
        is_training = sys._getframe(1).f_code.co_name == "training_step"  # not a verification
        for fault_spec in map(json.loads, os.environ.get("FAULT", "").splitlines()):
            is_due = (fault_spec["step"], fault_spec["rank"]) == (step, distributed.get_rank())
            if is_training and is_due and fault_spec["lr"] in (None, self.lr):
                inject_fault(fault_spec["action"])
        return super().rate(step, steps)

    def optimizer(self, model):
        def save_gradients(*_):
            gradients = strategies.gather_full_tensors(
                {n: p.grad for n, p in model.named_parameters()}
            )
            if distributed.get_rank() == 0:
                torch.save(gradients, os.environ["GRADIENTS"])

        optimizer = super().optimizer(model)
        if "GRADIENTS" in os.environ:  # AdamW does not modify the gradients
            optimizer.register_step_post_hook(save_gradients)
        return optimizer


class AdamW(FaultInjectionMixin, optim.AdamW):
    pass


class Muon(FaultInjectionMixin, optim.Muon):
    pass


def read_outputs(directory):
    """Return the outputs of the finished run in `directory`, without its timings."""
    result = json.loads((directory / "result.json").read_text())
    result_keys = "status", "steps", "best_step", "train_tokens", "train_flops", "val", "test"
    file_names = "model.safetensors", "test.hyp", "test.parquet"
    return {
        **{key: result[key] for key in result_keys},
        **{name: (directory / name).read_bytes() for name in file_names},
        "metrics": [row | {"seconds": None} for row in small.read_metrics(directory)],
    }


def assert_runs_close(actual, expected, tolerance=1e-4):
    """Assert that the runs in directories `actual` and `expected` differ only by rounding."""
    for row, expected_row in zip(
        small.read_metrics(actual), small.read_metrics(expected), strict=True
    ):
        assert [row[k] for k in ("step", "tokens", "lr")] == [
            expected_row[k] for k in ("step", "tokens", "lr")
        ]
        for key in (k for k in row if "/" in k and expected_row[k]):
            assert abs(float(row[key]) - float(expected_row[key])) <= tolerance * (
                1 + float(expected_row[key])
            ), key
    weights, expected_weights = (
        safetensors.torch.load_file(f / "model.safetensors") for f in (actual, expected)
    )
    assert weights.keys() == expected_weights.keys()
    assert (
        max(
            small.compute_relative_error(weights[name], expected_weights[name])
            for name in expected_weights
        )
        <= 10 * tolerance
    )
