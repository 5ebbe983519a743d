"""Decode an image, apply its EXIF orientation and resize it for a model."""

import hashlib
import io
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

import numpy as np

from archlab.batch import ImageSpec
from archlab.data.files import path_exists
from archlab.errors import InvalidInputError, import_optional

if TYPE_CHECKING:
    from PIL import Image, ImageOps
else:
    Image, ImageOps = (
        import_optional("PIL.Image", "vision"),
        import_optional("PIL.ImageOps", "vision"),
    )

MAX_PIXELS = 80_000_000
# Pillow supports more formats, but runs an external program for some.
FORMATS = "PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM"
URL_PATTERN = re.compile(r"\w[\w+.-]+://|data:", re.IGNORECASE)


def resolve_image_path(image: Any, location: str, directory: Path) -> Any:
    """Resolve a path in `image` relative to `directory`. Return other values unchanged."""
    if not isinstance(image, str | Path):
        return image
    if not (name := str(image).strip().replace("\\", "/")):
        raise InvalidInputError(f"{location}: expected an image path, but this is blank.")
    if URL_PATTERN.match(name):
        raise InvalidInputError(
            f"{location}: {name!r:.80} is a URL, and images are never fetched. "
            "Save the image to a file, and give its path."
        )
    with suppress(RuntimeError):  # ~user names an unknown user
        # macOS stores file names in NFD, while most tables use NFC.
        for variant in (name, normalize("NFC", name), normalize("NFD", name)):
            path = directory / Path(variant).expanduser()
            if path_exists(path, f"{location}: ") and path.is_file():
                return path
    raise InvalidInputError(
        f"{location}: there is no image file {str((directory / name).absolute())!r:.300}."
    )


def load_image(image: Any, location: str) -> Image.Image:
    """Load a path, bytes or PIL image as oriented 8-bit RGB, composited on white."""
    if not isinstance(image, Path | bytes | Image.Image):
        hint = " PIL.Image.fromarray takes an array." * isinstance(image, np.ndarray)
        raise InvalidInputError(
            f"{location}: an image or its path is needed, not {type(image).__name__}.{hint}"
        )
    name = image if isinstance(image, Path) else "the image"
    try:
        if isinstance(image, Image.Image):
            return _convert_to_rgb(image)
        Image.init()
        formats = [image_format for image_format in FORMATS if image_format in Image.OPEN]
        stream = io.BytesIO(image) if isinstance(image, bytes) else image
        with Image.open(stream, formats=formats) as opened_image:
            return _convert_to_rgb(opened_image)
    except Image.UnidentifiedImageError as error:
        raise InvalidInputError(
            f"{location}: cannot read {name}. It is damaged, or none of {', '.join(FORMATS)}."
        ) from error
    except Image.DecompressionBombError as error:
        raise InvalidInputError(
            f"{location}: {name} is over the limit of {MAX_PIXELS:,} pixels. Scale it down."
        ) from error
    except Exception as error:  # each Pillow decoder raises its own exception types
        raise InvalidInputError(
            f"{location}: cannot read {name}: {str(error).rstrip('.')}."
        ) from error


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:  # known from the header, before any decoding
        raise Image.DecompressionBombError
    if not image.width * image.height:
        raise ValueError("it has no pixels")
    is_32_bit = image.mode == "I" and image.format != "PPM"  # the value range is unspecified
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # Pillow would clip these at 255
        values, max_value = np.asarray(image, np.float32), 1 if image.mode == "F" else 65_535
        if not 0 <= values.min() <= values.max() <= max_value or (
            is_32_bit and 0 < values.max() < 256
        ):
            raise ValueError(
                f"its 32-bit values run from {values.min():g} to {values.max():g}, so white is "
                "unknown. Save it with 8 or 16 bits"
            )
        image = Image.fromarray((values * (255 / max_value)).round().astype(np.uint8))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def resize_image(image: Image.Image, image_spec: ImageSpec) -> np.ndarray:
    """Resize `image` to `image_spec` without cropping. Return uint8 [C, H, W]."""
    image = image.convert("L") if image_spec.channels == 1 else image
    image = image.resize(
        (image_spec.width, image_spec.height), Image.Resampling[image_spec.resample.upper()]
    )
    return np.asarray(image).reshape(image_spec.height, image_spec.width, -1).transpose(2, 0, 1)


def hash_image(image: Image.Image) -> str:
    """Hash the size and pixels of `image`, regardless of file format and model input size."""
    hasher = hashlib.sha256(repr(image.size).encode())
    hasher.update(image.tobytes())
    return hasher.hexdigest()[:32]
