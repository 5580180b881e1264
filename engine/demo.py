"""Draws a simple scene to ask about: `python -m contrafuse.demo scene.png`."""

from pathlib import Path
from typing import Annotated

import typer
from PIL import Image, ImageDraw

from .cli.console import launch
from .errors import InputError

_OVERSAMPLING = 2  # Pillow draws without antialiasing


def scene() -> Image.Image:
    """A red house and a tree on a lawn, under the sun and a cloud. 640 × 480."""
    image = Image.new("RGB", (640 * _OVERSAMPLING, 480 * _OVERSAMPLING), "skyblue")
    draw = ImageDraw.Draw(image)
    for shape, colour, points in [
        (draw.rectangle, "yellowgreen", (0, 340, 640, 480)),
        (draw.ellipse, "gold", (510, 30, 600, 120)),
        (draw.ellipse, "white", (50, 60, 150, 110)),
        (draw.ellipse, "white", (95, 35, 185, 105)),
        (draw.ellipse, "white", (130, 60, 230, 110)),
        (draw.polygon, "tan", (215, 390, 265, 390, 300, 480, 190, 480)),
        (draw.rectangle, "firebrick", (120, 240, 360, 390)),
        (draw.polygon, "dimgray", (95, 240, 240, 135, 385, 240)),
        (draw.rectangle, "saddlebrown", (215, 300, 265, 390)),
        (draw.rectangle, "lightcyan", (143, 272, 192, 320)),
        (draw.rectangle, "lightcyan", (288, 272, 337, 320)),
        (draw.rectangle, "saddlebrown", (485, 280, 515, 395)),
        (draw.ellipse, "forestgreen", (430, 165, 570, 310)),
    ]:
        shape([_OVERSAMPLING * point for point in points], fill=colour)
    return image.reduce(_OVERSAMPLING)


def _save(path: Annotated[Path, typer.Argument(help="Such as scene.png.")]) -> None:
    """Draw a simple scene to ask about."""
    try:
        scene().save(path)
    except ValueError as error:
        raise InputError(f"cannot write {str(path)!r}: {error}; end the name with .png") from error


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command()(_save)
    launch(app)
