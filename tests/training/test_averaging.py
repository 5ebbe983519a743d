import faults
import pytest
import safetensors.torch
import small
import torch

import archlab
from archlab.errors import InvalidInputError
from archlab.evaluation import scoring
from archlab.training import averaging
from archlab.training.recipe import Recipe

# The learning rate is independent of max_steps, so a shorter run is a prefix of a longer one.
CONSTANT_LR = "optim.decay=constant", "optim.warmup=0", "dropout=0"
SHARDED = "trainer.max_steps=14", "validation.average=3", "trainer.strategy=fsdp"


def load_weights(directory):
    return safetensors.torch.load_file(directory / "model.safetensors")


@pytest.mark.parametrize(
    ("count", "interval", "steps", "expected"),
    [
        (None, 4, 12, []),
        (1, 4, 12, [12]),
        (3, 4, 12, [4, 8, 12]),
        (3, 4, 14, [8, 12, 14]),
        (1, 20, 14, [14]),
    ],
)
def test_averaged_steps_end_with_final_step(count, interval, steps, expected):
    assert averaging.list_averaged_steps(count, interval, steps) == expected


@pytest.mark.parametrize(("count", "message"), [(4, "the run's 3 validations"), (0, "at least 1")])
def test_invalid_average_count_is_rejected_before_training(count, message):
    with pytest.raises(InvalidInputError, match=message):
        Recipe(small.compose_config(*small.RUN, f"validation.average={count}"))


def test_running_mean_keeps_last_integer_and_does_not_mutate_inputs():
    mean = {}
    state_dicts = [{"w": torch.tensor([x]), "n": torch.tensor(int(x))} for x in (1.0, 2.0, 6.0)]
    for count, state_dict in enumerate(state_dicts, 1):
        averaging.update_running_mean(mean, state_dict, count)
    assert (mean["w"].item(), mean["n"].item(), state_dicts[0]["w"].item()) == (
        pytest.approx(3),
        6,
        1,
    )


def test_averaged_weights_are_saved_with_their_validation_loss(tmp_path, finish):
    def make_job(name, steps, count):
        keys = f"trainer.max_steps={steps}", f"validation.average={count}"
        return faults.make_job(tmp_path / name, *CONSTANT_LR, *keys)

    for steps in (8, 12, 14):
        finish(make_job(str(steps), steps, 1))
    result = finish(averaged := make_job("mean", 14, 3))
    state_dicts = [load_weights(tmp_path / str(steps)) for steps in result["averaged_steps"]]
    for name, mean in load_weights(averaged.directory).items():
        torch.testing.assert_close(mean, sum(state_dict[name] for state_dict in state_dicts) / 3)
    scored = scoring.evaluate_likelihood(
        archlab.load(averaged.directory), Recipe(averaged.config).corpus.val
    )
    assert result["val"] == scored.scores
    curve = [row["val/nll"] for row in small.read_metrics(averaged.directory)]
    assert curve == [row["val/nll"] for row in small.read_metrics(tmp_path / "14")]
    assert float(curve[-1]) != result["val"]["nll"]

    finish(sharded := faults.make_job(tmp_path / "fsdp", *CONSTANT_LR, *SHARDED), 2)
    faults.assert_runs_close(sharded.directory, averaged.directory)
