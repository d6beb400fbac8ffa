"""The outer elements of an SVG chart. We draw charts ourselves, so that workers need no plotting library."""

from __future__ import annotations

from collections.abc import Iterable

BLUE, ORANGE = "#0072b2", "#d55e00"


def svg_document(title: str, width: int, height: int, elements: Iterable[str]) -> str:
    size, font = f'width="{width}" height="{height}"', 'font-family="sans-serif" font-size="12"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening, f"<title>{title}</title>", background, *elements, "</svg>\n"])
