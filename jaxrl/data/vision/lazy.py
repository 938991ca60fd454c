"""Decodes images only when they are used. A photo takes 48 MB, and most rewards never look at it."""

import copy
import threading
from collections.abc import Callable
from typing import Any

from PIL import Image


class LazyImage(Image.Image):
    """An image that becomes a plain `Image` on first use. Until then it lacks the state that every use asks for."""

    def __init__(self, decode: Callable[[], Image.Image]):
        self.decode = decode
        self._decoding = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(_decoded(self), name)

    def __eq__(self, other: object) -> bool:
        return _decoded(self) == _decoded(other)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _decoded(self).__reduce_ex__(protocol)


def _decoded(image: Any) -> Any:
    if isinstance(image, LazyImage):
        with image._decoding:
            if isinstance(image, LazyImage):  # Another thread may have come first.
                vars(image).update(vars(image.decode()) | vars(image))
                image.__class__ = Image.Image  # type: ignore[assignment]
    return image


def copied(value: Any) -> Any:
    """Returns a deep copy for a user's code. An image that recurs in it is copied once, and a lazy one stays lazy."""
    images: dict[int, Image.Image] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, Image.Image):
            if id(item) not in images:
                images[id(item)] = LazyImage(item.decode) if isinstance(item, LazyImage) else item.copy()
            return images[id(item)]
        if type(item) is list:
            return list(map(visit, item))
        if type(item) is dict:
            return {key: visit(inner) for key, inner in item.items()}
        return copy.deepcopy(item)

    return visit(value)
