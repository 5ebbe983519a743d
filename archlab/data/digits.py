"""Digit images that need no download: rendered strips, and scikit-learn's dataset."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from archlab.data.generated import GeneratedSource
from archlab.data.images import ImageRow
from archlab.data.keys import check_value
from archlab.data.pixels import Image
from archlab.data.sources import SPLITS, ImageSource
from archlab.errors import import_optional

HEIGHT, WIDTH, DIGIT_WIDTH = 16, 64, 10  # strip size and digit width, in pixels
GLYPH_VARIANTS = 400  # renderings of each digit, per split
# Each digit is a polyline through points xy on a 5 by 9 grid, with the origin at the top left.
STROKES = (
    "10 30 42 46 38 18 06 02 10",
    "12 20 28",
    "02 10 30 42 43 08 48",
    "01 20 41 42 24 45 47 28 07",
    "38 30 05 45",
    "40 00 04 23 44 47 28 08",
    "30 12 05 07 28 47 45 24 05",
    "00 40 18",
    "20 41 42 06 07 28 47 46 02 01 20",
    "43 24 03 01 20 41 43 36 18",
)


def render_glyphs(stroke: str, rng: np.random.Generator, count: int) -> np.ndarray:
    """Render `count` variants of `stroke`, as intensities in [0, 1].

    The result has shape [count, HEIGHT, DIGIT_WIDTH]. Shape, size, slant, vertical offset and
    stroke width are random.
    """
    x, y = np.array([[int(c) for c in point] for point in stroke.split()]).T

    def sample_uniform(low: float, high: float) -> np.ndarray:
        return rng.uniform(low, high, (count, 1))

    y = (y - 4 + rng.normal(0, 0.25, (count, len(y)))) * sample_uniform(1.1, 1.4)
    x = (x - 2 + rng.normal(0, 0.2, y.shape)) * sample_uniform(1.1, 1.5)
    x = x + y * sample_uniform(-0.2, 0.2)
    points = (
        x
        + DIGIT_WIDTH / 2
        + sample_uniform(-0.5, 0.5)
        + 1j * (y + HEIGHT / 2 + sample_uniform(-1.5, 1.5))
    )
    pixel_centres = np.arange(DIGIT_WIDTH) + 0.5 + 1j * (np.arange(HEIGHT)[:, None] + 0.5)
    pixels = pixel_centres.reshape(-1, 1, 1)
    offsets, segments = pixels - points[:, :-1], np.diff(points)
    distance = np.abs(offsets - (offsets / segments).real.clip(0, 1) * segments).min(-1)
    return (sample_uniform(1.0, 1.4) - distance.T).clip(0, 1).reshape(count, HEIGHT, DIGIT_WIDTH)


@dataclass(frozen=True, kw_only=True)
class DigitStrips(ImageSource, GeneratedSource):
    """Digits at random offsets on a noisy strip. No two splits share a rendered glyph."""

    noise: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_value("data.noise", self.noise, 0 <= self.noise <= 1, "from 0 to 1")
        for split in ("train", "test"):
            max_digits, bounds = WIDTH // DIGIT_WIDTH, self.get_length_range(split)
            check_value(
                f"data.{split}_lengths",
                [*bounds],
                bounds[1] <= max_digits,
                f"at most {max_digits} digits",
            )

    def has(self, split: str) -> bool:
        return True

    def iterate_images(self, split: str) -> Iterator[ImageRow]:
        rng, is_training = np.random.default_rng(SPLITS.index(split)), split == "train"
        count = self.train_examples if is_training else self.test_examples
        min_length, max_length = self.get_length_range("test" if split == "test" else "train")
        variant_count = min(GLYPH_VARIANTS, count)
        glyphs = [render_glyphs(stroke, rng, variant_count) for stroke in STROKES]
        for number in range(1, count + 1):
            digits = rng.integers(10, size=rng.integers(min_length, max_length + 1))
            gaps = np.sort(rng.integers(WIDTH - DIGIT_WIDTH * len(digits) + 1, size=len(digits)))
            intensity = np.zeros((HEIGHT, WIDTH))
            for n, variant in enumerate(rng.integers(variant_count, size=len(digits))):
                x_offset = gaps[n] + n * DIGIT_WIDTH
                intensity[:, x_offset : x_offset + DIGIT_WIDTH] = glyphs[digits[n]][variant]
            strip = intensity * rng.uniform(0.6, 1) + rng.normal(0, self.noise, intensity.shape)
            image = Image.fromarray((strip.clip(0, 1) * 255).round().astype(np.uint8))
            name = f"{split} strip {number}"
            yield ImageRow(name, name, image, ["".join(map(str, digits))])


@dataclass(frozen=True, kw_only=True)
class Digits(ImageSource):
    """scikit-learn's 1,797 handwritten digits of 8 by 8 pixels (Alpaydin and Kaynak 1998).

    The test split is a fixed fifth of them, independent of the seed.
    """

    def has(self, split: str) -> bool:
        return split != "val"

    def iterate_images(self, split: str) -> Iterator[ImageRow]:
        digits = import_optional("sklearn.datasets", "vision").load_digits()
        test_mask = np.random.default_rng(0).permutation(len(digits.target)) % 5 == 0
        for n in np.flatnonzero(test_mask == (split == "test")):
            image = Image.fromarray((digits.images[n] * 255 / 16).round().astype(np.uint8))
            yield ImageRow(f"digit {n}", f"digit {n}", image, [str(digits.target[n])])
