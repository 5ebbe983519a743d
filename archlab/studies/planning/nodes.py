"""Parse YAML into nodes, which keep each value's source text and line for error messages."""

import io
import math
import re
from collections.abc import Sequence
from contextlib import suppress

import yaml
from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from archlab.errors import InvalidInputError, suggest_match


def parse_document(data: bytes, name: str) -> Node:
    if not re.search(rb"(?m)^ +[^\s#]", data):  # indentation by tabs alone is unambiguous
        data = re.sub(rb"(?m)^\t+", lambda tabs: b"  " * len(tabs[0]), data)
    stream = io.BytesIO(data)
    stream.name = name
    try:
        node = yaml.compose(stream, yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        has_tab = any(row.lstrip(b" ").startswith(b"\t") for row in data.splitlines()[line:][:1])
        problem = (
            "it is indented with a tab, where others have spaces" if has_tab else error.problem
        )
        raise InvalidInputError(
            f"{name}, line {line + 1}, is not valid YAML: {problem}."
        ) from error
    except yaml.YAMLError as error:
        raise InvalidInputError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
    if node is None:
        raise InvalidInputError(f"{name} is empty.")
    return node


def build_error(node: Node, message: str) -> InvalidInputError:
    """Return an error that prefixes `message` with the file and line of `node`."""
    return InvalidInputError(f"{node.start_mark.name}, line {node.start_mark.line + 1}: {message}")


def is_null(node: Node) -> bool:
    return node.tag.endswith(":null")


def parse_mapping(node: Node, context: str, allowed_keys: Sequence[str] = ()) -> dict[str, Node]:
    """Return the values of the mapping `node` by key, with `<<: *anchor` merged in."""
    if not isinstance(node, MappingNode):
        raise build_error(node, f"Expected a mapping (key: value lines) for {context}.")
    merged: dict[str, Node] = {}
    explicit: dict[str, Node] = {}
    for key, value in node.value:
        if key.tag.endswith(":merge"):
            for anchored in parse_list(value):
                merged = parse_mapping(anchored, context, allowed_keys) | merged
        elif parse_scalar(key) in explicit:
            raise build_error(key, f"{key.value} is given twice. Keep one.")
        elif allowed_keys and parse_scalar(key) not in allowed_keys:
            raise build_error(
                key,
                f"{key.value} is not a key of {context}. {suggest_match(key.value, allowed_keys)}",
            )
        else:
            explicit[parse_scalar(key)] = value
    return merged | explicit


def parse_section(node: Node, context: str, allowed_keys: Sequence[str]) -> dict[str, Node]:
    """Parse a mapping that has only `allowed_keys`, and drop its null values."""
    return {
        key: value
        for key, value in parse_mapping(node, context, allowed_keys).items()
        if not is_null(value)
    }


def parse_list(node: Node) -> list[Node]:
    return node.value if isinstance(node, SequenceNode) else [node]


def parse_scalar(node: Node) -> str:
    if not isinstance(node, ScalarNode):
        raise build_error(node, "Expected a single value, not a list or a mapping.")
    return node.value.strip()


def parse_choice(node: Node, key: str, options: Sequence[str]) -> str:
    if (value := parse_scalar(node)) not in options:
        raise build_error(node, f"{key} cannot be {value}. {suggest_match(value, options)}")
    return value


def parse_number(node: Node, key: str) -> float:
    value = parse_scalar(node)
    with suppress(ValueError):
        if 0 < float(value) < math.inf:
            return float(value)
    raise build_error(
        node, f"{key} cannot be {value}. Expected a number above 0, such as 0.5 or 3e-4."
    )


def parse_integer(node: Node, key: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", value := parse_scalar(node)):
        raise build_error(node, f"{key} cannot be {value}. Expected a non-negative integer.")
    return int(value)
