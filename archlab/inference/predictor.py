"""Inference with a trained model: generation, scoring and embedding of text or images."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch

from archlab import build
from archlab.batch import Batch, Example, ImageTokens
from archlab.config.composition import Config, apply_overrides
from archlab.config.instantiation import bind_arguments
from archlab.data.keys import MAX_TOKENS
from archlab.data.split import InfillingTemplate, Split
from archlab.data.tokenizer import Tokenizer
from archlab.decoding.segments import get_decoder_factory
from archlab.decoding.vectors import compute_embeddings
from archlab.errors import InvalidInputError
from archlab.model.embedder import Embedder
from archlab.model.transformer import Transformer


@dataclass(frozen=True)
class Task:
    """The properties of the data that decoding needs. A run stores them in `result.json`."""

    ends: bool  # targets end with the EOS token
    has_source: bool  # if false, as under causal-lm, an input is a prefix of the target
    longest_source: int
    longest_target: int
    frame: InfillingTemplate = field(default_factory=InfillingTemplate)

    @classmethod
    def from_splits(cls, *splits: Split) -> Self:
        max_source_length = max(int(split.source_lengths.max()) for split in splits)
        max_target_length = max(int(split.target_lengths.max()) for split in splits)
        return cls(
            splits[0].append_eos,
            splits[0].generates,
            max_source_length,
            max_target_length,
            splits[0].frame,
        )

    @classmethod
    def from_result(cls, result: Mapping[str, Any]) -> Self:
        """Parse the `task` of a run's result."""
        frame = bind_arguments(InfillingTemplate, "task.frame.", result["task"].get("frame", {}))()
        return bind_arguments(cls, "task.", result["task"] | {"frame": frame})()

    def merge_lengths(self, other: Self) -> Self:
        """Return this task with the larger of its own and `other`'s maximum lengths."""
        max_source_length = max(self.longest_source, other.longest_source)
        max_target_length = max(self.longest_target, other.longest_target)
        return replace(self, longest_source=max_source_length, longest_target=max_target_length)

    def compute_output_limit(self, source_length: int) -> int:
        """Return the maximum output length for a source of `source_length` tokens.

        It is `longest_target` if targets have no EOS token. Otherwise it is 1.25 times that, scaled
        up in proportion for a source longer than `longest_source`.
        """
        if not self.ends:
            return self.longest_target
        return math.ceil(
            1.25 * self.longest_target * max(source_length / max(self.longest_source, 1), 1)
        )


