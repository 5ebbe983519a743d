import pytest
import small

from archlab.batch import Batch
from archlab.model.kernels.sdpa import SplitGroup


@pytest.mark.parametrize("position", ["rope", "relative"])
@pytest.mark.parametrize("arch", small.ARCHS)
def test_halved_rows_match_reference(monkeypatch, arch, position):
    monkeypatch.setattr("archlab.model.kernels.sdpa.MIN_SPLIT_LENGTH", 8)
    batch = Batch.from_examples(
        small.make_examples([(9, 20), (4, 25), (0, 27), (3, 8), (14, 2)], 0)
    )
    fused, reference = (
        small.build_model(f"arch={arch}", f"position={position}", f"attention={name}")
        for name in ("sdpa", "reference")
    )
    assert any(
        type(group) is SplitGroup for group in fused.plan_teacher_forcing(batch)[-1].plan.groups
    )
    assert (
        small.compute_relative_error(
            small.compute_gradients(fused, batch), small.compute_gradients(reference, batch)
        )
        < 1e-5
    )
