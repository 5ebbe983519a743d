"""`method=prune`: remove the least important heads and neurons, then run recovery training."""

import copy
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from archlab import build
from archlab.batch import Batch
from archlab.config.composition import Config, apply_overrides, compose_with_hydra
from archlab.data.samplers import StepBatchSampler
from archlab.deploy import importance
from archlab.deploy.method import Compressed, Method, SourceRun
from archlab.errors import ExecutionError, InvalidInputError, check_range
from archlab.evaluation import scoring
from archlab.inference.loading import load
from archlab.model import pruned
from archlab.model.attention import Attention
from archlab.model.embedder import Embedder
from archlab.model.ffn import FeedForward
from archlab.model.transformer import Transformer
from archlab.model.weights import get_weights
from archlab.runtime import hardware

GRANULARITY = {"heads": 1, "neurons": 8}  # kept counts are multiples, for aligned matmuls
MICRO_BATCH_TOKENS = 2048
RECOVERY_LR_FACTOR = 0.2  # of the original's learning rate
DISTILL_SETTINGS = {"soft": 0.9, "temperature": 1.0, "hidden": 1.0}


@dataclass(frozen=True)
class Prune(Method):
    heads: float = 0.3
    neurons: float = 0.3
    by: Literal["gradient", "magnitude"] = "gradient"
    examples: int = 512
    steps: int = 0
    lr: float | None = None
    distill: bool = True

    def __post_init__(self) -> None:
        check_range("method.heads", self.heads, minimum=0, below=1)
        check_range("method.neurons", self.neurons, minimum=0, below=1)
        check_range("method.examples", self.examples, minimum=1, maximum=2**24)
        check_range("method.steps", self.steps, minimum=0)
        check_range("method.lr", self.lr, above=0)
        if self.lr and not self.steps:
            raise InvalidInputError(
                f"method.lr={self.lr} is the recovery learning rate. Set method.steps."
            )

    @property
    def reads_training_data(self) -> bool:
        return self.steps > 0 or self.by == "gradient"

    @property
    def fractions(self) -> dict[str, float]:
        return {
            unit_type: fraction
            for unit_type in GRANULARITY
            if (fraction := getattr(self, unit_type))
        }

    def disable_recovery(self) -> Self:
        return replace(self, steps=0, lr=None)

    def check_config(self, config: Config) -> None:
        model = build.build_meta_model(config, 1)
        if isinstance(model, Embedder):
            objective = config["choices"]["objective"]
            raise InvalidInputError(
                f"method=prune needs a model that predicts tokens, not objective={objective}."
            )
        if self.steps and self.distill and model.design.memory.stateful:
            raise InvalidInputError(
                "A model with a memory cannot be a teacher. Set method.distill=false."
            )
        for unit_type, fraction in self.fractions.items():
            uniform_scores = {
                name: torch.ones(
                    len(importance.get_output_projections(sublayer)),
                    importance.count_units(sublayer),
                )
                for name, sublayer in find_prunable_sublayers(model, unit_type, config).items()
            }
            select_kept_units(uniform_scores, unit_type, fraction)

    def __call__(self, original: SourceRun, work: Path) -> Compressed:
        batches = self.sample_batches(original) if self.by == "gradient" and self.fractions else []
        pruned_run = SourceRun(work / "cut")
        device = torch.device(hardware.resolve_device_type(original.device))
        # `sdpa` has a backward pass.
        scoring_config = apply_overrides(original.config, ["attention=sdpa"], ["attention"])
        model = build.build_inference_model(
            scoring_config, original.tokenizer, original.weights(), device
        )
        config = self.prune_model(model, original.config, batches)
        weights = {name: weight.cpu() for name, weight in get_weights(model).items()}
        if (pruned_run.directory / "result.json").exists() and not have_equal_tensors(
            pruned_run.weights(), weights
        ):
            shutil.rmtree(work / "recovery", ignore_errors=True)  # pruned by different code
        original.write_variant(pruned_run.directory, config, weights)
        before, after = (
            build.build_meta_model(r.config, original.tokenizer.size)
            for r in (original, pruned_run)
        )
        # The backward pass computes no weight's gradient, so it costs what the forward pass does.
        flops = sum(
            before.count_training_flops(b.source_lengths, b.target_lengths) for b in batches
        )
        flops = flops * 2 // 3
        result_fields: dict[str, Any] = {
            "units_before": count_heads_and_neurons(before),
            "units": count_heads_and_neurons(after),
        }
        result_fields["trained_on_devices"] = get_training_device_count(original)
        if not self.steps:
            return Compressed(
                pruned_run.config, pruned_run.weights(), flops=flops, result_fields=result_fields
            )
        recovered = SourceRun(self.run_recovery(original, pruned_run, work / "recovery"))
        predictor = load(pruned_run.directory, device=original.device, trust=original.trust)
        test = scoring.evaluate(predictor, original.corpus.test).scores
        val = scoring.evaluate_likelihood(predictor, original.corpus.val).scores
        note = (
            f"Recovery gave it {self.steps:,} more steps than its original had, which flatters "
            "pruning if the original could still gain from them. See its score before recovery."
        )
        result_fields["before_recovery"] = {"val": val, "test": test}
        return Compressed(
            pruned_run.config,
            recovered.weights(),
            recovery=recovered.directory,
            flops=flops,
            result_fields=result_fields,
            notes=[note],
        )

    def sample_batches(self, original: SourceRun) -> list[Batch]:
        train = original.corpus.train
        sampler = StepBatchSampler(train, original.config["seed"], min(self.examples, len(train)))
        batch_count = int(sum(map(sum, sampler.get_lengths(0)))) // MICRO_BATCH_TOKENS + 1
        return [
            batch
            for index in range(batch_count)
            if len(batch := sampler.get_batch(0, index, batch_count))
        ]

    def prune_model(self, model: Transformer, config: Config, batches: list[Batch]) -> Config:
        """Prune `model` in place, and return the config that matches its new weight shapes."""
        sublayers_by_type = {
            unit_type: find_prunable_sublayers(model, unit_type, config)
            for unit_type in self.fractions
        }
        all_sublayers = {
            name: sublayer
            for sublayers in sublayers_by_type.values()
            for name, sublayer in sublayers.items()
        }
        if self.by == "gradient":
            scores = importance.compute_gradient_scores(all_sublayers, model, batches)
        else:
            scores = importance.compute_magnitude_scores(all_sublayers)
        entries = {entry["sublayer"]: entry for entry in config["model"]["pruned"] or []}
        for unit_type, fraction in self.fractions.items():
            type_scores = {name: scores[name] for name in sublayers_by_type[unit_type]}
            for name, kept_indices in select_kept_units(type_scores, unit_type, fraction).items():
                remaining = prune_sublayer(all_sublayers[name], kept_indices, entries.get(name, {}))
                entries[name] = {"sublayer": name, unit_type: remaining}
        config = copy.deepcopy(config)
        config["model"]["pruned"] = [
            entries[n] for n in pruned.find_sublayers(model) if n in entries
        ]
        return config

    def run_recovery(self, original: SourceRun, pruned_run: SourceRun, directory: Path) -> Path:
        """Train from the pruned weights with the original's data and optimiser, in `directory`."""
        from archlab.training.job import Job
        from archlab.training.run import run_job

        config, defaults = copy.deepcopy(pruned_run.config), compose_with_hydra([])
        for group in ("attention", "decode", "logger", "launcher", "trainer"):
            config[group], config["choices"][group] = defaults[group], defaults["choices"][group]
        teacher = str(original.directory) if self.distill else None
        config["distill"] = DISTILL_SETTINGS | {"teacher": teacher, "trust": original.trust}
        config["seed"] += original.result["steps"]  # avoids repeating the first batches
        config |= {"init": str(pruned_run.directory), "out": str(directory), "compile": "auto"}
        config["trainer"] |= {"accelerator": original.device, "max_steps": self.steps}
        config["trainer"]["precision"] = pruned_run.config["trainer"]["precision"]
        config["batch"]["accumulate"] *= get_training_device_count(original)
        config["optim"] |= {
            "lr": self.lr or RECOVERY_LR_FACTOR * config["optim"]["lr"],
            "warmup": 0.1,
        }
        config["optim"] |= {"decay": "linear", "final_lr": 0.0}
        config["validation"] = {"every_steps": -(-self.steps // 2), "average": None}
        config["decode"]["max_length"] = 1  # the compressed run is scored, not this one
        try:
            run_job(Job(config, directory, "recovery"))
        except ExecutionError as error:
            if error.status != "diverged":
                raise
            learning_rate = config["optim"]["lr"]
            advice = "Lower method.lr, and choose another out= or delete this one."
            raise ExecutionError(
                f"Recovery diverged at learning rate {learning_rate:g}. {advice}", "diverged"
            ) from error
        return directory


def have_equal_tensors(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(first[n].equal(second[n]) for n in first)


def get_training_device_count(original: SourceRun) -> int:
    """Return the number of devices in training. The config's micro-batch count is per device."""
    previous_compression = original.result.get("compression", {})
    return previous_compression.get("trained_on_devices") or original.result["hardware"]["devices"]


def find_prunable_sublayers(
    model: Transformer, unit_type: str, config: Config
) -> dict[str, nn.Module]:
    """Return the sublayers with `unit_type`. Raise `InvalidInputError` for a non-standard one."""
    sublayers: dict[str, nn.Module] = {}
    for name, sublayer in pruned.find_sublayers(model).items():
        if isinstance(sublayer, Attention) != (unit_type == "heads"):
            continue
        sublayers[name], ffns = sublayer, pruned.find_feed_forwards(sublayer)
        if not (
            pruned.has_plain_heads(sublayer) or (ffns and all(map(has_elementwise_neurons, ffns)))
        ):
            has_memory = model.design.memory.stateful
            group = "ffn" if unit_type == "neurons" else "memory" if has_memory else "pattern"
            raise InvalidInputError(
                f"The {unit_type} of {group}={config['choices'][group]} cannot be pruned: its "
                f"computation is non-standard. Set method.{unit_type}=0."
            )
    return sublayers


def has_elementwise_neurons(ffn: FeedForward) -> bool:
    """Return whether each neuron's activation depends only on the features at its own index."""
    if not all(name.startswith(("up.", "down.")) for name in ffn.state_dict()):
        return False
    h, indices = torch.arange(8.0 * ffn.inputs).sin()[None], torch.tensor([0, 3, 5])
    subset_output = ffn.activate(h[:, pruned.compute_feature_indices(indices, 8, [1] * ffn.inputs)])
    return torch.allclose(subset_output, ffn.activate(h)[:, indices], atol=1e-6)


def select_kept_units(
    scores: Mapping[str, Tensor], unit_type: str, fraction: float
) -> dict[str, Tensor]:
    """Return the kept indices [experts or 1, kept] of each sublayer that loses units.

    At least `fraction` of all units are removed, lowest scores first across sublayers, in chunks of
    `GRANULARITY[unit_type]`.
    """
    granularity, chunks = GRANULARITY[unit_type], []
    for name, score in scores.items():
        ranked = score.sort(descending=True).values.mean(0).split(granularity)
        chunks += [(float(chunk.mean()), name, len(chunk)) for chunk in ranked[:0:-1]]
    counts = {name: score.shape[1] for name, score in scores.items()}
    total, removed = sum(map(Tensor.numel, scores.values())), 0
    for _, name, count in sorted(chunks, key=lambda chunk: chunk[0]):
        if removed / total < fraction:
            counts[name] -= count
            removed += count * len(scores[name])
    if removed / total < fraction:
        minimum = "one key-value head" if unit_type == "heads" else f"{granularity} neurons"
        raise InvalidInputError(
            f"method.{unit_type}={fraction} must be at most {removed * 100 // total / 100} for "
            f"this model, since each sublayer keeps {minimum}."
        )
    return {
        name: score.topk(counts[name]).indices.sort().values
        for name, score in scores.items()
        if counts[name] < score.shape[1]
    }


def prune_sublayer(
    sublayer: nn.Module, kept_indices: Tensor, previous_entry: Mapping[str, Any]
) -> list[int] | int:
    """Prune `sublayer` to `kept_indices`, and return the value for its `model.pruned` entry.

    `previous_entry` is its entry from an earlier pruning, or empty.
    """
    if isinstance(sublayer, Attention):
        original_indices = previous_entry.get("heads", range(sublayer.size.kv_head_count))
        pruned.keep_heads(sublayer, kept_indices[0])
        return [original_indices[n] for n in kept_indices[0].tolist()]
    for ffn, neurons in zip(pruned.find_feed_forwards(sublayer), kept_indices, strict=True):
        pruned.keep_neurons(ffn, neurons)
    return kept_indices.shape[1]


def count_heads_and_neurons(model: Transformer) -> dict[str, int]:
    sublayers = pruned.find_sublayers(model).values()
    return {
        "heads": sum(s.size.heads for s in sublayers if isinstance(s, Attention)),
        "neurons": sum(
            ffn.down.in_features for s in sublayers for ffn in pruned.find_feed_forwards(s)
        ),
    }
