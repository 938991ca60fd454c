"""Draws a video frame's time in its corner, which is where ERNIE 4.5 VL reads it."""

import io

from PIL import Image, ImageDraw, ImageFont


def stamped(frame: Image.Image, seconds: float, font: bytes) -> Image.Image:
    """Returns a copy with the caption, black with a white outline, and a tenth as high as the shorter side."""
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(int(minutes), 60)
    size = max(min(frame.size) // 10, 1)
    frame = frame.copy()
    ImageDraw.Draw(frame).text(
        (0, 0),
        f"time: {hours:02}:{minutes:02}:{seconds:05.2f}",
        font=ImageFont.truetype(io.BytesIO(font), size),
        fill="black",
        stroke_width=size // 10,
        stroke_fill="white",
    )
    return frame
