"""Takes images out of `data:` URLs. Only bytes go on from here, so a request can name no file and no address."""

import base64
import io
import re

from PIL import Image

from jaxrl.serving.backend import RequestError

MAX_REQUEST_PIXELS = 64_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)


class ImageReader:
    """Reads the images of one request, and limits their pixels before any is decoded."""

    def __init__(self) -> None:
        self._pixels = 0

    def read(self, url: str, param: str) -> bytes:
        header = _DATA_URL.match(url)
        if not header:
            raise RequestError(
                f"{param} should be such as data:image/png;base64,... This server reads no files and fetches no URLs.",
                param=param,
            )
        try:
            content = base64.b64decode(url[header.end() :])
            with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
                self._pixels += image.width * image.height
        except Image.DecompressionBombError:
            self._pixels += MAX_REQUEST_PIXELS + 1
        except (OSError, ValueError, SyntaxError, EOFError):
            raise RequestError(
                f"{param} is not the base64 of an image in {', '.join(_FORMATS)}.", param=param
            ) from None
        if self._pixels > MAX_REQUEST_PIXELS:
            raise RequestError(
                f"The images have more than {MAX_REQUEST_PIXELS:,} pixels in all. Scale them down.", param=param
            )
        return content
