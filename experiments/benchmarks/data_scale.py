"""Time and private memory of preparing parallel text, cold and from the cache (Linux only).

python experiments/benchmarks/data_scale.py [PAIRS...]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

STARTUP_SCRIPT = """
import sys
from archlab.data.corpus import prepare_corpus
from archlab.data.objectives.seq2seq import Seq2Seq
from archlab.data.samplers import StepBatchSampler
from archlab.data.sources import Parallel
from archlab.data.tokenizer import Bpe

corpus = prepare_corpus(Parallel(train=sys.argv[1], source="in", target="out"), Bpe(), Seq2Seq())
StepBatchSampler(corpus.train, seed=0, examples=128).get_batch(1_000_000)
"""


def write_corpus(stem: Path, pair_count: int) -> int:
    """Write lines of 4 to 12 words, Zipf-sampled from 50,000 random ones. Return the byte count."""
    rng = np.random.default_rng(0)
    letters = rng.integers(ord("a"), ord("z") + 1, (50_000, 8), np.uint8)
    words = np.array([row[: rng.integers(2, 9)].tobytes().decode() for row in letters], object)
    frequencies = 1 / np.arange(1, len(words) + 1)
    byte_count = 0
    for suffix in (".in", ".out"):
        with stem.with_suffix(suffix).open("w") as file:
            for offset in range(0, pair_count, 100_000):
                count = min(100_000, pair_count - offset)
                lines = rng.choice(words, (count, 12), p=frequencies / frequencies.sum()).tolist()
                for line, length in zip(lines, rng.integers(4, 13, count), strict=True):
                    byte_count += file.write(" ".join(line[:length]) + "\n")
    return byte_count


def measure_startup(stem: Path) -> tuple[float, float]:
    """Return the seconds from process start to a late batch, and peak anonymous memory in MB."""
    start_time, peak_kib = time.perf_counter(), 0
    environment = os.environ | {"ARCHLAB_CACHE": str(stem.parent / "cache")}
    process = subprocess.Popen([sys.executable, "-c", STARTUP_SCRIPT, stem], env=environment)
    while process.poll() is None:
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("RssAnon"):
                peak_kib = max(peak_kib, int(line.split()[1]))
        time.sleep(0.01)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - start_time, peak_kib * 1024 / 1e6


if __name__ == "__main__":
    print("| Pairs | Text, MB | First start, s | Private, MB | Second start, s | Private, MB |")
    print("| ---: " * 6 + "|")
    for pairs in map(int, sys.argv[1:] or (300_000, 3_000_000)):
        with tempfile.TemporaryDirectory() as temporary_directory:
            stem = Path(temporary_directory) / "train"
            size = write_corpus(stem, pairs) / 1e6
            runs = (
                f"{seconds:.1f} | {mb:.0f}"
                for seconds, mb in (measure_startup(stem), measure_startup(stem))
            )
            print(f"| {pairs:,} | {size:.0f} | {' | '.join(runs)} |", flush=True)
