"""Config values are checked against the annotations of users' classes."""

import sys
import types

import pytest

from archlab.config.instantiation import bind_arguments
from archlab.errors import InvalidInputError

SOURCE = """
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import torch
    from torch import Tensor

type Mode = Literal["fast", "exact"]
type OptionalMode = Mode | None
type Items[T] = list[T]
type Weights = Tensor | None

class Plain:
    def __init__(
        self, count: int, quoted: "int", mode: OptionalMode, items: Items[int],
        weights: Weights, mask: Tensor | None, dtype: torch.dtype,
    ) -> Tensor: ...

@dataclass
class Fields:
    count: int
    quoted: "int"
    mode: OptionalMode
    items: Items[int]
    weights: Weights
    mask: Tensor | None
    dtype: torch.dtype
"""
SUBCLASSES = """
import dataclasses, user_base

class PlainChild(user_base.Plain): ...

@dataclasses.dataclass
class FieldsChild(user_base.Fields): ...
"""


@pytest.fixture(params=["", "from __future__ import annotations"], ids=["deferred", "strings"])
def user_classes(request, monkeypatch):
    if not request.param and sys.version_info < (3, 14):
        pytest.skip("deferred annotations need Python 3.14")
    classes = {}
    for name, source in {"user_base": SOURCE, "user_child": SUBCLASSES}.items():
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        exec(request.param + source, vars(module))
        classes |= vars(module)
    return classes


@pytest.fixture(params=["Plain", "Fields", "PlainChild", "FieldsChild"])
def user_class(request, user_classes):
    return user_classes[request.param]


def test_type_checking_annotations_accept_any_value(user_class):
    values = {"count": 1, "quoted": 2, "mode": "fast", "items": [1]}
    values |= {"weights": 0.5, "mask": "causal", "dtype": "float32"}
    assert isinstance(bind_arguments(user_class, "ffn.", values)(), user_class)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("count", "a whole number"),
        ("quoted", "a whole number"),
        ("mode", "one of fast, exact or null"),
        ("items", "a list"),
    ],
)
def test_resolvable_annotations_reject_wrong_type(user_class, key, expected):
    with pytest.raises(InvalidInputError, match=rf"ffn\.{key}=slow must be {expected}\."):
        bind_arguments(user_class, "ffn.", {key: "slow"})
