"""Measures the FLOPs of a user's modules, for which an inherited `flops` formula may be wrong.

A copy of the module runs forward and backward on a few small inputs under torch's FLOP counter.
The counts give the cost of one input token, one output token, one encoder state and one
query-key pair, and these rates replace the module's `flops` method.
"""

import copy
import itertools
import re
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from archlab.batch import Batch
from archlab.errors import InvalidInputError
from archlab.model.auxiliary import AuxiliaryOutputs, Ledger
from archlab.model.stack import Stack
from archlab.model.sublayer import Sublayer, TokenCounts, View

PROBE_TOKENS = 128  # a multiple of common chunk sizes, so that padding does not bias the rates
TOLERANCE = 0.01  # relative, between counted and measured FLOPs

type Forward = Callable[[Any, Tensor, View], Tensor]  # calls a module on the block's input [N, d]


@dataclass(frozen=True)
class FlopRates:
    """Forward FLOPs for each unit of `TokenCounts`: a third of those of both passes."""

    per_call: Fraction  # of matrix multiplications between weights
    per_token: Fraction
    per_output: Fraction
    per_encoder_state: Fraction
    per_pair: int
    per_encoder_pair: int

    def __call__(self, load: TokenCounts) -> int:
        return round(
            self.per_call * bool(load.outputs)
            + self.per_token * load.tokens
            + self.per_output * load.outputs
            + self.per_encoder_state * load.encoder_tokens
            + self.per_pair * load.pairs
            + self.per_encoder_pair * load.cross_pairs
        )


class AttentionStub:
    """Replaces a kernel. It multiplies no matrices, and sums what a query-key pair would cost."""

    flops_per_pair = 0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, p: float = 0.0, *extra: Tensor) -> Tensor:
        self.flops_per_pair += 2 * q.shape[1] * (q.shape[2] + v.shape[2])
        dependency = sum(x.sum() for x in (q, k, v, *extra) if isinstance(x, Tensor))
        return v.new_ones(*q.shape[:2], v.shape[2]) * dependency


class UncountedOperatorError(Exception):
    """An operator may multiply matrices, and torch's FLOP counter would count it as zero."""


class RejectUncountedOperators(TorchDispatchMode):
    def __init__(self, counted: Container[Any]) -> None:
        super().__init__()
        self.counted = counted

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = func.overloadpacket
        opaque = func.namespace != "aten" or re.search(r"mm_?$|linear|rnn", str(operator))
        matrix_count = sum(isinstance(x, Tensor) and x.ndim > 1 for x in args)
        if opaque and matrix_count > 1 and operator not in self.counted:
            raise UncountedOperatorError(f"torch has no FLOP formula for {operator}")
        return func(*args, **(kwargs or {}))


@contextmanager
def count_flops() -> Iterator[Any]:
    """Yield a `FlopCounterMode` that also counts SDPA and grouped convolutions correctly."""
    from torch.utils.flop_counter import FlopCounterMode, conv_flop_count  # it imports triton

    def count_convolution_backward(output: Any, x: Any, weight: Any, *args: Any, **_: Any) -> int:
        transposed, needs_gradient = args[4], args[7]
        return sum(needs_gradient[:2]) * conv_flop_count(x, weight, output, transposed)

    mapping = {torch.ops.aten.convolution_backward: count_convolution_backward}
    counter = FlopCounterMode(display=False, custom_mapping=mapping)
    with sdpa_kernel(SDPBackend.MATH), RejectUncountedOperators(counter.flop_registry), counter:
        yield counter


def copy_module(module: nn.Module, device: str) -> nn.Module:
    """Copy `module` to `device` in evaluation mode, with random values for all its weights."""
    replacements: dict[int, Any] = {}
    for old in itertools.chain(module.parameters(), module.buffers()):
        new = torch.zeros_like(old, device=device)
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new.normal_(std=0.02), old.requires_grad)
        replacements[id(old)] = new
    return copy.deepcopy(module, replacements).eval()


