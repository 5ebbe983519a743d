"""Distillation: the loss, complete runs, and input validation."""

import shutil

import faults
import pytest
import small
import torch
import torch.nn.functional as F
import yaml
from torch.utils.flop_counter import FlopCounterMode

import archlab
from archlab import build
from archlab.config.composition import compose
from archlab.errors import InvalidInputError
from archlab.model import loss as chunked
from archlab.model.soft_labels import SoftLabels
from archlab.pretrained import open_weight_source
from archlab.training import checkpoints
from archlab.training.criteria.criterion import MicroBatch
from archlab.training.identity import read_existing_result
from archlab.training.job import Job
from archlab.training.recipe import Recipe
from archlab.training.run import run_job

DISTILL_OVERRIDES = "distill.soft=0.7", "distill.temperature=2", "distill.hidden=3"
SHORT_RUN = "trainer.max_steps=4", "decode.max_length=2"


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    """Two teachers wider than the student. One has extra special tokens that shift its outputs."""
    directory = tmp_path_factory.mktemp("teachers")
    wide = "size.width=24", "model.initialisation=xavier", *SHORT_RUN
    special_tokens = "tokens.after=[1]", "tokens.start=[1,0]", "tokens.vocabulary=400"
    small.train_run(directory / "enc-dec", *wide, *special_tokens, "model.head=dense")
    small.train_run(directory / "decoder-only", *wide, "arch=decoder-only")
    return directory


def make_student_config(teacher, *overrides):
    return small.compose_config(
        *small.RUN, *SHORT_RUN, f"distill.teacher={teacher}", *DISTILL_OVERRIDES, *overrides
    )


@pytest.mark.parametrize(("temperature", "share", "smoothing"), [(1, 1, 0), (2.5, 0.3, 0.1)])
def test_chunked_loss_matches_hinton_formula(monkeypatch, temperature, share, smoothing):
    monkeypatch.setitem(chunked.MAX_CHUNK_LOGITS, "cpu", 1)  # 256 rows at a time
    torch.manual_seed(0)
    hidden, weight = (torch.randn(n, 6, dtype=torch.float64, requires_grad=True) for n in (600, 13))
    teacher_tensors = [torch.randn(n, 9).double() for n in (600, 11)]
    labels = torch.randint(11, (600,))
    soft = SoftLabels(*teacher_tensors, temperature, share)
    loss, nll = chunked.cross_entropy(hidden, weight, labels, smoothing, soft)

    logits = hidden @ weight.T
    q = F.pad((teacher_tensors[0] @ teacher_tensors[1].T / temperature).softmax(1), (0, 2))
    kl = F.kl_div((logits / temperature).log_softmax(1), q, reduction="sum")
    hard = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
    expected = (1 - share) * hard + share * temperature**2 * kl
    torch.testing.assert_close((loss, soft.divergence.sum()), (expected, kl))
    torch.testing.assert_close(nll, F.cross_entropy(logits, labels, reduction="none"))
    torch.testing.assert_close(
        *(torch.autograd.grad(x, (hidden, weight)) for x in (loss, expected))
    )
    assert len(soft.divergence_chunks) == 3


def prepare_first_step(config):
    recipe = Recipe(config)
    torch.manual_seed(0)
    criterion, batch = recipe.build_criterion(recipe.build_model()), recipe.order.get_batch(0)
    criterion.initialize_state({})
    return criterion, MicroBatch([batch], 0, 1, (batch.source_lengths, batch.target_lengths))


