"""Decodes an image, in any form that a row holds it in, to RGB pixels as a person would see them."""

import base64
import functools
import http.client
import io
import re
import reprlib
import urllib.request
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from jaxrl.data.rows import Row
from jaxrl.data.vision.lazy import LazyImage
from jaxrl.errors import DataError

MAX_IMAGE_PIXELS = 128_000_000
MAX_DOWNLOAD_BYTES = 256 * 1024**2
MAX_ASPECT_RATIO = 200
# Pillow reads some others by starting programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
# It warns from 89 million pixels on, which is within the limit here.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableError(DataError):
    """An error for which `vision.skip_unreadable` skips the row."""

    def __init__(self, problem: str):
        super().__init__(f"{problem}. Mend it, or set vision.skip_unreadable: true to skip such rows.")
        self.problem = problem


def open_image(source: Any, row: Row, *, fetch_urls: bool) -> Image.Image:
    """Decodes `source`: a path, a URL, bytes, a PIL image, or a dict of `bytes` and `path` as in Parquet."""
    if isinstance(source, LazyImage):  # It stays undecoded, and so small.
        return source.decode()
    name, source = _resolve(source, row.folder)
    if isinstance(source, str) and not (fetch_urls or source.startswith("data:")):
        raise DataError(f"{row.place} has the image {name}. Set vision.fetch_urls: true to have it downloaded.")
    if not isinstance(source, str | Path | bytes | Image.Image):
        raise DataError(f"{row.place} has {reprlib.repr(source)} for an image; it should be a path, or its bytes.")
    try:
        if isinstance(source, Image.Image):
            return _to_rgb(source, may_modify=False)
        if isinstance(source, str):
            source = _download(source)
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(file, formats=_FORMATS) as image:
            return _to_rgb(image, may_modify=True)
    except Image.UnidentifiedImageError:
        reason = f"it is not an image in {', '.join(_FORMATS)}"
    except Image.DecompressionBombError:
        reason = f"it has more than {MAX_IMAGE_PIXELS:,} pixels"
    except (OSError, ValueError, SyntaxError, EOFError, http.client.HTTPException) as error:
        reason = getattr(error, "strerror", None) or str(error)
    raise UnreadableError(f"{row.place}: cannot use the image {name}: {reason}")


def base64_jpeg(image: Image.Image) -> str:
    """Encodes an image for a server. Colours keep their full resolution, which thin lines and small print need."""
    image = image.decode() if isinstance(image, LazyImage) else image
    file = io.BytesIO()
    image.save(file, "JPEG", quality=95, subsampling=0)
    return base64.b64encode(file.getvalue()).decode()


def _resolve(source: Any, folder: Path) -> tuple[str, Any]:
    """Returns what to call the image, and the image as a `Path`, a URL, or whatever else it is."""
    if isinstance(source, dict) and source.get("bytes"):
        return str(source.get("path") or "given as bytes"), source["bytes"]
    if isinstance(source, dict):
        source = next((source[key] for key in ("path", "url", "image") if source.get(key)), source)
    if isinstance(source, str) and re.match(r"\s*(https?://|data:)", source, re.I):
        # A query may hold a signature, and a data URL the whole image.
        return re.split(r"[?,]", source.strip())[0], source.strip()
    if isinstance(source, str | Path):
        file = folder / Path(str(source).strip().removeprefix("file://").replace("\\", "/")).expanduser()
        return str(file), file
    return "given as bytes" if isinstance(source, bytes) else "given in memory", source


# A step reads an image once for its size, once for the tower and once for the rewards.
@functools.lru_cache(maxsize=256)
def _download(url: str) -> bytes:
    with urllib.request.urlopen(url, timeout=60) as response:
        content = response.read(MAX_DOWNLOAD_BYTES + 1)
    if len(content) > MAX_DOWNLOAD_BYTES:
        raise ValueError(f"it has more than {MAX_DOWNLOAD_BYTES:,} bytes")
    return content


def _to_rgb(image: Image.Image, *, may_modify: bool) -> Image.Image:
    """Returns the image upright and in RGB, with white behind any transparency."""
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(f"one side is more than {MAX_ASPECT_RATIO} times the other")
    if may_modify:  # That saves a copy.
        ImageOps.exif_transpose(image, in_place=True)
    else:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_to_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_eight_bits(greys: np.ndarray) -> np.ndarray:
    """Scales wide grey values to 0 to 255, where `convert` would clip them.

    Types wider than 16 bits declare no range, so the brightest pixel has to tell it.
    """
    is_16_bit = greys.itemsize == 2
    greys = np.nan_to_num(greys).clip(0, 0xFFFF)
    if is_16_bit or greys.max() >= 256:
        return (greys // 256).astype(np.uint8)
    is_fraction = greys.dtype.kind == "f" and greys.max() <= 1
    return (np.rint(greys * 255) if is_fraction else greys).astype(np.uint8)
