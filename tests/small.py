"""Small models, batches and runs for tests."""

import copy
import csv
import dataclasses
import functools
import subprocess
import sys

import torch

from archlab import build
from archlab.batch import Batch
from archlab.config.composition import apply_overrides, compose, list_group_options
from archlab.training.job import Job

VOCABULARY = 23
GROUPS = list_group_options()
ARCHS = [arch for arch in GROUPS["arch"] if arch != "encoder"]  # those that generate
SIZE = ("size.width=32", "size.depth=4", "size.heads=2")
SMALL_OPTION_OVERRIDES = {  # overrides that make an option take effect at these sizes
    "pattern=window": ("pattern.window=3",),
    "pattern=longformer": ("pattern.window=3", "pattern.global_tokens=2"),
    "pattern=bigbird": ("pattern.window=2", "pattern.global_blocks=1", "pattern.random_blocks=2"),
    "pattern=reformer": ("pattern.window=3", "pattern.buckets=4"),
    "pattern=linformer": ("pattern.rank=3",),
    "attention=chunked": ("attention.queries=4",),
    "ffn=moe": ("ffn.experts=4", "ffn.every=1"),
}
RUN = (
    *("data=reverse", "data.train_examples=300", "data.test_examples=21"),
    *("size.width=16", "size.depth=2", "size.heads=2", "batch.examples=7", "trainer.max_steps=12"),
    *("trainer.accelerator=cpu", "trainer.precision=32-true", "validation.every_steps=4"),
)


@functools.cache
def _compose_cached(overrides):
    return compose(overrides)


def compose_config(*overrides):
    """Like `compose`, but faster: Hydra composes each group's option only once."""
    options = [o for o in overrides if o.partition("=")[0] in GROUPS]
    settings = copy.deepcopy(_compose_cached(tuple(o for o in options if o.startswith("data="))))
    for option in options:
        group, _, name = option.partition("=")
        settings[group], settings["choices"][group] = (
            copy.deepcopy(_compose_cached((option,))[group]),
            name,
        )
    return apply_overrides(settings, [o for o in overrides if o not in options], list(settings))


def build_model(*overrides, device="cpu", half=False, dtype=torch.float32):
    """Build a model with random weights, far from initialisation and independent of the kernel."""
    settings = compose_config(
        *SIZE, *(s for o in overrides for s in SMALL_OPTION_OVERRIDES.get(o, ())), *overrides
    )
    design = build.design(settings, VOCABULARY, bos=0, blanks=(19, 20, 21, 22))
    kernel = design.kernel.resolve_kernel(
        build.get_kernel_requirements(design, device, half, training=True)
    )
    module = build.model(settings, dataclasses.replace(design, kernel=kernel))
    generator = torch.Generator().manual_seed(0)
    for p in module.parameters():
        noise = torch.randn(p.shape, generator=generator)
        p.data = noise * p.shape[-1] ** -0.5 if p.ndim > 1 else 1 + 0.3 * noise
    return module.to(device, dtype)


def make_examples(lengths=((5, 4), (1, 7), (0, 3), (21, 1), (14, 17)), seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        tuple(torch.randint(2, VOCABULARY, (n,), generator=generator).tolist() for n in pair)
        for pair in lengths
    ]


def compute_logits(model, pairs):
    """Return one [target length, V] tensor for each example in `pairs`."""
    batch = Batch.from_examples(pairs)
    return model.compute_logits(model.compute_hidden_states(batch)).split(
        batch.target_lengths.tolist()
    )


def compute_gradients(model, *batches, **loss_options):
    model.zero_grad()
    for batch in batches:
        model(batch, **loss_options)[0].backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def compute_relative_error(actual, expected):
    """Return the maximum absolute difference, divided by the maximum magnitude in `expected`."""
    return float((actual - expected).detach().abs().max() / expected.detach().abs().max())


def train_run(run_directory, *overrides):
    """Train for a few seconds in this process, and return the run's result."""
    from archlab.training.run import run_job

    return run_job(Job(compose_config(*RUN, *overrides), run_directory, "test"))


def read_metrics(run_directory):
    with (run_directory / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def run_command(name, *arguments, **options):
    command_line = [sys.executable, "-m", f"archlab.{name}", *map(str, arguments)]
    return subprocess.run(command_line, capture_output=True, text=True, timeout=300, **options)
