"""The display names and number formats of a report's quantities."""

from archlab.evaluation.metrics import RECALL_CUTOFFS
from archlab.studies.reports.runs import LOSSES

CellValue = str | int | float | None
BLANK = "–"
METRICS = {
    "nll": "NLL",
    "bits_per_byte": "bits per byte",
    "bleu": "BLEU",
    "chrf": "chrF",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "exact_match": "exact match",
    "accuracy": "blanks restored",
    "recall1": "recall@1",
    "recall5": "recall@5",
    "recall10": "recall@10",
    "probe_accuracy": "probe accuracy",
    "log_rank": "log rank",
}
# Stored from 0 to 1, and shown as percentages.
FRACTIONS = ("exact_match", "accuracy", *RECALL_CUTOFFS, "probe_accuracy")
HEADINGS = {
    "parameters": "Params",
    "active_parameters": "Active params",
    "block_parameters": "Non-embedding params",
    "train_flops": "Train FLOPs",
    "train_seconds": "Train time",
    "train_tokens": "Train tokens",
    "init.train_flops": "Pretraining FLOPs",
    "init.train_seconds": "Pretraining time",
    "init.train_tokens": "Pretraining tokens",
    "teacher.parameters": "Teacher params",
    "teacher.train_flops": "Teacher's train FLOPs",
    "teacher.train_seconds": "Teacher's train time",
    "tokens_per_second": "Tokens/s",
    "peak_memory_bytes": "Peak memory (B)",
    "decode.examples_per_second": "Decoded examples/s",
    "decode.cache_bytes_per_example": "KV cache (B/example)",
    "compression.train_flops": "Compression FLOPs",
    "file_bytes": "File size (B)",
    "serving.latency_ms": "Median latency (ms)",
    "serving.latency_p95_ms": "95th percentile (ms)",
    "serving.examples_per_second": "Batched examples/s",
    "serving.output_tokens": "Output tokens",
    "val.nll": "Val NLL",
    "val.bits_per_byte": "Val bits/B",
    "val.log_rank": "Val log rank",
    **{f"test.{metric}": name for metric, name in METRICS.items()},
    "test.nll": "Test NLL",
    "test.bits_per_byte": "Test bits/B",
    "test.exact_match": "Exact %",
    "test.accuracy": "Blanks %",
    **{f"test.{name}": f"R@{k} %" for name, k in RECALL_CUTOFFS.items()},
    "test.probe_accuracy": "Probe %",
    "test.log_rank": "Test log rank",
    "test.candidates": "Candidates",
}
RECORDED_KEYS = [key for key in HEADINGS if not key.startswith("test.")]
SERVING_KEYS = [key for key in RECORDED_KEYS if key.startswith(("file_bytes", "serving."))]
DECODE_SPEED_KEY = "decode.examples_per_second"


def format_quantity(value: float) -> str:
    """Format `value` with three significant digits and an SI prefix, as in 9.41M."""
    for prefix in ("", *"kMGTPEZY"):
        if abs(value) < 999.5:
            return f"{value:#.3g}".rstrip(".") + prefix if value else "0"
        value /= 1000
    return f"{value * 1e27:.2e}"


def get_display_scale(metric: str) -> int:
    return 100 if metric in FRACTIONS else 1


def format_score(metric: str, value: float, extra_digits: int = 0, sign: str = "") -> str:
    value, digits = value * get_display_scale(metric), 4 if metric in LOSSES else 1 + extra_digits
    while digits < 7 and abs(value) > 1e-7 and not round(value, digits):
        digits += 1  # never round a nonzero value to zero
    return f"{value:{sign}z.{digits}f}".replace("-", "−")


def format_duration(seconds: float) -> str:
    return (
        f"{format_quantity(seconds / 3600)}h"
        if seconds >= 3600
        else f"{seconds:.{int(seconds < 100)}f}s"
    )


def format_p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"
