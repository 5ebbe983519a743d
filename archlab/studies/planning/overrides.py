"""Convert the overrides in a study file to Hydra's command-line syntax."""

import re
from collections.abc import Iterator

from hydra.core.override_parser.types import Quote, QuotedString
from yaml.nodes import MappingNode, Node, SequenceNode

from archlab.studies.planning.nodes import (
    build_error,
    is_null,
    parse_list,
    parse_mapping,
    parse_scalar,
)

Overrides = dict[str, str]  # by key, as in {"size.width": "size.width=64"}


def get_override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def parse_overrides(node: Node) -> Overrides:
    """Parse a mapping, which may be nested, or `key=value` strings."""
    if isinstance(node, MappingNode):
        assignments = [
            f"{key}={format_node(value)}" for key, value in iterate_leaves(node, "overrides")
        ]
    else:
        lines = [parse_scalar(item) for item in parse_list(node) if not is_null(item)]
        assignments = [
            assignment for line in lines for assignment in re.split(r"\s+(?=[+~]*[\w.]+=)", line)
        ]
    overrides: Overrides = {}
    for override in assignments:
        if "=" not in override and not override.startswith("~"):
            raise build_error(node, f"{override} must be written as key: value, or as key=value.")
        if overrides.setdefault(get_override_key(override), override) is not override:
            raise build_error(node, f"{get_override_key(override)} is set twice. Keep one.")
    return overrides


def iterate_leaves(node: Node, context: str) -> Iterator[tuple[str, Node]]:
    for key, value in parse_mapping(node, context).items():
        if isinstance(value, MappingNode):
            yield from ((f"{key}.{subkey}", leaf) for subkey, leaf in iterate_leaves(value, key))
        else:
            yield key, value


def format_node(node: Node) -> str:
    """Return the source text of `node` in Hydra's syntax.

    YAML 1.1 would parse `1e-3` as a string, and the language code `no` as false.
    """
    if isinstance(node, SequenceNode):
        return f"[{','.join(map(format_node, node.value))}]"
    if is_null(node):
        return "null"
    value = parse_scalar(node)
    is_identifier = re.fullmatch(
        r"(?!(null|true|false|inf|nan)$)[a-z][\w./-]*", value, re.I | re.ASCII
    )
    if "," in value or (getattr(node, "style", None) and not is_identifier):
        return QuotedString(value, Quote.single).with_quotes()
    return value
