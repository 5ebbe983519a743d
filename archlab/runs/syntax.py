"""Hashes of syntax, without comments and formatting, for code that a probe does not execute."""

import ast
import functools
import hashlib
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import resolve_name
from types import CodeType

from archlab.runtime.snapshot import ModuleSource

Function = ast.FunctionDef | ast.AsyncFunctionDef
ExecutedLines = set[tuple[str, int]]  # file name and line number


@functools.cache
def parse_without_docstrings(content: bytes) -> ast.Module:
    try:
        tree = ast.parse(content)
    except SyntaxError:  # the file is not imported, or was edited after its import
        return ast.parse(repr(content))
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = node.body[ast.get_docstring(node) is not None :]
    return tree


def hash_syntax(nodes: Iterable[ast.AST]) -> str:
    """Hash `nodes` without comments and formatting."""
    # Python versions choose different quotes inside f-strings.
    text = "\n".join(map(ast.unparse, nodes)).replace('"', "'")
    return hashlib.sha256(text.encode()).hexdigest()[:12]


EMPTY_HASH = hash_syntax([])


@functools.cache
def hash_module(content: bytes) -> str:
    return hash_syntax([parse_without_docstrings(content)])


@functools.cache
def hash_definitions(name: str, content: bytes) -> dict[str, str]:
    """Hash each top-level statement of the module `name`, keyed as `module:definition`."""
    statements = defaultdict(list)
    for node in parse_without_docstrings(content).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}"
                statements[alias.asname or alias.name].append(ast.parse(repr(path)))
        else:
            label = getattr(node, "name", None) or ",".join(sorted(list_names(node, ast.Store)))
            statements[str(label)].append(ast.Module([node], []))
    return {f"{name}:{label}": hash_syntax(nodes) for label, nodes in statements.items()}


@functools.cache
def list_imports(content: bytes, package: str) -> list[str]:
    """List the dotted names that the import statements in `content` may refer to."""
    names = []
    for node in ast.walk(parse_without_docstrings(content)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                parent = resolve_name("." * node.level + (node.module or ""), package)
                names += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
    return names


@contextmanager
def trace_lines() -> Iterator[ExecutedLines]:
    """Collect the lines that execute in this context, beside any debugger or coverage tool."""
    monitoring, executed = sys.monitoring, ExecutedLines()
    tool = next(index for index in (4, 3, 2, 1, 0) if monitoring.get_tool(index) is None)

    def record_line(code: CodeType, line: int) -> object:
        executed.add((code.co_filename, line))
        return monitoring.DISABLE

    monitoring.use_tool_id(tool, "archlab")
    monitoring.register_callback(tool, monitoring.events.LINE, record_line)
    monitoring.set_events(tool, monitoring.events.LINE)
    monitoring.restart_events()
    try:
        yield executed
    finally:
        monitoring.set_events(tool, 0)
        monitoring.free_tool_id(tool)


def has_run(statement: ast.stmt, lines: set[int]) -> bool:
    return not lines.isdisjoint(range(statement.lineno, (statement.end_lineno or 0) + 1))


def find_executed_functions(tree: ast.AST, lines: set[int]) -> list[Function]:
    functions = (node for node in ast.walk(tree) if isinstance(node, Function))
    return [node for node in functions if any(has_run(statement, lines) for statement in node.body)]


def find_skipped_branches(tree: ast.Module, lines: set[int]) -> Iterator[ast.AST]:
    """Yield each node, in a function that ran, with a branch that may not have. Ignore `raise`."""
    for function in find_executed_functions(tree, lines):
        for node in ast.walk(function):
            branches = [getattr(node, name, None) for name in ("body", "orelse")]
            statements = [s for branch in branches if isinstance(branch, list) for s in branch]
            # Line events cannot tell the branches within one line apart.
            if isinstance(node, ast.IfExp | ast.BoolOp) or any(
                not has_run(s, lines) or (isinstance(node, ast.If) and s.lineno == node.lineno)
                for s in statements
                if not isinstance(s, ast.Raise)
            ):
                yield node


def list_names(node: ast.AST, context: type = ast.Load) -> set[str]:
    """List the variables and attributes that `node` reads or, with `ast.Store`, assigns."""
    return {
        child.id if isinstance(child, ast.Name) else child.attr
        for child in ast.walk(node)
        if isinstance(child, ast.Name | ast.Attribute) and isinstance(child.ctx, context)
    }


def find_definitions(tree: ast.Module, lines: set[int]) -> Iterator[tuple[set[str], ast.AST]]:
    """Yield names with their definitions: the module's, and those within classes that ran."""
    classes = [
        n for n in tree.body if isinstance(n, ast.ClassDef) and find_executed_functions(n, lines)
    ]
    for statement in [*tree.body, *(member for scope in classes for member in scope.body)]:
        if isinstance(statement, Function | ast.ClassDef):
            yield {statement.name} - {"__init__", "forward"}, statement
        else:
            yield list_names(statement, ast.Store), statement
    for node in (node for scope in classes for node in ast.walk(scope)):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield {target.attr for target in targets if isinstance(target, ast.Attribute)}, node
        elif isinstance(node, ast.arguments):
            parameters = reversed([*node.posonlyargs, *node.args, *node.kwonlyargs])
            defaults = reversed([*node.defaults, *node.kw_defaults])
            yield from (({p.arg}, d) for p, d in zip(parameters, defaults, strict=False) if d)


def hash_unprobed_code(
    sources: Mapping[str, ModuleSource], executed: ExecutedLines
) -> dict[str, str]:
    """For each module, hash the branches that a probe skipped and the definitions that they use.

    Training may take such a branch, on a GPU or in a later step, so an edit there is a change.
    """
    unprobed: dict[str, list[ast.AST]] = {}
    definitions: list[tuple[str, set[str], ast.AST]] = []
    for name, source in sources.items():
        tree, file = parse_without_docstrings(source.content), str(source.path)
        lines = {line for executed_file, line in executed if executed_file == file}
        unprobed[name] = list(find_skipped_branches(tree, lines))
        definitions += [(name, *definition) for definition in find_definitions(tree, lines)]
    pending = [node for nodes in unprobed.values() for node in nodes]
    while pending:
        used_names = list_names(pending.pop())
        for name, defined_names, node in definitions:
            if defined_names & used_names and node not in unprobed[name]:
                unprobed[name].append(node)
                pending.append(node)
    return {name: hash_syntax(sorted(nodes, key=ast.unparse)) for name, nodes in unprobed.items()}
