"""Feed-forward sublayers."""

import torch.nn.functional as F
from torch import Tensor, nn

from archlab.model.design import Design
from archlab.model.sublayer import OutputProjection, Sublayer, View


class FeedForward(Sublayer):
    """Two linear layers around `activate`, which maps each `inputs` features to one."""

    inputs = 1

    def __init__(self, design: Design) -> None:
        super().__init__()
        width = design.size.width
        hidden_width = design.size.ffn or 8 * round(width / (self.inputs + 1))
        self.up = nn.Linear(width, self.inputs * hidden_width, design.bias)
        self.down = OutputProjection(hidden_width, width, design.bias)

    def activate(self, h: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, view: View) -> Tensor:
        return self.down(self.activate(self.up(x)))


class Relu(FeedForward):
    def activate(self, h: Tensor) -> Tensor:
        return h.relu_()


class Gelu(FeedForward):
    def activate(self, h: Tensor) -> Tensor:
        return F.gelu(h)


class TanhGelu(FeedForward):
    """The tanh approximation of GELU, as in GPT-2."""

    def activate(self, h: Tensor) -> Tensor:
        return F.gelu(h, approximate="tanh")


class Swiglu(FeedForward):
    """Shazeer 2020."""

    inputs = 2

    def activate(self, h: Tensor) -> Tensor:
        gate, value = h.chunk(2, -1)
        return F.silu(gate) * value


class Geglu(FeedForward):
    """Shazeer 2020, as in T5 1.1."""

    inputs = 2

    def activate(self, h: Tensor) -> Tensor:
        gate, value = h.chunk(2, -1)
        return F.gelu(gate, approximate="tanh") * value
