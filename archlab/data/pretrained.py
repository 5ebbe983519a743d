"""Load pretrained tokenizers, and find model files in a directory or on the Hub."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import tokenizers

from archlab.data.files import path_exists
from archlab.data.keys import check_value
from archlab.data.tokenizer import Tokenizer
from archlab.errors import InvalidInputError

BOS_CANDIDATES = ("<s>", "<bos>", "<|begin_of_text|>", "[CLS]", "<|endoftext|>", "<pad>")
EOS_CANDIDATES = ("</s>", "<eos>", "<|end_of_text|>", "[SEP]", "<|endoftext|>")


@dataclass(frozen=True)
class Pretrained:
    """Loads `name`: a tokenizer.json, its directory, or a model on the Hugging Face Hub."""

    name: str
    revision: str | None = None

    def __post_init__(self) -> None:
        valid = isinstance(self.name, str) and bool(self.name)
        check_value("tokenizer.name", self.name, valid, "a path or a model's name")

    def read_json(self) -> str:
        """Return the tokenizer's JSON, which is also part of its cache key."""
        path = Path(self.name).expanduser()
        try:
            if not path.is_file() and path.suffix != ".json":
                path = (
                    find_model_file(self.name, "tokenizer.json", self.revision)
                    or path / "tokenizer.json"
                )
            return tokenizers.Tokenizer.from_file(str(path)).to_str()
        except Exception as error:  # `tokenizers` raises plain Exception
            raise InvalidInputError(
                f"Cannot load tokenizer.name={self.name}: {str(error).splitlines()[0]} "
                "Give the path of a tokenizer.json, or a name on the Hugging Face Hub."
            ) from error

    def train(self, texts: Iterable[str], running: bool) -> Tokenizer:
        return wrap_pretrained_tokenizer(tokenizers.Tokenizer.from_str(self.read_json()))


def wrap_pretrained_tokenizer(
    backend: tokenizers.Tokenizer, bos: int | None = None, eos: int | None = None
) -> Tokenizer:
    """Wrap `backend` with token ids `bos` and `eos`, by default found by conventional names."""
    backend.no_padding()
    backend.no_truncation()
    special_tokens = {t.content for t in backend.get_added_tokens_decoder().values() if t.special}
    bos_token, eos_token = (
        (token_id is not None and backend.id_to_token(token_id))
        or next((name for name in names if name in special_tokens), names[0])
        for token_id, names in ((bos, BOS_CANDIDATES), (eos, EOS_CANDIDATES))
    )
    # A literal "</s>" stays text.
    return Tokenizer.from_backend(backend, bos_token, eos_token).copy_with_marks([])


def find_model_file(model: str, file: str, revision: str | None = None) -> Path | None:
    """Return the path of `file` in `model`, a directory or Hub name, or None if it is absent."""
    directory = Path(model).expanduser()
    if path_exists(directory):
        return directory / file if path_exists(directory / file) else None
    return download_model_file(model, file, revision and str(revision))


@cache
def download_model_file(model: str, file: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    from archlab.data.hub import is_hub_reachable

    online = is_hub_reachable()
    try:
        return Path(hf_hub_download(model, file, revision=revision, local_files_only=not online))
    except errors.EntryNotFoundError:  # absent from the Hub or, when offline, from its cache
        return None
    except (OSError, ValueError, errors.HfHubHTTPError) as error:
        cause = " ".join(str(error).split())
        raise InvalidInputError(
            f"It is not a directory, and the Hub does not give it: {cause:.300}"
        ) from error
