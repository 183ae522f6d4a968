"""Anti-aliased 2D drawing in environment coordinates, with the y axis upwards."""

import functools
import math
from collections.abc import Sequence
from typing import Any, SupportsFloat

import numpy as np
from PIL import Image, ImageDraw, ImageFont

# Pillow does not anti-alias, so the image is drawn at this scale and then reduced.
_SUPERSAMPLING = 3
_load_font = functools.cache(ImageFont.load_default)

Point = Sequence[Any] | np.ndarray


class Canvas:
    """An image addressed in environment coordinates.

    Line widths and font sizes are in pixels; all other lengths are in environment
    units. Colours are Pillow colour strings.

    Args:
        box: The visible region: (west, east, south, north).
        pixels_per_unit: The output resolution.
        colour: The background colour.
    """

    def __init__(self, box: Sequence[Any], pixels_per_unit: int, colour: str) -> None:
        self._west, east, south, self._north = box
        self._scale = pixels_per_unit * _SUPERSAMPLING
        self._image = Image.new("RGB", self._to_pixels((east, south)), colour)
        self._draw = ImageDraw.Draw(self._image, "RGBA")

    def draw_box(self, box: Sequence[Any], fill: str) -> None:
        """Fill the rectangle `box`: (west, east, south, north)."""
        west, east, south, north = box
        self._draw.rectangle(
            [self._to_pixels((west, north)), self._to_pixels((east, south))], fill
        )

    def draw_circle(
        self,
        centre: Point,
        radius: SupportsFloat,
        fill: str | None,
        outline: str | None = None,
    ) -> None:
        """Draw a circle. A `fill` or `outline` of None is not drawn."""
        pixel_radius = float(radius) * self._scale
        self._draw.circle(
            self._to_pixels(centre),
            pixel_radius,
            fill,
            outline,
            round(1.4 * _SUPERSAMPLING),
        )

    def draw_line(
        self, start: Point, end: Point, colour: str, width: float = 1.5
    ) -> None:
        """Draw a segment, `width` pixels wide."""
        self._draw.line(
            [self._to_pixels(start), self._to_pixels(end)],
            colour,
            round(width * _SUPERSAMPLING),
        )

    def draw_arrow(
        self, start: Point, end: Point, colour: str, end_margin: float
    ) -> None:
        """Draw an arrow from `start` whose tip is `end_margin` before `end`."""
        length = math.dist(start, end)
        if length <= end_margin:
            return
        direction = complex(*end) - complex(*start)
        tip = complex(*end) - direction * end_margin / length
        self.draw_line(start, (tip.real, tip.imag), colour, 2)
        head_vector = direction / length * 11 * _SUPERSAMPLING / self._scale
        corners = [
            tip + head_vector * offset for offset in (0.2, -1 + 0.45j, -1 - 0.45j)
        ]
        self._draw.polygon([self._to_pixels((z.real, z.imag)) for z in corners], colour)

    def draw_text(
        self, position: Point, text: str, colour: str, size: int, anchor: str = "mm"
    ) -> None:
        """Draw `text` at `position`, aligned by Pillow's `anchor` code."""
        self._draw.text(
            self._to_pixels(position),
            text,
            colour,
            _load_font(size * _SUPERSAMPLING),
            anchor,
        )

    def to_image(self) -> Image.Image:
        """Return the image at the output resolution."""
        return self._image.reduce(_SUPERSAMPLING)

    def _to_pixels(self, point: Point) -> tuple[int, int]:
        x, y = float(point[0]) - self._west, self._north - float(point[1])
        return round(x * self._scale), round(y * self._scale)
