import pytest
import torch
from torch import nn

from archlab.decoding.packed import prepack_weights


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("bias", [False, True])
def test_prepacking_preserves_outputs_and_restores_weights(bias):
    torch.manual_seed(0)
    layer, x = nn.Linear(24, 40, bias).requires_grad_(False), torch.randn(7, 48)[:, ::2]
    for _ in range(2):
        expected = layer(x)
        with torch.inference_mode(), prepack_weights(layer):
            torch.testing.assert_close(layer(x), expected)
            assert "blocks" in vars(layer.weight)
        assert type(layer.weight) is nn.Parameter and not vars(layer.weight)
        layer.weight.data[:20] = 0
