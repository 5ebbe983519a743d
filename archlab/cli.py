"""Code shared by the commands: help, argument parsing and error reporting."""

import functools
import gc
import io
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from archlab.errors import ExecutionError, InvalidInputError, suggest_match
from archlab.runtime.snapshot import use_snapshot


def command(main: Callable[[], None]) -> Callable[[], None]:
    """Decorate a command's `main` to print expected errors without a traceback.

    `--help` prints the docstring of the command's module.
    """

    @functools.wraps(main)
    def wrapper() -> None:
        if main.__module__ == "__main__":
            raise_gc_threshold()
        if isinstance(sys.stdout, io.TextIOWrapper):  # tables contain non-ASCII characters
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        if {"-h", "--help"} & set(sys.argv[1:]):
            from archlab.config.composition import CONF, list_group_options

            table = "\n".join(
                f"  {name:10} {', '.join(options)}"
                for name, options in list_group_options().items()
            )
            text = str(sys.modules[main.__module__].__doc__)
            for placeholder, group in (("{studies}", "study"), ("{methods}", "method")):
                names = sorted(file.stem for file in CONF.glob(f"{group}/*.yaml"))
                text = text.replace(placeholder, ", ".join(names))
            print(text.replace("{groups}", table).strip())
            return
        try:
            with use_snapshot():
                main()
        except (InvalidInputError, ExecutionError) as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(error.exit_code)
        except KeyboardInterrupt:
            sys.exit(130)
        except BrokenPipeError:  # as in `... | head`; the flush at exit must not fail too
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)
        except OSError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(1)

    return wrapper


def raise_gc_threshold() -> None:
    """Make full garbage collections less frequent.

    The collector would traverse the libraries' million objects several times during import.
    `gc.freeze` at exit would save another pass, but Triton then reports leaks.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 100)


def extract_options(arguments: Iterable[str], *keys: str) -> tuple[dict[str, str], list[str]]:
    """Return the `key=value` arguments with a key in `keys`, as strings, and the remaining ones."""
    options, remaining = {}, []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if key in keys and equals:
            is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            options[key] = value[1:-1] if is_quoted else value
        else:
            remaining.append(argument)
    return options, remaining


def check_argument_keys(arguments: Iterable[str], *allowed: str) -> None:
    """Raise `InvalidInputError` unless each argument's key or section is in `allowed`."""
    for argument in arguments:
        name = argument.partition("=")[0].lstrip("+")
        if (section := name.partition(".")[0]) not in allowed:
            raise InvalidInputError(f"{name} cannot be set here. {suggest_match(section, allowed)}")


def split_data_overrides(arguments: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return the overrides of data.train, data.val and data.test, and the other arguments."""
    arguments = list(arguments)
    remaining = extract_options(arguments, "data.train", "data.val", "data.test")[1]
    return [argument for argument in arguments if argument not in remaining], remaining


def parse_directories(arguments: Iterable[str], *options: str) -> list[Path]:
    """Parse the positional `DIR...` arguments. `options` are the keys to suggest in an error."""
    arguments = list(arguments)
    for argument in arguments:  # the names of a sweep's directories contain = too
        key, equals, _ = argument.partition("=")
        if equals and "/" not in argument and not Path(argument).exists():
            raise InvalidInputError(
                f"{argument} is neither a directory nor an option. {suggest_match(key, options)}"
            )
    if not arguments:
        raise InvalidInputError("Name the directories, as DIR... after the command. See --help.")
    return [Path(argument) for argument in arguments]


def parse_flag(options: dict[str, str], key: str) -> bool:
    value = options.get(key, "false").lower()
    if value not in ("true", "false"):
        raise InvalidInputError(f"{key}={value} must be true or false.")
    return value == "true"