@pytest.mark.parametrize("half", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("teacher", ["enc-dec", "decoder-only"])
@pytest.mark.parametrize("arch", small.ARCHS)
def test_student_and_teacher_tokens_are_aligned(teachers, teacher, arch, half):
    config = make_student_config(teachers / teacher, f"arch={arch}", "model.initialisation=xavier")
    criterion, micro_batch = prepare_first_step(config)
    with torch.autocast("cpu", torch.bfloat16, half):
        loss, columns = criterion(micro_batch)
    model, teacher_model = criterion.model, archlab.load(teachers / teacher, device="cpu").model
    student_states = model.compute_hidden_states(micro_batch.batch)
    teacher_states = teacher_model.compute_hidden_states(micro_batch.batch)
    logits = model.compute_logits(student_states)
    q = (teacher_model.compute_logits(teacher_states)[:, : logits.shape[1]] / 2).softmax(1)
    nll = F.cross_entropy(logits, micro_batch.batch.target)
    kl = F.kl_div((logits / 2).log_softmax(1), q, reduction="batchmean")
    mismatch = (
        (model.scaffold(student_states) - teacher_states).square().sum(1)
        / teacher_states.square().sum(1)
    ).mean()
    expected = 0.3 * nll + 0.7 * 4 * kl + 3 * mismatch
    assert small.compute_relative_error(
        columns / torch.stack([expected, nll, kl, mismatch]), torch.ones(4)
    ) < (0.02 if half else 1e-4)
    if not half:
        gradients = (torch.autograd.grad(x, [*model.parameters()]) for x in (loss, expected))
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("on_source", [False, True])
def test_copy_of_teacher_has_zero_distillation_loss(teachers, on_source):
    teacher = teachers / "decoder-only"
    overrides = (
        "arch=decoder-only",
        "size.width=24",
        f"init={teacher}",
        f"loss.on_source={on_source}",
    )
    criterion, micro_batch = prepare_first_step(make_student_config(teacher, *overrides))
    assert not hasattr(criterion.model, "scaffold")
    assert criterion(micro_batch)[1][2:].abs().max() < 1e-6


@pytest.mark.parametrize("keys", [(), ("distill.soft=0",), ("distill.hidden=0",)], ids=str)
def test_flops_include_teacher_and_projection(teachers, keys):
    config = make_student_config(
        teachers / "decoder-only", "attention=reference", "batch.examples=1", *keys
    )
    criterion, micro_batch = prepare_first_step(config)
    criterion.teacher_model.design = criterion.model.design  # a kernel whose FLOPs torch counts
    with FlopCounterMode(display=False) as counter:
        criterion(micro_batch)[0].backward()
    assert counter.get_total_flops() == criterion.compute_flops(*micro_batch.lengths)


def test_distillation_is_invariant_to_ranks_accumulation_and_resume(
    teachers, tmp_path, finish, stop
):
    def make_job(name, *overrides):
        keys = f"distill.teacher={teachers / 'enc-dec'}", "arch=prefix", "batch.examples=3"
        settings = "dropout=0", "model.initialisation=xavier", *SHORT_RUN, *DISTILL_OVERRIDES, *keys
        return faults.make_job(tmp_path / name, *settings, *overrides)

    expected = finish(make_job("alone"))
    stop(make_job("resumed"), 2)
    state = checkpoints.load_checkpoint(checkpoints.list_checkpoints(tmp_path / "resumed")[0])
    assert "scaffold.weight" in state.weights and "scaffold.weight/momentum" in state.optimizer
    finish(make_job("resumed"))
    assert faults.read_outputs(tmp_path / "resumed") == faults.read_outputs(tmp_path / "alone")
    for name, override in {"ddp": "batch.accumulate=2", "fsdp": "trainer.strategy=fsdp"}.items():
        assert finish(make_job(name, override), 2)["train_flops"] == expected["train_flops"]
        faults.assert_runs_close(tmp_path / name, tmp_path / "alone")


def test_teacher_is_identified_by_content_and_not_needed_to_load_student(teachers, tmp_path):
    teacher = shutil.copytree(teachers / "decoder-only", tmp_path / "teacher")
    result = run_job(Job(make_student_config(teacher), tmp_path / "student", "student"))
    teacher_result = yaml.safe_load((teacher / "result.json").read_text())
    for key in ("parameters", "train_flops", "train_tokens"):
        assert result["teacher"][key] == teacher_result[key]

    def read_with_teacher(teacher_path, out="student"):
        return read_existing_result(
            Job(make_student_config(teacher_path), tmp_path / out, ""),
            Recipe(make_student_config(teacher_path)),
        )

    assert read_with_teacher(teachers / "decoder-only")["status"] == "finished"
    with pytest.raises(InvalidInputError, match="What differs: the teacher"):
        read_with_teacher(teachers / "enc-dec")
    with pytest.raises(InvalidInputError, match=r"is the run that distill.teacher names"):
        read_with_teacher(teacher, out="teacher")
    shutil.rmtree(teacher)
    assert str(teacher) in open_weight_source(str(tmp_path / "student")).get_metadata()["uncounted"]
    model = archlab.load(tmp_path / "student", device="cpu").model
    assert result["parameters"] == sum(p.numel() for p in model.parameters())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A teacher with a custom tokenizer, whose held-out data was split from `a`."""
    directory = tmp_path_factory.mktemp("files")
    for name, text in {"a": "a", "b": "b", "copy": "a"}.items():
        for side in "xy":
            lines = (f"{text}{side} {n} {n * 7}\n" for n in range(60))
            (directory / f"{name}.{side}").write_text("".join(lines))
    keys = [o for o in small.RUN if not o.startswith("data")]
    keys += ["data=parallel", "data.source=x", "data.target=y", *SHORT_RUN]
    config = compose([*keys, f"data.train={directory / 'a'}", "tokenizer.vocab_size=270"])
    run_job(Job(config, directory / "teacher", "teacher"))
    return directory, [*keys, f"distill.teacher={directory / 'teacher'}"]


def test_student_uses_teacher_tokenizer_on_different_data(files):
    directory, keys = files
    recipe = Recipe(compose([*keys, f"data.train={directory / 'b'}"]))
    assert recipe.config["tokenizer"]["vocab_size"] == 270
    assert recipe.corpus.tokenizer.digest == archlab.load(directory / "teacher").tokenizer.digest


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.train={}/a tokenizer.vocab_size=280", "another tokenizer .* Set no tokenizer key"),
        ("data.train={}/copy data.holdout=0.2", "overlaps this run's val split"),
        ("data.train={}/b data.test={}/a", "overlaps this run's test split"),
    ],
)
def test_tokenizer_mismatch_and_data_leakage_are_rejected(files, overrides, message):
    directory, keys = files
    with pytest.raises(InvalidInputError, match=message):
        _ = Recipe(compose([*keys, *(o.format(directory) for o in overrides.split())])).corpus


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.test_examples=50", "overlaps this run's test split"),
        ("arch=decoder-only loss.on_source=true", "cannot predict the source"),
        ("distill.soft=0 distill.hidden=0", "has no effect"),
        ("distill.temperature=0", "distill.temperature=0 must be"),
        ("distill.teacher=nowhere", "distill.teacher=nowhere does not exist"),
    ],
)
def test_invalid_distillation_config_is_rejected(teachers, overrides, message):
    with pytest.raises(InvalidInputError, match=message):
        _ = Recipe(make_student_config(teachers / "enc-dec", *overrides.split())).corpus


@pytest.mark.parametrize("group", [*build.MODEL_GROUPS, "tokenizer", "decode"])
def test_untrusted_teacher_config_imports_no_code(teachers, tmp_path, monkeypatch, group):
    teacher = shutil.copytree(teachers / "decoder-only", tmp_path / "teacher")
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    config = yaml.safe_load((teacher / "config.yaml").read_text())
    config[group]["_target_"] = "planted.Class"
    (teacher / "config.yaml").write_text(yaml.safe_dump(config))
    if group in ("attention", "tokenizer", "decode"):  # the teacher's values are unused
        criterion, micro_batch = prepare_first_step(
            compose([*small.RUN, f"distill.teacher={teacher}"])
        )
        assert criterion(micro_batch)[0].isfinite()
    else:
        with pytest.raises(InvalidInputError, match=r"add distill\.trust=true"):
            Recipe(make_student_config(teacher))
