"""Prefill and step in each format equal the model, at sizes other than those traced."""

import itertools
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import small
import torch

from archlab import build
from archlab.batch import Batch
from archlab.decoding import graphs, runtimes
from archlab.decoding.beam import Beam
from archlab.decoding.decoder import Decoder
from archlab.decoding.graphs import GraphDecoder
from archlab.decoding.search import Greedy, Sample
from archlab.deploy import exportable
from archlab.deploy.formats import WRITERS
from archlab.deploy.modules import DecodingStages
from archlab.deploy.pruning import Prune
from archlab.errors import InvalidInputError
from archlab.model.weights import get_weights, set_weights

UNSUPPORTED_OPTIONS = {
    *("arch=encoder", "ffn=moe", "stack=universal", "position=learned-2d", "position=rope-2d"),
    *(f"{g}={o}" for g in ("pattern", "memory", "vision") for o in small.GROUPS[g]),
} - {"pattern=full", "memory=none", "vision=none"}
OPTIONS = [
    f"{group}={option}"
    for group in ("norm", "position", "ffn", "stack")
    for option in small.GROUPS[group]
    if f"{group}={option}" not in UNSUPPORTED_OPTIONS
]
OVERRIDE_SETS = [  # every option and key at least once
    "arch=enc-dec arch.shared=true position=relative norm.kind=rms model.head=scaled",
    "arch=enc-dec position=learned norm=post ffn=gelu model.bias=true model.embedding_norm=true "
    "model.head=dense size.kv_heads=1",
    "arch=enc-dec position=sinusoidal ffn=geglu stack=universal stack.halting=false",
    "arch=decoder-only position=rope ffn=swiglu size.heads=4 size.kv_heads=2 size.head_width=6 "
    "model.qk_norm=true model.tie_embeddings=false",
    "arch=decoder-only position=none ffn=gelu-tanh norm.residual_scale=0.5",
    "arch=prefix position=alibi stack=reversible arch.restart_positions=true",
]


def build_model(*overrides):
    return small.build_model("size.depth=2", *overrides).eval().requires_grad_(False)


def build_eager_graphs(model):
    stages = DecodingStages(model)
    return runtimes.TorchGraphs(stages.prefill, stages.step)


def export_and_load(model, format, directory):
    if format == "onnx":
        pytest.importorskip("onnx")
    WRITERS[format](model, directory)
    return runtimes.load_graphs(directory, format)


@pytest.mark.parametrize("arch", small.ARCHS)
@pytest.mark.parametrize("option", OPTIONS)
def test_stages_match_cached_decoding(arch, option):
    transformer = build_model(f"arch={arch}", option)
    assert exportable.compute_logit_error(transformer, build_eager_graphs(transformer)) < 1e-5


def iterate_format_cases():
    for overrides in OVERRIDE_SETS:
        yield "onnx", overrides
        yield pytest.param("aoti", overrides, marks=pytest.mark.slow)
        yield pytest.param("pt2", overrides, marks=pytest.mark.slow)


@pytest.mark.parametrize(("format", "mix"), list(iterate_format_cases()))
@pytest.mark.integration
def test_exported_files_match_model(format, mix, tmp_path):
    transformer = build_model(*mix.split())
    assert (
        exportable.compute_logit_error(transformer, export_and_load(transformer, format, tmp_path))
        < 1e-5
    )


@pytest.mark.slow
class TestAotiPackage:
    @pytest.fixture(scope="class")
    @staticmethod
    def built():
        return build_model(*OVERRIDE_SETS[1].split())

    @pytest.fixture(scope="class")
    @staticmethod
    def directory(built, tmp_path_factory):
        WRITERS["aoti"](built, directory := tmp_path_factory.mktemp("aoti"))
        return directory

    def test_matches_eager_for_all_small_sizes_and_strides(self, built, directory):
        """Inductor assumes dynamic sizes of at least 2, and contiguous inputs."""
        backends = (runtimes.load_graphs(directory, "aoti"), build_eager_graphs(built))
        rng = np.random.default_rng(0)
        for rows, beams, length, slots in itertools.product([1, 2, 9], repeat=4):
            source = rng.integers(small.VOCABULARY, size=(length, rows)).T
            tokens = rng.integers(small.VOCABULARY, size=(beams, rows)).T
            lengths = rng.integers(length + 1, size=rows)
            actual, state = (backend.run_prefill(source, lengths) for backend in backends)
            torch.testing.assert_close(actual, state, atol=1e-4, rtol=0)
            for name, array in state.items():
                if name == "seen":
                    state[name] = rng.random((slots, beams, rows)).T < 0.7
                elif not name.startswith("source_"):
                    shape = array.shape[3], slots, array.shape[1], rows
                    state[name] = rng.standard_normal(shape, np.float32).T
            actual, expected = (backend.run_step(tokens, lengths, state) for backend in backends)
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)

    def test_position_out_of_range_raises(self, built, directory):
        source = np.zeros((1, built.decoder.position.max_positions + 1), np.int64)
        with pytest.raises(InvalidInputError, match="The program failed"):
            runtimes.load_graphs(directory, "aoti").run_prefill(source, np.array([source.size]))

    def test_loading_needs_no_compiler(self, built, directory, monkeypatch):
        monkeypatch.setattr("subprocess.Popen", None)
        assert exportable.compute_logit_error(built, runtimes.load_graphs(directory, "aoti")) < 1e-5

    def test_other_cpu_is_rejected(self, directory, monkeypatch):
        monkeypatch.setattr("platform.machine", lambda: "riscv64")
        with pytest.raises(InvalidInputError, match=r"this machine is .* riscv64"):
            runtimes.load_graphs(directory, "aoti")

    def test_weights_of_other_shapes_are_rejected(self, directory, tmp_path):
        shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
        other = build_model(*OVERRIDE_SETS[1].split(), "size.width=16")
        safetensors.torch.save_file(get_weights(other), tmp_path / "weights.safetensors")
        with pytest.raises(InvalidInputError, match="does not have the tensors"):
            runtimes.load_graphs(tmp_path, "aoti")


