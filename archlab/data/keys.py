"""Validate the values of configuration keys."""

from collections.abc import Collection

from archlab.errors import InvalidInputError, suggest_match

MAX_TOKENS = 65_536  # in one example, source and target together


def check_value(key: str, value: object, valid: bool, expected: str) -> None:
    if not valid:
        raise InvalidInputError(f"{key} is {value!r}, but must be {expected}.")


def check_integer(key: str, value: object, minimum: int, maximum: int = MAX_TOKENS) -> None:
    valid = type(value) is int and minimum <= value <= maximum
    check_value(key, value, valid, f"a whole number from {minimum:,} to {maximum:,}")


def check_fraction(key: str, value: object, upper_bound: float = 1) -> None:
    valid = isinstance(value, float) and 0 < value < upper_bound
    check_value(key, value, valid, f"a number above 0 and below {upper_bound}")


def check_choice(key: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InvalidInputError(f"{key} cannot be {value!r}. {suggest_match(str(value), choices)}")
