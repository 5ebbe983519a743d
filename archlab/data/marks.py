"""Marks are the special tokens that objectives insert: masks, sentinels and mode tokens.

A mark has a name, such as `mask` or `extra_id_0`. It reuses the tokenizer's `[MASK]` or
`<extra_id_0>` if that exists; otherwise a token is added.
"""

import re
from collections.abc import Mapping
from itertools import count, takewhile
from typing import Any

import tokenizers
from tokenizers import Regex, pre_tokenizers

ADDED_MARK_PATTERN = re.compile(r"⟦\w+⟧")
MARK_NAME_PATTERN = re.compile(r"[⟦<\[](\w+)[⟧>\]]")


def format_mark(name: str) -> str:
    return f"⟦{name}⟧"


def exclude_added_marks(added_tokens: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the `added_tokens` of a tokenizer.json that were not added as marks."""
    return [token for token in added_tokens if not ADDED_MARK_PATTERN.fullmatch(token["content"])]


def get_mark_ids(special_tokens: Mapping[int, str]) -> dict[str, int]:
    matches = ((MARK_NAME_PATTERN.fullmatch(text), i) for i, text in special_tokens.items())
    return {match[1].lower(): i for match, i in matches if match}


def group_numbered_marks(marks: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    """Map each NAME to the ids of the marks NAME_0, NAME_1 and so on."""

    def collect_ids(stem: str) -> tuple[int, ...]:
        names = takewhile(marks.__contains__, (f"{stem}_{i}" for i in count()))
        return tuple(marks[name] for name in names)

    return {name[:-2]: collect_ids(name[:-2]) for name in marks if name.endswith("_0")}


def prevent_token_matches(backend: tokenizers.Tokenizer, texts: list[str]) -> None:
    """Make `backend` split `texts` after their first character, so no one token matches them.

    Some vocabularies, such as T5's, also contain their special tokens as ordinary pieces.
    """
    if texts:
        pattern = "|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in texts)
        splitter = pre_tokenizers.Split(Regex(pattern), "merged_with_previous")
        existing = [backend.pre_tokenizer] if backend.pre_tokenizer else []
        backend.pre_tokenizer = pre_tokenizers.Sequence([*existing, splitter])
