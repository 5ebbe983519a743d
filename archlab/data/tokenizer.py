"""The tokenizer, and the trainers that build one.

BPE, word and character tokenizers all fall back to the 256 bytes for text outside their vocabulary.
None has an unknown token, so bits per byte account for every byte.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from archlab.data import marks
from archlab.data.cache import compute_digest
from archlab.data.keys import check_integer
from archlab.errors import InvalidInputError

SPECIAL_TOKENS = ["<s>", "</s>"]
BYTE_ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
# A word, a number or a run of punctuation, with the space before it. No alternative matches an
# entire special token. The bounds keep training linear on text without spaces.
WORD_PATTERN = (
    r" ?[\p{L}\p{M}_]{1,64}| ?\p{N}{1,64}| ?[^\s\p{L}\p{M}\p{N}_]{1,64}|\s{1,64}(?!\S)|\s"
)


class Tokenizer:
    """Wraps a `tokenizers.Tokenizer` whose template, "BOS $A EOS", defines `bos` and `eos`."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        backend.encode_special_tokens = True  # encode a literal "</s>" as ordinary text
        self.bos, self.eos = backend.encode("").ids
        self.size: int = max(backend.get_vocab().values()) + 1
        serialized = backend.to_str()
        config = json.loads(serialized)
        other_tokens = marks.exclude_added_marks(config["added_tokens"])
        if other_tokens != config["added_tokens"]:
            without_marks = json.dumps(config | {"added_tokens": other_tokens})
            serialized = tokenizers.Tokenizer.from_str(without_marks).to_str()
        # Excludes marks, which do not affect the encoding of text.
        self.digest = compute_digest(serialized)
        model = config["model"]
        self.unk: int | None = model.get("unk_id")
        if model.get("unk_token"):
            self.unk = backend.token_to_id(model["unk_token"])
        added_tokens = backend.get_added_tokens_decoder()
        self.special_tokens = {
            i: added_tokens[i].content for i in sorted(added_tokens) if added_tokens[i].special
        }
        self.suppressed_ids = [i for i in self.special_tokens if i != self.eos]
        self.marks = marks.get_mark_ids(self.special_tokens)
        self.mark_series = marks.group_numbered_marks(self.marks)
        end_of_span = self.marks.get("end_of_span")
        self.infilling_ids = (
            () if end_of_span is None else (end_of_span, *self.mark_series.get("blank", ()))
        )

    @classmethod
    def from_backend(cls, backend: tokenizers.Tokenizer, bos: str, eos: str) -> Self:
        """Set `bos` and `eos` as the start and end tokens of `backend`, and wrap it."""
        backend.add_special_tokens([bos, eos])
        backend.post_processor = processors.TemplateProcessing(
            single=[bos, "$A", eos],
            special_tokens=[(token, backend.token_to_id(token)) for token in sorted({bos, eos})],
        )
        return cls(backend)

    def copy_with_marks(self, names: Iterable[str]) -> Self:
        """Return a copy with the missing marks in `names` appended to the vocabulary.

        The copy never encodes text as a mark.
        """
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        missing_names = [name for name in dict.fromkeys(names) if name not in self.marks]
        backend.add_special_tokens([marks.format_mark(name) for name in missing_names])
        special = {i: text for i, text in self.special_tokens.items() if i != self.unk}
        encodings = zip(special.items(), self.encode(list(special.values())), strict=True)
        marks.prevent_token_matches(backend, [text for (i, text), ids in encodings if i in ids])
        return type(self)(backend)

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [e.ids for e in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def get_token_offsets(self, texts: list[str]) -> list[list[int]]:
        """Return the character offset of each token in each of `texts`."""
        encodings = self.backend.encode_batch(texts, add_special_tokens=False)
        return [[start for start, _ in encoding.offsets] for encoding in encodings]

    def decode(self, ids: list[list[int]]) -> list[str]:
        return self.backend.decode_batch(ids)

    def save(self, path: Path | str) -> None:
        Path(path).write_text(self.backend.to_str(), encoding="utf-8")

    @classmethod
    def load(cls, path: Path | str) -> Self:
        try:
            return cls(tokenizers.Tokenizer.from_file(str(path)))
        except Exception as error:  # `tokenizers` raises plain Exception
            raise InvalidInputError(
                f"{path} is not a tokenizer that archlab saved: {error}"
            ) from error


class TokenizerTrainer(Protocol):
    """Builds a tokenizer from training text. Its repr is part of the cache key."""

    def train(self, texts: Iterable[str], running: bool) -> Tokenizer: ...


def _build_byte_level_backend(
    model: models.Model, unit_pattern: str, add_prefix_space: bool
) -> tokenizers.Tokenizer:
    """Build a byte-level backend that splits text at `unit_pattern`.

    `add_prefix_space` prepends a space, so that the first word is encoded like any other.
    """
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(unit_pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    if add_prefix_space:
        backend.normalizer = normalizers.Prepend(" ")
        backend.decoder = decoders.Sequence([backend.decoder, decoders.Replace(Regex(r"\A "), "")])
    return backend


def _train_unit_tokenizer(
    texts: Iterable[str], unit_pattern: str, add_prefix_space: bool, vocab_size: int
) -> Tokenizer:
    """Train one token for each of the most frequent units. Other units fall back to bytes."""
    counter = _build_byte_level_backend(models.WordLevel(), unit_pattern, add_prefix_space)
    counter.train_from_iterator(
        texts, trainers.WordLevelTrainer(vocab_size=vocab_size, show_progress=False)
    )
    ranks = counter.get_vocab()
    tokens = list(
        dict.fromkeys([*SPECIAL_TOKENS, *BYTE_ALPHABET, *sorted(ranks, key=ranks.__getitem__)])
    )[:vocab_size]
    model = models.BPE({token: i for i, token in enumerate(tokens)}, [], ignore_merges=True)
    return Tokenizer.from_backend(
        _build_byte_level_backend(model, unit_pattern, add_prefix_space), *SPECIAL_TOKENS
    )


@dataclass(frozen=True)
class VocabularyConfig:
    vocab_size: int = 4000

    def __post_init__(self) -> None:
        check_integer(
            "tokenizer.vocab_size", self.vocab_size, len(SPECIAL_TOKENS + BYTE_ALPHABET), 1_000_000
        )


class Bpe(VocabularyConfig):
    """Byte-level byte-pair encoding, as in GPT-2."""

    def train(self, texts: Iterable[str], running: bool) -> Tokenizer:
        backend = _build_byte_level_backend(
            models.BPE(), WORD_PATTERN, add_prefix_space=not running
        )
        trainer = trainers.BpeTrainer(
            vocab_size=self.vocab_size,
            special_tokens=SPECIAL_TOKENS,
            initial_alphabet=BYTE_ALPHABET,
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return Tokenizer.from_backend(backend, *SPECIAL_TOKENS)


class Word(VocabularyConfig):
    def train(self, texts: Iterable[str], running: bool) -> Tokenizer:
        return _train_unit_tokenizer(texts, WORD_PATTERN, not running, self.vocab_size)


class Char(VocabularyConfig):
    def train(self, texts: Iterable[str], running: bool) -> Tokenizer:
        return _train_unit_tokenizer(texts, r"[\s\S]", False, self.vocab_size)