def measure_rates(module: nn.Module, forward: Forward, width: int, cross: bool) -> FlopRates | None:
    """Return the rates of `module` on the default device, or None if its FLOPs are not linear."""

    def measure_flops(tokens: int, outputs: int, states: int) -> tuple[Fraction, int, int]:
        """Return the FLOPs outside attention, and those of a pair in self- and cross-attention."""
        x, encoder_states = (
            torch.randn(count, width, requires_grad=True) for count in (tokens, states)
        )
        auxiliary_outputs = AuxiliaryOutputs(
            Batch.from_examples([([0] * (tokens - outputs), [0] * outputs)]), on_source=False
        )
        attend, cross_attend = AttentionStub(), AttentionStub()
        view = View(
            attend,
            rotate=lambda y: y,
            first_output=tokens - outputs or None,
            encoder_hidden_states=encoder_states if cross else None,
            cross_attend=cross_attend if cross else None,
            ledger=Ledger(auxiliary_outputs, torch.zeros(tokens, dtype=torch.long)),
        )
        with count_flops() as counter:
            auxiliary_outputs.add_losses_to(forward(module, x.clone(), view).sum()).backward()
        flops = Fraction(counter.get_total_flops(), 3) - Fraction(float(auxiliary_outputs.flops))
        if isinstance(module, Sublayer):
            flops += module.count_plan_flops(TokenCounts(tokens, outputs, 0))
        return flops, attend.flops_per_pair, cross_attend.flops_per_pair

    n = PROBE_TOKENS
    base, per_pair, per_encoder_pair = measure_flops(n, n, n)
    per_row = (measure_flops(2 * n, 2 * n, n)[0] - base) / n
    per_state = (measure_flops(n, n, 2 * n)[0] - base) / n if cross else Fraction(0)
    per_token = Fraction(0)
    with suppress(RuntimeError):  # a module that ignores `view.first_output` fails here
        per_token = (measure_flops(2 * n, n, n)[0] - base) / n
    per_call = base - n * (per_row + per_state)
    rates = FlopRates(
        per_call, per_token, per_row - per_token, per_state, per_pair, per_encoder_pair
    )
    actual = measure_flops(4 * n, 4 * n, 3 * n)[0]
    return (
        rates
        if abs(rates(TokenCounts(4 * n, 4 * n, 0, 3 * n)) - actual) <= TOLERANCE * actual
        else None
    )


def derive_formula(
    module: Any, forward: Forward, width: int, cross: bool
) -> Callable[[TokenCounts], int]:
    """Return what should replace `module.flops`. It raises when called if FLOPs are unknown."""
    for device in ("meta", "cpu"):  # meta allocates nothing, but cannot route tokens by value
        try:
            with (
                torch.device(device),
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.random.fork_rng(devices=[]),
            ):
                torch.default_generator.manual_seed(0)
                rates = measure_rates(copy_module(module, device), forward, width, cross)
        except Exception as error:  # a user's forward may raise anything
            reason = f"a trial call raised {error!r}"
        else:
            return rates or partial(
                raise_unknown_flops, type(module), "they are not linear in the tokens"
            )
        finally:
            module.zero_grad()  # a closure in the copy may refer to the original's weights
    return (
        module.flops
        if covers_weights(module)
        else partial(raise_unknown_flops, type(module), reason)
    )


def raise_unknown_flops(module_class: type, reason: str, load: TokenCounts) -> int:
    raise InvalidInputError(
        f"The FLOPs of {module_class.__module__}.{module_class.__qualname__} cannot be measured: "
        f"{reason}. Define its flops(load) method."
    )


def is_user_class(module_class: type) -> bool:
    return module_class.__module__.partition(".")[0] not in ("archlab", "torch")


def covers_weights(module: Any) -> bool:
    """Return whether `module.flops` covers multiplying a token by each active weight matrix."""
    layers = (layer for layer in module.modules() if not isinstance(layer, nn.Embedding))
    count = sum(p.numel() for layer in layers for p in layer.parameters(False) if p.ndim > 1)
    try:
        return module.flops(TokenCounts(1, 1, 0, 1)) >= 2 * (
            count - getattr(module, "idle_parameters", 0)
        )
    except AttributeError:  # the inherited formula reads a layer that was replaced
        return False


def needs_measurement(module: nn.Module) -> bool:
    """Return whether `module` may differ from the code for which its `flops` was written."""
    inherited = "flops" not in vars(type(module))
    if "flops" in vars(module) or (is_user_class(type(module)) and not inherited):
        return False
    if isinstance(module, Sublayer) and any(is_user_class(type(m)) for m in module.modules()):
        return True
    return inherited and not covers_weights(module)


def iterate_modules(stack: Stack) -> Iterator[tuple[Any, Forward, bool]]:
    """Yield each module that `stack.flops` counts, its call, and whether it has encoder states."""

    def embed(position: Any, x: Tensor, view: View) -> Tensor:
        return position.embed(x, torch.zeros(len(x), dtype=torch.long))

    def call_sublayer(index: int, sublayer: Any, x: Tensor, view: View) -> Tensor:
        # The first one drops rows.
        return sublayer(x[view.first_output :] if index else x, view=view)

    def call_placement(index: int, placement: Any, x: Tensor, view: View) -> Tensor:
        return placement(
            x[view.first_output :] if index else x, lambda y: y if index else y[view.first_output :]
        )

    yield stack.position, embed, False
    for block in stack.blocks:
        for index, (sublayer, placement) in enumerate(
            zip(block.sublayers, block.placements, strict=True)
        ):
            yield sublayer, partial(call_sublayer, index), block.cross
            yield placement, partial(call_placement, index), False


def calibrate_flops(model: nn.Module) -> None:
    """Replace `flops` by measured rates on each of the user's modules in the stacks of `model`."""
    for stack in [module for module in model.modules() if isinstance(module, Stack)]:
        for module, forward, cross in iterate_modules(stack):
            if needs_measurement(module):
                module.flops = derive_formula(module, forward, stack.design.size.width, cross)
