"""BLEU and sentences per second on each run's test set, sorted by length.

    python experiments/benchmarks/decoding.py runs/benchmark/* --methods int8

archlab decodes from text to text, with each trained run and with what the methods compress it to.
Backends are interleaved. A ratio is the first backend's rate over the row's, paired by repeat.

CTranslate2 gets an `enc-dec`'s own weights, so the run needs the default blocks. Its threads are
`shared` on one batch, or `apart` with a batch each. `transformers` has the same size and random
weights, and is made to write the longest of archlab's outputs in each batch. It stops there, where
a real beam search goes on, so this favours it.
"""

import argparse
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
import sacrebleu
import torch
import transformers
import workloads
from peers import build_transformers_model
from torch.nn.utils.rnn import pad_sequence
from translator import translate_sources

import archlab
from archlab.inference.predictor import Predictor
from archlab.training.recipe import Recipe

Backend = Callable[[list[str]], list[str] | None]
Batches = list[tuple[list[list[int]], list[int]]]  # sources and output lengths


def generate_with_transformers(
    model: transformers.PreTrainedModel, batches: Batches, beams: int
) -> None:
    padding_side = "right" if model.config.is_encoder_decoder else "left"
    for sources, lengths in batches:
        rows = [torch.tensor(source + [0] * (padding_side == "left")) for source in sources]
        ids = pad_sequence(rows, True, -1, padding_side).to(model.device)
        model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            num_beams=beams,
            min_new_tokens=max(lengths),
            max_new_tokens=max(lengths),
            use_cache=True,
            pad_token_id=1,
        )


def build_transformers_backend(
    run: Predictor, texts: list[str], beams: int, batch_size: int
) -> Backend:
    arch, tokenizer = run.config["choices"]["arch"], run.tokenizer
    model = build_transformers_model(arch, run.model.design.size, tokenizer.size)[0].eval()
    lengths = [len(ids) + 1 for ids in tokenizer.encode(run.generate(texts))]

    def decode_texts(texts: list[str]) -> None:
        sources, starts = tokenizer.encode(texts), range(0, len(texts), batch_size)
        batches = [(sources[i : i + batch_size], lengths[i : i + batch_size]) for i in starts]
        generate_with_transformers(model.to(run.model.device), batches, beams)

    return decode_texts


def build_ctranslate2_backend(
    directory: Path, run: Predictor, compute_type: str, parallel_batches: int, *search: int
) -> Backend:
    tokenizer = run.tokenizer
    model = (
        directory,
        tokenizer.bos,
        tokenizer.eos,
        compute_type,
        torch.get_num_threads(),
        parallel_batches,
    )
    return lambda texts: tokenizer.decode(
        worker_pool.apply(translate_sources, (model, tokenizer.encode(texts), *search))
    )


def compress_run(directory: Path, method: str) -> Path:
    out = options.out / f"{directory.name}-{method}"
    command = ["-m", "archlab.compress", f"run={directory}", f"method={method}", f"out={out}"]
    subprocess.run([sys.executable, *command, "timed=false"], check=True, stdout=subprocess.DEVNULL)
    return out


def compare_backends(directory: Path, directories: dict[str, Path], beams: int) -> None:
    search = ["decode=beam", f"decode.beams={beams}"] if beams > 1 else ["decode=greedy"]
    run, batch_size = archlab.load(directory, *search), options.batch
    arch, test = run.config["choices"]["arch"], Recipe(run.config).corpus.test
    order = np.argsort(-test.source_lengths, kind="stable")
    texts = test.get_source_texts(order)
    references = [entry[0] for entry in test.get_references(order)]

    backends: dict[str, Backend] = {}
    for name, entry in directories.items():
        backends[name] = archlab.load(entry, *search, f"decode.batch={batch_size * beams}").generate
        if name in ("float32", "int8"):
            backends[f"{name}, default batch"] = archlab.load(entry, *search).generate
    backends["transformers"] = build_transformers_backend(run, texts, beams, batch_size)
    if arch == "enc-dec" and run.model.device.type == "cpu":
        parallel_batches = {"apart": torch.get_num_threads(), "shared": 1}
        for compute_type, thread_mode in product(("float32", "int8"), parallel_batches):
            backend = build_ctranslate2_backend(
                directory, run, compute_type, parallel_batches[thread_mode], beams, batch_size
            )
            backends[f"CTranslate2 {compute_type}, {thread_mode}"] = backend

    for backend in backends.values():
        backend(texts[-8:])
    rates, outputs = {name: list[float]() for name in backends}, {}
    for _ in range(options.repeats):
        for name, backend in backends.items():
            start = time.perf_counter()
            outputs[name] = backend(texts)
            rates[name].append(len(texts) / (time.perf_counter() - start))
    for name, hypotheses in outputs.items():
        scores = ["", ""]
        if hypotheses:
            agreement = np.mean(
                [a == b for a, b in zip(hypotheses, outputs["float32"], strict=True)]
            )
            if name.startswith("CTranslate2 float32") and agreement < 0.8:
                sys.exit(f"CTranslate2 disagrees with {directory}: use the default blocks.")
            scores = [
                f"{sacrebleu.corpus_bleu(hypotheses, [references]).score:.2f}",
                f"{agreement:.1%}",
            ]
        ratio = workloads.format_paired_ratios(next(iter(rates.values())), rates[name])
        workloads.print_row(
            arch, beams, name, workloads.format_median_and_range(rates[name]), ratio, *scores
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--methods", nargs="+", default=[], help="of archlab.compress")
    parser.add_argument("--out", type=Path, default=Path("runs/compressed"), help="for their runs")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--beams", nargs="+", type=int, default=[1, 5])
    parser.add_argument("--batch", type=int, default=64, help="sentences at a time")
    options = parser.parse_args()
    workloads.select_device()
    workloads.print_header(
        "Architecture", "Beams", "Side", "Sentences/s", "Ratio", "BLEU", "As float32"
    )
    with multiprocessing.get_context("spawn").Pool(1) as worker_pool:
        for run_directory in options.runs:
            method_directories = {
                method: compress_run(run_directory, method) for method in options.methods
            }
            for beams in options.beams:
                compare_backends(
                    run_directory, method_directories | {"float32": run_directory}, beams
                )
