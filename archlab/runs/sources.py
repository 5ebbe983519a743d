"""Hashes of the code in this process: archlab's, its libraries' versions, and the user's."""

import functools
import itertools
import platform
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from archlab.config.composition import Config, is_execution_key
from archlab.runs import syntax
from archlab.runs.behaviour import is_package_module
from archlab.runs.settings import hash_json
from archlab.runtime.snapshot import PACKAGE_SOURCES, ModuleSource, compute_once, get_snapshot
from archlab.version import __version__

LIBRARIES = "torch", "lightning", "numpy", "tokenizers", "sacrebleu"


@functools.cache
def get_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "archlab": __version__}
    return versions | {name: metadata.version(name) for name in LIBRARIES}


def hash_environment(config: Config) -> str | None:
    """Hash all code that a run of `config` executes. Return None if no hash can cover it.

    A user's code may import or read anything, and an edited archlab may have been reloaded.
    """

    def compute_hash() -> str | None:
        if not all(source.is_current() for source in PACKAGE_SOURCES.values()):
            return None
        return hash_json(get_versions(), hash_sources(PACKAGE_SOURCES))

    return None if list_user_packages(config) else compute_once("environment", compute_hash)


def hash_sources(sources: Mapping[str, ModuleSource]) -> dict[str, str]:
    return {name: source.digest for name, source in sources.items()}


def hash_modules(config: Config) -> dict[str, str]:
    """Hash each module of archlab and each imported module of the user's."""
    return hash_sources(read_user_sources(config) | PACKAGE_SOURCES)


def list_user_packages(config: Config) -> set[str]:
    """List the top-level packages outside archlab whose classes determine the result."""
    sections = (v for k, v in config.items() if isinstance(v, dict) and not is_execution_key(k))
    targets = (str(section["_target_"]) for section in sections if "_target_" in section)
    return {name.partition(".")[0] for name in targets if not is_package_module(name)}


def get_module_file(module: object) -> str | None:
    file = getattr(module, "__dict__", {}).get("__file__")  # `getattr` may start a lazy import
    return file if isinstance(file, str) and file.endswith(".py") else None


def read_user_sources(config: Config) -> dict[str, ModuleSource]:
    """Read the modules in use in or beside the user's packages, and add them to the snapshot."""
    packages, recorded = list_user_packages(config), get_snapshot().user_sources
    roots = set[Path]()
    for module in filter(None, map(sys.modules.get, packages)):
        roots |= {Path(entry).parent for entry in getattr(module, "__path__", ())}
        roots |= {
            Path(f).parent for f in [get_module_file(module)] if f and not f.endswith("__init__.py")
        }
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    prefixes = tuple(f"{root}/" for root in roots)

    def is_user_module(name: str, file: str) -> bool:
        package = name.partition(".")[0]
        if package in ("archlab", "__main__", "__mp_main__", *LIBRARIES):
            return package == "__main__" and package in packages
        is_sibling = file.startswith(prefixes)
        return package in packages or (is_sibling and not file.startswith(libraries))

    files = {
        name: get_module_file(module) for name, module in list(sys.modules.items()) if packages
    }
    pending = [(name, file) for name, file in files.items() if file]
    sources: dict[str, ModuleSource] = {}
    while pending:
        name, file = pending.pop()
        if name not in sources and is_user_module(name, file):
            path = Path(file)
            with suppress(OSError):
                sources[name] = recorded[name] = recorded.get(name) or ModuleSource(
                    path, path.read_bytes()
                )
                pending += find_imported_sources(sources[name], name, roots)
    return sources


def find_imported_sources(
    source: ModuleSource, name: str, roots: set[Path]
) -> Iterator[tuple[str, str]]:
    """Yield the modules below `roots` that `source` imports, even in code that never ran."""
    package = name if source.path.stem == "__init__" else name.rpartition(".")[0]
    for imported in syntax.list_imports(source.content, package):
        for root, suffix in itertools.product(sorted(roots), (".py", "/__init__.py")):
            if (path := root / f"{imported.replace('.', '/')}{suffix}").is_file():
                yield imported, str(path)


def hash_user_syntax(config: Config) -> dict[str, str]:
    return {name: syntax.hash_module(s.content) for name, s in read_user_sources(config).items()}
