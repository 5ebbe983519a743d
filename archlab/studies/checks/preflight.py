"""Run the preflight checks of a config and print their results."""

import copy
from math import ceil

import numpy as np
from torch import Tensor

from archlab import build
from archlab.batch import Example
from archlab.config.composition import Config, apply_overrides, list_group_options
from archlab.data.split import Split
from archlab.data.tokenizer import Tokenizer
from archlab.errors import ExecutionError, InvalidInputError
from archlab.model.embedder import Embedder
from archlab.model.patterns.pattern import Pattern
from archlab.model.transformer import Transformer
from archlab.studies.checks import attention, cost, probes
from archlab.studies.checks.audit import audit_corpus
from archlab.studies.reports.cells import format_quantity
from archlab.studies.reports.tables import ReportTable
from archlab.studies.reports.terminal import show_lines, show_table
from archlab.training.recipe import Recipe

EXAMPLE_TOKENS = 6  # maximum source length and target length
PATTERN_TOKENS = 1024  # maximum length of the example on which a pattern is shown
SMALL_MODEL = ["size.width=16", "size.heads=2", "size.kv_heads=null", "size.ffn=8"]


def run_checks(config: Config) -> None:
    recipe = Recipe(config)
    recipe.build_design()  # raises if the kernel cannot train on this machine
    table, warnings = audit_corpus(recipe.corpus)
    show_table(table)
    show_lines("Warnings", dict.fromkeys([*warnings, *recipe.notes]))
    tests = {"Leak test": probes.leaks, "Overfitting one batch": probes.overfits}
    # It predicts no tokens, and its loss cannot reach 0.
    if isinstance(recipe.meta_model, Embedder):
        tests = {"Leak test": probes.probe_embedding_leaks}
    else:
        show_example(recipe)
        if recipe.meta_model.design.pattern != Pattern():
            show_pattern(recipe)
    tests["FLOP count"] = probes.compare_flops
    show_table(build_cost_table(recipe))
    outcomes = {name: test(recipe) for name, test in tests.items()}
    verdicts = {True: "passed", False: "FAILED"}
    show_lines("Tests", (f"{n} {verdicts[o.passed]}. {o.message}" for n, o in outcomes.items()))
    if failed := [name.lower() for name, outcome in outcomes.items() if not outcome.passed]:
        raise ExecutionError(f"The check failed: {' and '.join(failed)}.")


def show_example(recipe: Recipe) -> None:
    """Print one example with the attention masks of the configured and every other architecture."""
    train, tokenizer = recipe.corpus.train, recipe.corpus.tokenizer
    max_lengths = np.maximum(train.source_lengths, train.target_lengths)
    example, positions = truncate_example(
        train, int(np.abs(max_lengths - EXAMPLE_TOKENS).argmin()), EXAMPLE_TOKENS, EXAMPLE_TOKENS
    )
    texts = [" ".join(attention.decode_tokens(tokenizer, token_ids)) for token_ids in example]
    show_lines(
        f"One example, up to {EXAMPLE_TOKENS} tokens of each side",
        [f"Source: {texts[0]}", f"Target: {texts[1]}", "# marks what a token sees, in order."],
    )
    configured_arch = recipe.config["choices"]["arch"]
    for arch in dict.fromkeys([configured_arch, *list_group_options()["arch"]]):
        config = recipe.config
        if arch != configured_arch:
            config = apply_overrides(
                config, [f"arch={arch}", "size.depth=2", *SMALL_MODEL], ["arch", "size"]
            )
        try:
            model = build_untrained_model(config, tokenizer)
        except InvalidInputError as error:
            show_lines(arch, [f"Not shown. {error}"])
            continue
        if model.generates or positions is not None:
            for layer in attention.last_layers(
                attention.maps(model, tokenizer, example, positions)
            ):
                show_table(layer.build_table(arch))


def show_pattern(recipe: Recipe) -> None:
    """Print the pattern's mask and its FLOPs relative to full attention.

    This uses the longest example, since a short one fits any window.
    """
    train, tokenizer = recipe.corpus.train, recipe.corpus.tokenizer
    name = f"pattern={recipe.config['choices']['pattern']}"
    index = int((train.source_lengths + train.target_lengths).argmax())
    source_length = int(train.source_lengths[index])
    target_length = int(train.target_lengths[index])
    fraction = min(PATTERN_TOKENS / (source_length + target_length), 1)
    example, positions = truncate_example(
        train, index, ceil(source_length * fraction), ceil(target_length * fraction)
    )
    model = build_untrained_model(apply_overrides(recipe.config, SMALL_MODEL, ["size"]), tokenizer)
    for layer in attention.last_layers(attention.maps(model, tokenizer, example, positions)):
        if layer.kind != "cross" and not layer.is_low_rank:
            show_table(layer.build_overview(name))
    full_recipe = copy.copy(recipe)
    full_recipe.config = apply_overrides(recipe.config, ["pattern=full"], ["pattern"])
    ratio = cost.count_flops(recipe) / cost.count_flops(full_recipe)
    lines = [f"Training takes {ratio:.0%} of the FLOPs that it would under pattern=full."]
    lines += ["The examples are too short for this pattern to save work."] * (ratio >= 1)
    show_lines(name, lines)


def build_untrained_model(config: Config, tokenizer: Tokenizer) -> Transformer:
    return build.model(
        config, build.design(config, tokenizer.size, tokenizer.bos, tokenizer.infilling_ids)
    )


def truncate_example(
    split: Split, index: int, source_length: int, target_length: int
) -> tuple[Example, Tensor | None]:
    """Return the example at `index`, truncated, and the source positions of its target, if any."""
    batch = split.get_batch(np.array([index]))
    if batch.prediction_indices is None:
        return (batch.source[:source_length].tolist(), batch.target[:target_length].tolist()), None
    # Keep at least one target.
    start = max(int(batch.prediction_indices.min()) + 1 - source_length, 0)
    is_kept = batch.prediction_indices < start + source_length
    source = batch.source[start : start + source_length].tolist()
    return (source, batch.target[is_kept].tolist()), batch.prediction_indices[is_kept] - start


def build_cost_table(recipe: Recipe) -> ReportTable:
    measurement = cost.measure_cost(recipe)
    rows = {
        "Parameters": f"{cost.count_parameters(recipe):,}",
        "Active parameters": f"{cost.count_active_parameters(recipe):,}",
        "Steps": f"{recipe.trainer.max_steps:,}",
        "Epochs": f"{cost.count_epochs(recipe):,.2f}",
        "Training tokens": format_quantity(cost.count_tokens(recipe)),
        "Training FLOPs": format_quantity(cost.count_flops(recipe)),
        "Tokens a second": format_quantity(measurement.tokens_per_second),
        "Peak memory": f"{format_quantity(measurement.peak_memory_bytes)}B",
        "Estimated time": cost.format_duration(measurement.seconds),
    }
    if rows["Active parameters"] == rows["Parameters"]:
        del rows["Active parameters"]
    kernel = recipe.build_design(thread_parallel=recipe.is_thread_parallel).kernel
    caption = f"Measured on one {measurement.device}, with {kernel.name}."
    return ReportTable("Cost", caption, ["", "One run"], [list(row) for row in rows.items()])
