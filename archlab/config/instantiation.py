"""Instantiate the object that a config section describes, validating its keys and types."""

import functools
import inspect
import math
import pkgutil
import sys
import types
import typing
from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from archlab.config.composition import Config, format_unknown_key
from archlab.errors import InvalidInputError

TYPE_DESCRIPTIONS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def resolve_hint(hint: Any, namespace: Mapping[str, Any] | None = None) -> Any:
    """Evaluate a string annotation in `namespace`, and expand `type` aliases.

    Return `Any` for a hint that only a type checker can evaluate, such as one that uses an import
    under `TYPE_CHECKING`.
    """
    alias = typing.get_origin(hint) or hint
    try:
        if isinstance(hint, str):
            return resolve_hint(eval(hint, {}, namespace), namespace)
        if isinstance(alias, typing.TypeAliasType):
            return resolve_hint(alias.__value__, namespace)
    except (NameError, AttributeError, TypeError):
        return Any
    return hint


def get_signature(cls: type) -> inspect.Signature:
    """Return the constructor's signature, leaving undefined names in annotations unevaluated."""
    if sys.version_info < (3, 14):
        return inspect.signature(cls)
    from annotationlib import Format

    return inspect.signature(cls, annotation_format=Format.FORWARDREF)


def get_namespace(cls: type[Any]) -> Mapping[str, Any]:
    """Return the globals of the constructor, then of the bases, which may declare its fields."""
    modules = filter(None, map(inspect.getmodule, cls.__mro__))
    return ChainMap(getattr(inspect.unwrap(cls.__init__), "__globals__", {}), *map(vars, modules))


def matches_type(value: Any, hint: Any) -> bool:
    hint = resolve_hint(hint)
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(matches_type(value, argument) for argument in arguments)
    if origin is Literal:
        return value in arguments
    if origin in (list, tuple):
        return isinstance(value, list | tuple)
    if hint is float:
        return type(value) in (int, float) and math.isfinite(value)
    return type(value) is hint if hint in (*TYPE_DESCRIPTIONS, types.NoneType) else True


def describe_type(hint: Any) -> str:
    hint = resolve_hint(hint)
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return f"one of {', '.join(map(str, arguments))}"
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(describe_type, arguments))
    return "null" if hint is types.NoneType else TYPE_DESCRIPTIONS.get(hint, "a list")


def bind_arguments[T](cls: type[T], prefix: str, values: Mapping[str, Any]) -> functools.partial[T]:
    """Validate `values` against the signature of `cls`, and return `partial(cls, **values)`.

    `prefix` is the section's dotted path, for error messages.
    """
    if not isinstance(values, Mapping):
        raise InvalidInputError(
            f"{prefix[:-1]}={values} must be a section of keys, as in {prefix}KEY=VALUE."
        )
    parameters, namespace = get_signature(cls).parameters, get_namespace(cls)
    has_var_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for key, value in values.items():
        if value == "???":
            raise InvalidInputError(f"{prefix}{key} is needed: add {prefix}{key}=VALUE.")
        if key not in parameters and not has_var_keyword:
            raise InvalidInputError(
                format_unknown_key(prefix + key, (prefix + name for name in parameters))
            )
        hint = resolve_hint(parameters[key].annotation, namespace) if key in parameters else Any
        if not matches_type(value, hint):
            raise InvalidInputError(f"{prefix}{key}={value} must be {describe_type(hint)}.")
    return functools.partial(cls, **values)


def import_target(config: Config, group: str) -> type:
    name = config[group].get("_target_") if isinstance(config.get(group), Mapping) else None
    try:
        cls = pkgutil.resolve_name(":".join(str(name).rsplit(".", 1)))
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidInputError(
            f"{group}._target_={name} cannot be imported ({error}). "
            "Name a class as module.Class, in a package that is installed or on PYTHONPATH."
        ) from error
    if not isinstance(cls, type):
        raise InvalidInputError(f"{group}._target_={name} must be a class.")
    return cls


def build_factory[T](config: Config, group: str, base: type[T]) -> functools.partial[T]:
    """Return a factory for the `_target_` of `group`, which must be a subclass of `base`."""
    cls = import_target(config, group)
    if not issubclass(cls, base):
        raise InvalidInputError(
            f"{group}._target_ must derive from {base.__module__}.{base.__name__}."
        )
    return bind_arguments(
        cls, f"{group}.", {k: v for k, v in config[group].items() if k != "_target_"}
    )


def check_trusted_targets(
    config: Config, groups: Iterable[str], trust_option: str = "trust=true (in Python, trust=True)"
) -> None:
    """Raise `InvalidInputError` if the `_target_` of one of `groups` is outside archlab.

    The name is checked first, so that untrusted code is never imported.
    """
    for group in groups:
        name = str(config[group].get("_target_"))
        if not name.startswith("archlab.") or not import_target(
            config, group
        ).__module__.startswith("archlab."):
            raise InvalidInputError(
                f"Its config names code outside archlab: {group}._target_={name}. "
                f"If you trust that code, add {trust_option}."
            )
