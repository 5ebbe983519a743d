"""Load a Hugging Face model from the Hub or a directory. Only JSON and safetensors are read."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import safetensors
import tokenizers
import torch
from torch import Tensor

from archlab import build
from archlab.config.composition import Config, compose_with_hydra, flatten_config
from archlab.data.cache import compute_digest
from archlab.data.files import path_exists
from archlab.data.pretrained import find_model_file, wrap_pretrained_tokenizer
from archlab.data.tokenizer import Tokenizer
from archlab.errors import InvalidInputError
from archlab.pretrained.adapters import ADAPTERS
from archlab.pretrained.mapping import TensorReader, convert_state_dict, evaluate_config_rule
from archlab.pretrained.run import get_file_version, hash_weights_file
from archlab.pretrained.weight_source import WeightSource

FINE_TUNING_LR = 1e-4  # with AdamW
GENERATION_TOKEN_KEYS = (
    "eos_token_id",
    "decoder_start_token_id",
    "forced_bos_token_id",
)  # in generation_config.json
# Keys of tokenizer_config.json, and what each would override in tokenizer.json.
TOKENIZER_CONFIG_KEYS = {
    "add_prefix_space": "pre_tokenizer.add_prefix_space",
    "do_lower_case": "normalizer.lowercase",
    "strip_accents": "normalizer.strip_accents",
}
LEGACY_PARAMETER_NAMES = {"gamma": "weight", "beta": "bias"}
VISION_MODEL_TYPES = "vit", "swin"


class VisionModelError(InvalidInputError):
    """The model is an image encoder, which `HuggingFaceVisionSource` loads."""


class HuggingFaceSource(WeightSource):
    """The model at `hf:NAME`, `hf:NAME@REVISION` or `hf:DIRECTORY`."""

    adapters = ADAPTERS
    tokenizer: Tokenizer

    def __init__(self, name: str) -> None:
        with self.open_model(name) as hf_config:
            config = self.convert_config(hf_config)
            backend = self.load_tokenizer_backend(hf_config["vocab_size"])
            config["tokens"] |= get_special_token_template(backend) | {
                "vocabulary": hf_config["vocab_size"]
            }
            tokenizer = wrap_pretrained_tokenizer(
                backend, hf_config.get("bos_token_id"), hf_config.get("eos_token_id")
            )
            self.meta_model = build.build_meta_model(config, 1)
        super().__init__(name, config, tokenizer)

    @contextmanager
    def open_model(self, name: str) -> Iterator[dict[str, Any]]:
        """Locate the files of model `name`, and yield its Hugging Face config."""
        self.name, self.model_id = name, name.removeprefix("hf:")
        self.revision: str | None = None
        if not path_exists(Path(self.model_id).expanduser()):
            self.model_id, self.revision = (*self.model_id.split("@", 1), None)[:2]  # type: ignore[assignment]
        with self.wrap_errors():
            hf_config = self.read_validated_config()
            self.files = self.find_shards()
            self.tensors = dict(
                entry for file in self.files for entry in self.iterate_tensors(file)
            )
            yield hf_config

    def load_weights(self) -> dict[str, Tensor]:
        with self.wrap_errors():
            return convert_state_dict(self.adapter, self.tensors, self.meta_model)

    @cached_property
    def digest(self) -> str:
        return compute_digest(*map(hash_weights_file, self.files))

    def get_metadata(self) -> dict[str, Any]:
        return super().get_metadata() | {"uncounted": self.name}  # its training cost is unknown

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        """Re-raise errors caused by the model's files as an `InvalidInputError` that names it."""
        try:
            yield
        except InvalidInputError as error:
            raise type(error)(f"Cannot load {self.name}. {error}") from error
        except KeyError as error:
            raise InvalidInputError(
                f"Cannot load {self.name}. Its config has no {error}."
            ) from error
        except (ValueError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
            raise InvalidInputError(
                f"Cannot load {self.name}. A file is corrupt: {error}"
            ) from error

    def require_file(self, name: str, remedy: str) -> Path:
        if (path := find_model_file(self.model_id, name, self.revision)) is None:
            raise InvalidInputError(f"It has no {name}. {remedy}")
        return path

    def read_optional_json(self, name: str) -> dict[str, Any]:
        path = find_model_file(self.model_id, name, self.revision)
        return dict(json.loads(path.read_bytes())) if path else {}

    def read_raw_config(self) -> dict[str, Any]:
        self.require_file(
            "config.json", "Check the name and the network, or give a saved model's directory."
        )
        return self.read_optional_json("config.json")

    def read_validated_config(self) -> dict[str, Any]:
        """Return the flattened Hugging Face config with defaults, or raise if it is unsupported."""
        raw_config = self.read_raw_config()
        generation_config = self.read_optional_json("generation_config.json")
        if (
            model_type := raw_config.get("model_type")
        ) in VISION_MODEL_TYPES and model_type not in self.adapters:
            raise VisionModelError(
                f"It is an image encoder and writes no text. Use init={self.name}."
            )
        if model_type not in self.adapters:
            supported = ", ".join([*ADAPTERS, *VISION_MODEL_TYPES])
            raise InvalidInputError(f"Its model_type is {model_type}, and archlab has {supported}.")
        self.adapter = adapter = self.adapters[model_type]
        hf_config = (
            {"tie_word_embeddings": True}
            | adapter.defaults
            | raw_config
            | flatten_config(raw_config)
        )
        hf_config |= {
            key: generation_config[key]
            for key in GENERATION_TOKEN_KEYS
            if generation_config.get(key) is not None
        }
        if isinstance(eos_ids := hf_config.get("eos_token_id"), list):
            if len(set(eos_ids)) != 1:
                raise InvalidInputError(
                    f"It has eos_token_id={eos_ids}, and archlab has one end token."
                )
            hf_config["eos_token_id"] = eos_ids[0]
        required_values = (
            dict.fromkeys(["quantization_config", "auto_map", "is_causal"])
            | adapter.required_values
        )
        allowed = {key: [required] for key, required in required_values.items()} | {
            adapter.ffn[0]: [*adapter.ffn[1]]
        }
        for key, values in allowed.items():
            if key in hf_config and hf_config[key] not in values:
                supported = ", ".join(map(json.dumps, values))
                raise InvalidInputError(
                    f"It has {key}={hf_config[key]}, and archlab reproduces only {supported}."
                )
        for key, setting in adapter.derived_values.items():
            if key in hf_config and hf_config[key] != (
                expected := evaluate_config_rule(setting, hf_config)
            ):
                raise InvalidInputError(
                    f"It has {key}={hf_config[key]}; with its other keys, archlab needs {expected}."
                )
        return hf_config

    def find_shards(self) -> list[Path]:
        remedy = "Pickled weights are never read: save the model again with save_pretrained."
        if single_file := find_model_file(self.model_id, "model.safetensors", self.revision):
            return [single_file]
        weight_map = self.read_optional_json("model.safetensors.index.json").get("weight_map", {})
        names = sorted(set(weight_map.values())) or ["model.safetensors"]
        if invalid := [name for name in names if not re.fullmatch(r"[\w.-]+\.safetensors", name)]:
            raise InvalidInputError(
                f"Its index names {invalid[0]}, which is not a safetensors file "
                "in the same directory."
            )
        return [self.require_file(name, remedy) for name in names]

    def iterate_tensors(self, path: Path) -> Iterator[tuple[str, Callable[[], Tensor]]]:
        """Yield the name of each tensor in `path`, with a function that reads it."""
        file = safetensors.safe_open(path, "pt")
        for name in file.offset_keys():
            module, dot, leaf = name.removeprefix(self.adapter.prefix).rpartition(".")
            yield (
                module + dot + LEGACY_PARAMETER_NAMES.get(leaf, leaf),
                partial(file.get_tensor, name),
            )

    def convert_config(self, hf_config: dict[str, Any]) -> Config:
        adapter = self.adapter
        ffn = adapter.ffn[1][hf_config[adapter.ffn[0]]]
        options = f"preset={adapter.preset}", f"ffn={ffn}", "tokenizer=pretrained", "optim=adamw"
        config = compose_with_hydra(options)
        for key, rule in adapter.settings.items():
            section, _, leaf = key.partition(".")
            config[section][leaf] = evaluate_config_rule(rule, hf_config)
        config["tokenizer"] |= {"name": self.model_id, "revision": self.revision}
        config["optim"]["lr"], config["choices"]["size"] = FINE_TUNING_LR, "pretrained"
        config["model"]["tie_embeddings"] = hf_config[
            "tie_word_embeddings"
        ] and self.deduplicate_tied_weights(config)
        return config

    def deduplicate_tied_weights(self, config: Config) -> bool:
        """Return whether the output matrix is absent or equals the embedding; drop such a copy."""
        read = TensorReader(self.tensors, build.design(config, 1, 0).size, set())
        output_module = str(self.adapter.weights["unembedding"])
        if read.format_name(output_module) not in self.tensors:
            return True
        if is_tied := torch.equal(read(output_module), read(self.adapter.weights["embedding"])):
            del self.tensors[read.format_name(output_module)]
        return is_tied

    def load_tokenizer_backend(self, vocabulary_size: int) -> tokenizers.Tokenizer:
        """Load the tokenizer, without special tokens whose id is at least `vocabulary_size`."""
        path = self.require_file("tokenizer.json", "A fast tokenizer's save_pretrained writes one.")
        serialized = json.loads(path.read_bytes())
        tokenizer_config = self.read_optional_json("tokenizer_config.json")
        flattened = flatten_config(serialized)
        for key, json_key in TOKENIZER_CONFIG_KEYS.items():
            if (
                tokenizer_config.get(key) is not None
                and flattened.get(json_key, tokenizer_config[key]) != tokenizer_config[key]
            ):
                raise InvalidInputError(
                    f"Its tokenizer_config.json has {key}={tokenizer_config[key]}, and its "
                    "tokenizer.json does not. Save the tokenizer again with save_pretrained."
                )
        for token in [
            t for t in serialized["added_tokens"] if t["id"] >= vocabulary_size and t["special"]
        ]:
            serialized["added_tokens"].remove(token)
            if isinstance(vocabulary := serialized["model"]["vocab"], dict):
                vocabulary.pop(token["content"], None)
        try:
            backend = tokenizers.Tokenizer.from_str(json.dumps(serialized))
        except Exception as error:  # tokenizers has no more specific exception type
            raise ValueError(f"tokenizer.json: {error}") from error
        if (size := max(backend.get_vocab().values()) + 1) > vocabulary_size:
            raise InvalidInputError(
                f"Its tokenizer has {size:,} tokens, and its embedding only {vocabulary_size:,}."
            )
        return backend


def open_hugging_face_source(name: str) -> HuggingFaceSource:
    """Open model `name`, cached by its files' versions: opening takes a second, and is repeated."""
    directory = Path(name.removeprefix("hf:")).expanduser()
    return open_cached_source(name, tuple(map(get_file_version, sorted(directory.glob("*")))))


@lru_cache(maxsize=4)
def open_cached_source(name: str, versions: object) -> HuggingFaceSource:
    try:
        return HuggingFaceSource(name)
    except VisionModelError:
        from archlab.pretrained.towers import HuggingFaceVisionSource

    return HuggingFaceVisionSource(name)


def get_special_token_template(backend: tokenizers.Tokenizer) -> dict[str, list[int]]:
    """Return the special tokens that `backend` adds before and after a text."""
    backend.no_padding()
    encoding = backend.encode("a")
    text_indices = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return {
        "before": encoding.ids[: text_indices[0]],
        "after": encoding.ids[text_indices[-1] + 1 :],
    }