@pytest.mark.parametrize("mix", [("arch=enc-dec",), ("arch=prefix", "position=alibi")])
@pytest.mark.integration
def test_pruned_model_export_matches_model(mix, tmp_path):
    overrides = "size.heads=4", *mix
    original = build_model(*overrides)
    config = small.compose_config(*small.SIZE, "size.depth=2", *overrides)
    config = Prune(by="magnitude").prune_model(original, config, [])
    design = build.select_training_kernel(build.design(config, small.VOCABULARY, 0), "cpu", False)
    rebuilt = build.build_architecture(config, design).eval().requires_grad_(False)
    set_weights(rebuilt, get_weights(original))
    assert (
        exportable.compute_logit_error(rebuilt, export_and_load(rebuilt, "onnx", tmp_path)) < 1e-5
    )


@pytest.mark.parametrize("option", sorted(UNSUPPORTED_OPTIONS))
def test_unsupported_option_is_named_in_error(option):
    arch = "enc-dec" if option == "pattern=linformer" else "decoder-only"
    with pytest.raises(InvalidInputError, match=f"^{option} .*cannot be exported"):
        exportable.check_exportable(
            small.compose_config(f"arch={arch}" if "arch" not in option else "seed=0", option)
        )


@pytest.mark.parametrize("arch", small.ARCHS)
@pytest.mark.parametrize("search", [Greedy(), Sample(), Beam(beams=3, repetition_penalty=1.3)])
def test_graph_decoder_matches_model_decoder(arch, search, monkeypatch):
    """Covers prompts, special tokens, rows that stay at their last position, and two threads."""
    monkeypatch.setattr(graphs, "HYPOTHESES_PER_CORE", (1, 4))
    monkeypatch.setattr(graphs, "MAX_PADDING_TOKENS", 3)
    tokens = "tokens.before=[2]", "tokens.start=[1,3]", "model.tie_embeddings=false"
    transformer = build_model(f"arch={arch}", "position=learned", "position.max_length=24", *tokens)
    pairs = small.make_examples([(3, 2), (0, 0), (17, 1), (9, 4), (1, 0), (16, 0), (2, 5)])
    model_decoder = Decoder(transformer, search, 1, [0])
    graph_decoder = GraphDecoder(
        transformer, search, 1, [0], graphs=build_eager_graphs(transformer)
    )
    arguments = pairs, [20] * len(pairs), range(len(pairs))
    expected = model_decoder.generate(*arguments)
    torch.set_num_threads(2)
    try:
        assert graph_decoder.generate(*arguments) == expected and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert len({tuple(output) for output in expected}) > 3
    torch.testing.assert_close(
        graph_decoder.compute_nll(Batch.from_examples(pairs)),
        model_decoder.compute_nll(Batch.from_examples(pairs)),
        atol=1e-4,
        rtol=0,
    )
    assert graph_decoder.compute_cache_bytes(10, 7) == model_decoder.compute_cache_bytes(10, 7)


def test_prefill_is_reentrant(monkeypatch):
    """Reproduces the interleaving of two threads deterministically."""
    transformer = build_model("arch=enc-dec")
    stages, lengths = DecodingStages(transformer), torch.tensor([3, 2])
    source = torch.tensor([[4, 5, 6], [7, 8, 0]])
    expected = stages.prefill(source, lengths)

    def run_nested_prefill(self, *arguments, **options):
        monkeypatch.undo()
        stages.prefill(source[:1, :2], lengths[1:])
        return self.routes(*arguments, **options)

    monkeypatch.setattr(type(transformer), "routes", run_nested_prefill)
    torch.testing.assert_close(stages.prefill(source, lengths), expected, atol=0, rtol=0)


def test_overlong_source_is_rejected_before_decoding():
    decoder = GraphDecoder(build_model(), Greedy(), 1, graphs=None)
    pairs = [([2], [3]), ([2] * (graphs.MAX_SOURCE_LENGTH + 1), [3])]
    with pytest.raises(InvalidInputError, match="Input 8 has a source of 4,097 tokens"):
        decoder.generate(pairs, [5, 5], [6, 7])
    with pytest.raises(InvalidInputError, match="4,097 tokens"):
        decoder.compute_nll(Batch.from_examples(pairs))


@pytest.mark.integration
def test_documented_variant_exports(tmp_path):
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], namespace := {})
    transformer = build_model("arch=prefix")
    transformer.decoder.position = namespace["Fading"](transformer.design, False).requires_grad_(
        False
    )
    assert (
        exportable.compute_logit_error(transformer, export_and_load(transformer, "onnx", tmp_path))
        < 1e-5
    )