class Predictor:
    def __init__(
        self, config: Config, model: Transformer, tokenizer: Tokenizer, task: Task
    ) -> None:
        self.config, self.model, self.tokenizer, self.task = config, model, tokenizer, task
        if type(config["seed"]) is not int or config["seed"] < 0:
            raise InvalidInputError(f"seed={config['seed']} must be a non-negative integer.")
        eos = tokenizer.eos if task.ends else None
        banned = {*tokenizer.suppressed_ids, tokenizer.eos} - {eos, *task.frame.writes}
        if model.design.markers.vocabulary:  # an imported model may generate any token
            banned &= {tokenizer.eos}
        # A prompt goes in the target, unless no start token separates source and target.
        self.has_source = task.has_source or model.design.markers.continues_source
        decoder = get_decoder_factory(model, config["data"].get("context"))
        self.decoder = decoder(
            model, build.build_search(config), eos, sorted(banned), config["seed"]
        )
        self.cut_off = 0  # number of outputs that reached the length limit before EOS

    def generate(
        self, sources: Sequence[Any], first_number: int = 0, **decode: object
    ) -> list[str]:
        """Generate one output per source. Keywords are `decode` keys: `decode="beam", beams=3`.

        A source is text or, for an image model, a path or a PIL image. A sample depends on the seed
        and on its source's index, counted from `first_number`.
        """
        if decode:
            if "precision" in decode:
                raise InvalidInputError(
                    'Choose the precision on loading: load(run, "decode.precision=...").'
                )
            keys = {"decode": "decode", "seed": "seed"}
            overrides = [f"{keys.get(k, f'decode.{k}')}={v}" for k, v in decode.items()]
            overrides = [o.replace("=None", "=null") for o in overrides]
            config = apply_overrides(self.config, overrides, ["decode", "seed"])
            predictor = Predictor(config, self.model, self.tokenizer, self.task)
            outputs = predictor.generate(sources, first_number)
            self.cut_off += predictor.cut_off
            return outputs
        encoded = self.encode(sources, first_number)
        indices = range(first_number, first_number + len(sources))
        examples = self.build_examples(encoded, [[] for _ in sources], first_number)
        return self.tokenizer.decode(
            [*map(self.task.frame.extract_infill, self.generate_tokens(examples, indices))]
        )

    def score(
        self, sources: Sequence[Any], targets: Sequence[str], end: bool = True
    ) -> list[float]:
        """Return each target's total log-probability in nats, including its EOS token if `end`."""
        encoded = self.encode(sources)
        if isinstance(targets, str) or len(sources) != len(targets):
            raise InvalidInputError("score takes two lists of equal length: sources and targets.")
        suffix = [self.tokenizer.eos] * (self.task.ends and end)
        target_ids = [ids + suffix for ids in self.tokenizer.encode(list(targets))]
        return self.compute_log_probabilities(encoded, target_ids)

    def compute_log_probabilities(
        self, sources: list[list[int]], targets: list[list[int]], first_number: int = 0
    ) -> list[float]:
        examples, scores = self.build_examples(sources, targets, first_number), [0.0] * len(targets)
        for batch_indices in self.decoder.iterate_scoring_batches(
            [len(s) + len(t) for s, t in examples]
        ):
            nlls = self.decoder.compute_nll(
                Batch.from_examples([examples[i] for i in batch_indices])
            )
            for i, nll in zip(batch_indices, nlls, strict=True):
                scores[i] = -float(nll[len(nll) - len(targets[i]) :].sum())
        return scores

    def embed(self, inputs: Sequence[Any], side: str = "source") -> np.ndarray:
        """Return unit vectors [n, d]. With `side="target"`, `inputs` are texts such as captions."""
        return compute_embeddings(
            self.decoder, self.encode(inputs, text=side != "source"), side
        ).numpy()

    def encode(
        self, sources: Sequence[Any], first_number: int = 0, text: bool = False
    ) -> list[list[int]]:
        """Tokenize `sources`, or load them as images if the model takes images and not `text`."""
        if isinstance(sources, str | bytes) or not hasattr(sources, "__len__"):
            type_name = "string" if isinstance(sources, str) else type(sources).__name__
            raise InvalidInputError(f"Give a list of sources, not one {type_name}.")
        if (image_spec := self.model.design.vision.image_spec) is None or text:
            if non_strings := [source for source in sources if not isinstance(source, str)]:
                raise InvalidInputError(f"Inputs must be str, not {type(non_strings[0]).__name__}.")
            return self.tokenizer.encode(list(sources))
        from archlab.data.pixels import load_image, resize_image, resolve_image_path

        labels = (f"Input {first_number + n + 1}" for n in range(len(sources)))
        images = (
            load_image(resolve_image_path(s, p, Path()), p)
            for s, p in zip(sources, labels, strict=True)
        )
        return [
            ImageTokens(resize_image(image, image_spec), image_spec.token_count) for image in images
        ]

    def build_examples(
        self, sources: list[list[int]], targets: list[list[int]], first_number: int = 0
    ) -> list[Example]:
        """Pair `sources` with `targets`, and raise `InvalidInputError` if a pair is too long."""
        if not self.model.generates:
            embed_hint = ", or take its vectors with archlab.load(RUN).embed"
            raise InvalidInputError(
                "An encoder writes no text. Fine-tune it with init=RUN arch=prefix"
                f"{embed_hint * isinstance(self.model, Embedder)}."
            )
        examples: list[Example] = [
            self.task.frame.format_example(s, t) if self.has_source else ([], s + t)
            for s, t in zip(sources, targets, strict=True)
        ]
        lengths = torch.tensor([[*map(len, pair)] for pair in examples], dtype=torch.long)
        source_lengths, target_lengths = lengths.view(-1, 2).T
        is_target_empty = torch.tensor([not target for target in targets], dtype=torch.long)
        fits = self.model.can_fit_lengths(source_lengths, target_lengths + is_target_empty).tolist()
        for i, (source, target) in enumerate(examples):
            length = len(source) + len(target)
            if length > MAX_TOKENS or not fits[i]:
                limit = min(MAX_TOKENS, self.model.decoder.position.max_positions)
                raise InvalidInputError(
                    f"Input {first_number + i + 1} has {length:,} tokens, and this model takes "
                    f"{limit:,} with its output. Shorten or split it."
                )
        return examples

    def generate_tokens(
        self, examples: list[Example], indices: Sequence[int], lengths: Sequence[int] | None = None
    ) -> list[list[int]]:
        """Return the tokens generated after each (source, prompt) in `examples`, without EOS."""
        if max_length := self.decoder.search.max_length:
            lengths = [max_length] * len(examples)
        lengths = lengths or [self.task.compute_output_limit(len(source)) for source, _ in examples]
        limits = [min(length, MAX_TOKENS) for length in lengths]
        outputs = self.decoder.generate(examples, limits, indices)
        has_eos = [output[-1:] == [self.decoder.eos] for output in outputs]
        self.cut_off += has_eos.count(False) * self.task.ends
        return [
            output[:-1] if end else output for output, end in zip(outputs, has_eos, strict=True)
        ]


@contextmanager
def wrap_directory_errors(directory: Path) -> Iterator[None]:
    """Re-raise errors from the files in `directory` as an `InvalidInputError` that names it."""
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"{directory}: {error}") from error
    except (KeyError, TypeError, AttributeError, OSError, safetensors.SafetensorError) as error:
        raise InvalidInputError(
            f"{directory} is corrupt ({error!r}). Restore it, or train again."
        ) from error
