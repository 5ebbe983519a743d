"""GPU training. One GPU suffices: DDP and FSDP then run as a single NCCL rank."""

import faults
import pytest
import torch

from archlab.errors import ExecutionError
from archlab.launch.local import Local
from archlab.runs.storage import read_result
from archlab.training.callback import TrainingCallback
from archlab.training.run import run_job

pytestmark = pytest.mark.gpu
GPU = "trainer.accelerator=gpu", "size.width=64"


@pytest.mark.parametrize("optim", ["muon", "adamw"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_strategies_match_single_process_and_share_checkpoints(
    tmp_path, monkeypatch, strategy, optim
):
    def make_job(name, *overrides):
        return faults.make_job(
            tmp_path / name, *GPU, f"optim={optim}", "batch.accumulate=2", *overrides
        )

    run_job(make_job("plain"))
    for step, name in ((3, "auto"), (6, strategy), (9, "auto")):
        monkeypatch.setenv("FAULT", faults.encode_fault("SIGTERM", step))
        with pytest.raises(ExecutionError, match=f"Saved at step {step}"):
            Local().run_single_job(make_job("moved", f"trainer.strategy={name}"))
    monkeypatch.delenv("FAULT")
    Local().run_single_job(make_job("moved", f"trainer.strategy={strategy}"))
    assert read_result(tmp_path / "moved")["resumed_from_step"] == 9
    # Muon orthogonalises in bfloat16, which magnifies the order of the GPU's atomic additions.
    faults.assert_runs_close(
        tmp_path / "moved", tmp_path / "plain", 1e-2 if optim == "muon" else 1e-3
    )


def test_bf16_sweep_shares_one_gpu(tmp_path):
    common = *GPU, "trainer.precision=bf16-mixed", "gradient_checkpointing=1", "batch.accumulate=2"
    common += ("batch.examples=1",)  # so one micro-batch of each step is empty
    names = "auto", "ddp", "fsdp"
    jobs = [faults.make_job(tmp_path / name, *common, f"trainer.strategy={name}") for name in names]
    assert Local(parallel=3)(jobs) == {}
    results = [read_result(job.directory) for job in jobs]
    for result in results:
        assert result["hardware"]["device"] == torch.cuda.get_device_name()
        assert result["precision"] == "bf16-mixed"
        assert result["val"]["nll"] == pytest.approx(results[0]["val"]["nll"], rel=0.02)


def test_gpu_out_of_memory_error_names_config_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(faults, "inject_fault", lambda _: torch.empty(2**40, device="cuda"))
    monkeypatch.setenv("FAULT", faults.encode_fault("memory", 2))
    with pytest.raises(ExecutionError, match=r"Out of memory.*batch\.accumulate"):
        run_job(faults.make_job(tmp_path, *GPU))


@pytest.mark.parametrize("optim", ["muon", "adamw"])
def test_training_steps_do_not_synchronize_with_gpu(tmp_path, monkeypatch, optim):
    def record_with_sync_check(self, micro_batch):
        torch.cuda.set_sync_debug_mode("error" if 12 <= micro_batch.step < 20 else "default")
        record_step(self, micro_batch)

    record_step = TrainingCallback.record_step
    monkeypatch.setattr(TrainingCallback, "record_step", record_with_sync_check)
    steps = "trainer.max_steps=24", "validation.every_steps=24", "trainer.precision=bf16-mixed"
    try:
        assert run_job(faults.make_job(tmp_path, *GPU, *steps, f"optim={optim}"))["steps"] == 24
    finally:
        torch.cuda.set_sync_debug_mode("default")
