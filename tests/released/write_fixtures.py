"""Write the fixture directories and their reference tensors into the working directory.

Run with the release that the fixtures document on PYTHONPATH; see README.md.
"""

import contextlib
import importlib
import os
import random
import signal
import sys
from pathlib import Path

import safetensors.torch
import torch

import archlab
from archlab.config import compose
from archlab.model.weights import set_weights, weights_of
from archlab.training import checkpoints
from archlab.training.module import DataModule
from archlab.training.recipe import Recipe

COMMON = (
    "size.width=8 size.depth=2 size.heads=2 batch.examples=8 trainer.max_steps=24 "
    "validation.every_steps=8 optim.lr=0.05 trainer.accelerator=cpu trainer.precision=32-true"
)
PAIRS = "data=table data.train=pairs.csv data.source=source data.target=target tokenizer=char"
TEXT = "data=text data.train=text.txt data.context=12 tokenizer=char"
IMAGES = "data=digit-strips data.train_examples=40 data.test_examples=4"
RUNS = {
    "enc-dec": f"{PAIRS} arch=enc-dec",
    "decoder-only": f"{PAIRS} arch=decoder-only",
    "prefix": f"{PAIRS} arch=prefix",
    "encoder": f"{TEXT} preset=bert position.max_length=16",
    "learned-untied": f"{PAIRS} arch=decoder-only position=learned position.max_length=32 "
    "ffn=swiglu norm=post model.bias=true model.qk_norm=true model.tie_embeddings=false "
    "model.embedding_norm=true size.kv_heads=1 loss.on_source=true optim=adamw",
    "relative-shared": f"{PAIRS} preset=t5 arch.shared=true ffn=geglu decode=beam dropout=0.1",
    "learned-2d": f"{TEXT} arch=prefix objective=blank-infilling position=learned-2d "
    "position.max_length=32",
    "experts-reformer": f"{PAIRS} arch=prefix ffn=moe ffn.experts=2 pattern=reformer "
    "pattern.buckets=2 pattern.window=4",
    "linformer-reversible": f"{PAIRS} pattern=linformer pattern.rank=2 pattern.max_length=16 "
    "stack=reversible",
    "universal": f"{TEXT} stack=universal objective=span-corruption position=sinusoidal",
    "knn": f"{TEXT} arch=decoder-only objective=causal-lm batch.consecutive=true memory=knn "
    "memory.size=24 memory.neighbours=2 memory.length=12",
    "vit": f"{IMAGES} arch=prefix vision.depth=1 vision.width=8 vision.heads=2 "
    "vision.class_token=true",
    "swin": f"{IMAGES} vision=swin vision.size=[16,64] vision.width=4 vision.depths=[1,1] "
    "vision.heads=[1,2] vision.window=2",
    "clip": f"{PAIRS} objective=clip",
    "moco": f"{PAIRS} objective=moco objective.queue=16",
    "fine-tuned": f"{PAIRS} init=runs/decoder-only arch=prefix",
    "distilled": f"{PAIRS} arch=prefix size.width=4 size.heads=1 distill.teacher=runs/enc-dec "
    "distill.hidden=0.5",
}
STUDY = f"""\
base: {PAIRS} {COMMON.replace(" optim.lr=0.05", "")}
cross:
  arch: [enc-dec, prefix]
match: {{by: flops, solve: steps}}
tune: {{lr: [0.02, 0.1], widen: 0}}
seeds: 2
"""


def run_command(name, *arguments):
    sys.argv = [name, *arguments]
    importlib.import_module(f"archlab.{name}").main()


def merge_overrides(overrides):
    by_key = {text.partition("=")[0]: text for text in f"{COMMON} {overrides}".split()}
    return list(by_key.values())


def write_data():
    generator = random.Random(0)
    words = ["".join(generator.choices("abcd", k=generator.randint(2, 6))) for _ in range(120)]
    rows = [f"{word},{word[::-1]}\n" for word in dict.fromkeys(words)]
    Path("pairs.csv").write_text("".join(["source,target\n", *rows]))
    lines = [" ".join(generator.choices(words[:12], k=4)) + "\n" for _ in range(60)]
    Path("text.txt").write_text("".join(lines))
    Path("study.yaml").write_text(STUDY)


def record_reference(name, overrides):
    """Save the loss and gradients of step 1 at the final weights, and the test outputs."""
    recipe, directory = Recipe(compose(overrides)), Path("runs", name)
    torch.manual_seed(recipe.seed)
    model = recipe.model()
    weights = safetensors.torch.load_file(directory / "model.safetensors")
    set_weights(model, weights_of(model) | weights)
    criterion = recipe.criterion(model)
    criterion.start({})
    loss, _ = criterion(next(DataModule(recipe, 0).train_dataloader()))
    loss.backward()
    tensors = {f"gradient/{n}": p.grad for n, p in model.named_parameters() if p.grad is not None}
    tensors["loss"] = loss.detach()
    predictor, test = archlab.load(directory, device="cpu"), recipe.corpus.test
    if name in ("clip", "moco"):
        tensors["vectors"] = torch.from_numpy(predictor.embed(test.sources([0, 1])))
    elif name != "knn":  # a memory is scored by segments; its NLL is in test.parquet
        tensors["logits"] = predictor.model.logits(predictor.model.hidden(test.batch([0])))
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    Path("references").mkdir(exist_ok=True)
    Path("references", f"{name}.safetensors").write_bytes(safetensors.torch.save(tensors))


def write_interrupted_run():
    """Send SIGTERM after the checkpoint of step 10. The command is that of `runs/prefix`."""
    save = checkpoints.save

    def save_and_signal(directory, state):
        save(directory, state)
        checkpoints.save = save
        os.kill(os.getpid(), signal.SIGTERM)

    checkpoints.save = save_and_signal
    overrides = merge_overrides(RUNS["prefix"])
    with contextlib.suppress(SystemExit):
        run_command("train", *overrides, "checkpoint.every_steps=10", "out=interrupted")


def main():
    write_data()
    commands = []
    for name, overrides in RUNS.items():
        run_command("train", *merge_overrides(overrides), f"out=runs/{name}")
        record_reference(name, merge_overrides(overrides))
        commands.append(f"{name}: {' '.join(merge_overrides(overrides))}\n")
    Path("commands.yaml").write_text("".join(commands))
    write_interrupted_run()
    run_command("study", "study=study.yaml", "out=study")
    run_command("compress", "run=runs/enc-dec", "method=int8", "out=int8", "timed=false")
    run_command(
        "compress", "run=runs/prefix", "method=prune", "method.steps=4", "out=pruned", "timed=false"
    )
    run_command("export", "run=runs/enc-dec", "format=onnx", "out=onnx")


if __name__ == "__main__":
    main()
