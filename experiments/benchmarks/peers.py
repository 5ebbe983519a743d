"""Training steps in `transformers` and `x-transformers`, with tuned settings.

Each peer gets archlab's tokens in length-sorted batches, SDPA, fused AdamW with clipping,
archlab's allocator setting and, where the hardware has it, bf16 autocast.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
import transformers
import x_transformers
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence
from workloads import DROPOUT

from archlab.data.split import Split
from archlab.model.design import Size
from archlab.runtime import hardware

MAX_POSITIONS = 1024
Inputs = dict[str, Tensor]
ModelWithLoss = tuple[nn.Module, Callable[[nn.Module, Inputs], Tensor]]  # with its loss


def argsort_by_length(
    split: Split, arch: str, tie_breakers: np.ndarray | None = None
) -> np.ndarray:
    s, t = split.source_lengths, split.target_lengths
    tie_breakers = np.arange(len(s)) if tie_breakers is None else tie_breakers
    return np.lexsort((tie_breakers, t, s) if arch == "enc-dec" else (tie_breakers, s + t))


def build_bucketed_batches(
    split: Split, arch: str, batch_size: int, batch_count: int
) -> list[tuple[Inputs, int]]:
    """Return `batch_count` batches, at evenly spaced quantiles of the length-sorted `split`."""
    order = argsort_by_length(split, arch)
    starts = (np.arange(batch_count) + 0.5) / batch_count * (len(order) - batch_size)
    return [build_padded_batch(split, arch, order[i : i + batch_size]) for i in starts.astype(int)]


def build_padded_batch(split: Split, arch: str, indices: np.ndarray) -> tuple[Inputs, int]:
    """Return the padded inputs of the examples at `indices`, and their non-padding token count."""
    batch = split.get_batch(indices)
    sources = list(batch.source.split(batch.source_lengths.tolist()))
    labels = list(batch.target.split(batch.target_lengths.tolist()))
    inputs = [F.pad(row[:-1], (1, 0), value=split.tokenizer.bos) for row in labels]
    if arch != "enc-dec":
        inputs = [torch.cat(pair) for pair in zip(sources, inputs, strict=True)]
        labels = [F.pad(y, (len(x), 0), value=-100) for x, y in zip(sources, labels, strict=True)]
    source = pad_sequence(sources, batch_first=True)
    tensors = {
        "source": source,
        "source_mask": torch.arange(source.shape[1]) < batch.source_lengths[:, None],
        "source_lengths": batch.source_lengths,
        "inputs": pad_sequence(inputs, batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }
    if torch.cuda.is_available():
        tensors = {name: x.pin_memory() for name, x in tensors.items()}
    return tensors, batch.token_count


def compute_cross_entropy(logits: Tensor, x: Inputs) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), x["labels"].flatten())


def build_prefix_mask(x: Inputs) -> Tensor:
    index = torch.arange(x["inputs"].shape[1], device=x["inputs"].device)
    return (index <= index[:, None]) | (index < x["source_lengths"][:, None, None, None])


def build_transformers_model(arch: str, size: Size, vocabulary: int) -> ModelWithLoss:
    """Build BART or GPT-2 with its loss. With right padding, GPT-2 needs no padding mask."""
    if arch == "enc-dec":
        shape = {
            "layers": size.depth // 2,
            "attention_heads": size.heads,
            "ffn_dim": 4 * size.width,
        }
        config = transformers.BartConfig(
            vocab_size=vocabulary,
            d_model=size.width,
            activation_function="relu",
            dropout=DROPOUT,
            use_cache=False,
            attn_implementation="sdpa",
            **{f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in shape.items()},
        )
        return transformers.BartForConditionalGeneration(
            config
        ), lambda model, x: compute_cross_entropy(
            model(x["source"], x["source_mask"], x["inputs"]).logits, x
        )
    config = transformers.GPT2Config(
        vocab_size=vocabulary,
        n_embd=size.width,
        n_layer=size.depth,
        n_head=size.heads,
        activation_function="relu",
        attn_pdrop=0.0,
        resid_pdrop=DROPOUT,
        bos_token_id=0,
        eos_token_id=1,
        use_cache=False,
        attn_implementation="sdpa",
    )
    return transformers.GPT2LMHeadModel(config), lambda model, x: compute_cross_entropy(
        model(
            x["inputs"], attention_mask=build_prefix_mask(x) if arch == "prefix" else None
        ).logits,
        x,
    )


def build_x_transformers_model(arch: str, size: Size, vocabulary: int) -> ModelWithLoss:
    def build_stack(
        layers_class: type, depth: int, head: bool = True, **options: bool
    ) -> nn.Module:
        layers = layers_class(
            dim=size.width,
            depth=depth,
            heads=size.heads,
            attn_dim_head=size.head_dim,
            attn_flash=True,
            attn_sublayer_dropout=DROPOUT,
            ff_sublayer_dropout=DROPOUT,
            ff_custom_activation=nn.ReLU(),
            ff_no_bias=True,
            verbose=False,
            **options,
        )
        return x_transformers.TransformerWrapper(
            num_tokens=vocabulary,
            max_seq_len=MAX_POSITIONS,
            attn_layers=layers,
            tie_embedding=True,
            emb_dropout=DROPOUT,
            return_only_embed=not head,
        )

    if arch == "decoder-only":
        return build_stack(
            x_transformers.Decoder, size.depth
        ), lambda model, x: compute_cross_entropy(model(x["inputs"]), x)
    if arch == "prefix":
        return build_stack(
            x_transformers.Encoder, size.depth
        ), lambda model, x: compute_cross_entropy(
            model(x["inputs"], attn_mask=build_prefix_mask(x)), x
        )

    class Pair(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = build_stack(x_transformers.Encoder, size.depth // 2, head=False)
            self.decoder = build_stack(x_transformers.Decoder, size.depth // 2, cross_attend=True)
            self.encoder.token_emb = self.decoder.token_emb

        def forward(self, x: Inputs) -> Tensor:
            encoder_hidden_states = self.encoder(x["source"], mask=x["source_mask"])
            return self.decoder(
                x["inputs"], context=encoder_hidden_states, context_mask=x["source_mask"]
            )

    return Pair(), lambda model, x: compute_cross_entropy(model(x), x)


LIBRARIES = {"transformers": build_transformers_model, "x-transformers": build_x_transformers_model}
PEERS = [name + compiled for name in LIBRARIES for compiled in ("", "+compile")]


@dataclass
class PeerTrainer:
    model: ModelWithLoss
    compiled: bool
    device: torch.device
    dynamic: bool = True  # whether batches differ in shape

    def __post_init__(self) -> None:
        self.module, self.loss = self.model
        self.module.to(self.device).train()
        self.weights, self.half = (
            list(self.module.parameters()),
            hardware.has_bf16(self.device.type),
        )
        self.optimizer = torch.optim.AdamW(self.weights, 1e-4, fused=True)
        if self.compiled:
            self.loss = torch.compile(self.loss, dynamic=self.dynamic)

    def forward(self, inputs: Inputs) -> Tensor:
        # As in archlab, without cuDNN's attention, which compiles again for each new shape.
        backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        inputs = {name: x.to(self.device, non_blocking=True) for name, x in inputs.items()}
        with torch.autocast(self.device.type, torch.bfloat16, self.half), sdpa_kernel(backends):
            return self.loss(self.module, inputs)

    def train_step(self, inputs: Inputs) -> None:
        self.forward(inputs).backward()
        nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def measure_throughput(self, batches: list[tuple[Inputs, int]]) -> float:
        """Return tokens per second, repeating the pass until one runs without compilation."""
        while True:
            graph_count = counters["stats"]["unique_graphs"]
            rate = self.time_pass(batches)
            if graph_count == counters["stats"]["unique_graphs"]:
                return rate

    def time_pass(self, batches: list[tuple[Inputs, int]]) -> float:
        """Train once on each of `batches`, and return tokens per second."""
        hardware.synchronize_device(self.device)
        start = time.perf_counter()
        for inputs, _ in batches:
            self.train_step(inputs)
        hardware.synchronize_device(self.device)
        return sum(tokens for _, tokens in batches) / (time.perf_counter() - start)
