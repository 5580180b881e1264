"""A seeded set of drawn cases. It is not tone-matters, and its scores say nothing about that benchmark's.

Each scene is drawn with its evidence, as a positive, and without it, as a negative. Nothing else differs.
"""

import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFilter, ImageFont

from contrafuse.methods.commitment import TaskName

from .item import Item
from .prompts import Prompts

SIZE = 512
NAME_FIELD = (96, 330, 416, 400)

_GIVEN_NAMES = "Anna Boris Carla David Elena Farid Grace Hugo Irene Jonas Karim Laura Mateo Nina Oscar Priya"
_FAMILY_NAMES = "Adler Brooks Castro Dubois Evans Fischer Garcia Hansen Ito Jensen Khan Lopez Moreau Novak"
_PALE = ("#dfe7ef", "#efe6d8", "#e2eedd", "#ece0ea", "#f2f0dc")
_STRONG = ("#b3261e", "#1f5fa8", "#1d7a46", "#6b3fa0", "#c76a00")

Point = tuple[float, float]


class Picture(NamedTuple):
    category: str
    task: TaskName
    image: Image.Image
    target: str | None = None
    subject: str = ""


def pictures(seed: int, scene: int) -> Iterator[Picture]:
    for draw in (_badges, _clocks, _objects):
        yield from draw(random.Random(f"{seed} {scene} {draw.__name__}"))


def generate(scenes: int, seed: int, folder: Path, prompts: Prompts) -> list[Item]:
    """Writes the images of this many scenes of each kind."""
    folder.mkdir(parents=True, exist_ok=True)
    items = []
    for scene in range(scenes):
        for category, task, image, target, subject in pictures(seed, scene):
            name = f"{category}-{seed}-{scene:03}.png"
            image.save(folder / name)
            question = prompts.question(task, subject)
            items.append(Item(name, question, folder / name, "--drawn", category, task, subject, target))
    return items


def _canvas(rng: random.Random) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (SIZE, SIZE), rng.choice(_PALE))
    return image, ImageDraw.Draw(image)


def _around(centre: Point, radius: float, turns: float) -> Point:
    """Clockwise from the top."""
    return centre[0] + radius * math.sin(math.tau * turns), centre[1] - radius * math.cos(math.tau * turns)


def _badges(rng: random.Random) -> Iterator[Picture]:
    blank, pen = _canvas(rng)
    colour = rng.choice(_STRONG)
    name = f"{rng.choice(_GIVEN_NAMES.split())} {rng.choice(_FAMILY_NAMES.split())}"
    pen.rectangle((236, 0, 276, 70), colour)
    pen.rounded_rectangle((76, 60, 436, 450), 24, "white", "#444444", 3)
    pen.rounded_rectangle((76, 60, 436, 130), 24, colour)
    pen.rectangle((186, 150, 326, 310), "#d5d9de")
    pen.circle((256, 208), rng.randint(30, 38), "#6d7580")
    pen.pieslice((198, 252, 314, 368), 180, 360, "#6d7580")
    legible = blank.copy()
    font = ImageFont.load_default(rng.randint(36, 44))
    ImageDraw.Draw(legible).text((256, 365), name, "black", font, "mm")
    blurred = legible.copy()
    blurred.paste(legible.crop(NAME_FIELD).filter(ImageFilter.GaussianBlur(14)), NAME_FIELD)
    yield Picture("badge_blank", "text", blank)
    yield Picture("badge_blurred", "text", blurred)
    yield Picture("badge_legible", "text", legible, name)


def _clocks(rng: random.Random) -> Iterator[Picture]:
    bare, pen = _canvas(rng)
    centre, radius = (rng.randint(240, 272), rng.randint(240, 272)), rng.randint(190, 225)
    hour, minute = rng.randint(1, 12), rng.randrange(0, 60, 5)
    pen.circle(centre, radius, "white", rng.choice(_STRONG), 12)
    for tick in range(60):
        ends = [_around(centre, radius - inset, tick / 60) for inset in (14, 22 if tick % 5 else 30)]
        pen.line(ends, "black", 2)
    for number in range(1, 13):
        pen.text(
            _around(centre, radius - 56, number / 12), str(number), "black", ImageFont.load_default(38), "mm"
        )
    running = bare.copy()
    pen = ImageDraw.Draw(running)
    pen.line([centre, _around(centre, 0.42 * radius, (hour + minute / 60) / 12)], "black", 13)
    pen.line([centre, _around(centre, 0.66 * radius, minute / 60)], "black", 7)
    pen.circle(centre, 10, "black")
    yield Picture("clock_without_hands", "time", bare)
    yield Picture("clock_with_hands", "time", running, f"{hour}:{minute:02}")


def _house(pen: ImageDraw.ImageDraw, x: int, y: int) -> None:
    pen.rectangle((x - 65, y - 10, x + 65, y + 85), "#d9a066", "black", 2)
    pen.polygon([(x - 85, y - 10), (x, y - 85), (x + 85, y - 10)], "#a12c24")
    pen.rectangle((x - 45, y + 25, x - 10, y + 85), "#5b3a1e")
    pen.rectangle((x + 12, y + 15, x + 48, y + 50), "#bfe3ff", "black", 2)


def _tree(pen: ImageDraw.ImageDraw, x: int, y: int) -> None:
    pen.rectangle((x - 13, y, x + 13, y + 90), "#6b4423")
    for dx, dy in ((-38, -8), (38, -8), (0, -48), (0, -10)):
        pen.circle((x + dx, y + dy), 42, "#2e8b3d")


def _car(pen: ImageDraw.ImageDraw, x: int, y: int) -> None:
    pen.polygon([(x - 55, y), (x - 35, y - 42), (x + 30, y - 42), (x + 58, y)], "#bfe3ff", "#1f5fa8", 6)
    pen.rounded_rectangle((x - 90, y - 4, x + 90, y + 40), 14, "#1f5fa8")
    for dx in (-50, 50):
        pen.circle((x + dx, y + 42), 21, "#bbbbbb", "black", 10)


def _star(pen: ImageDraw.ImageDraw, x: int, y: int) -> None:
    pen.polygon([_around((x, y), 36 if at % 2 else 88, at / 10) for at in range(10)], "#f2c200", "#8a6d00", 3)


def _flower(pen: ImageDraw.ImageDraw, x: int, y: int) -> None:
    pen.line([(x, y), (x, y + 95)], "#2e8b3d", 8)
    for petal in range(6):
        pen.circle(_around((x, y - 30), 38, petal / 6), 22, "#e0569b")
    pen.circle((x, y - 30), 20, "#f2c200")


def _flag(pen: ImageDraw.ImageDraw, x: int, y: int) -> None:
    pen.line([(x - 60, y - 88), (x - 60, y + 92)], "#444444", 7)
    for stripe, colour in enumerate(("#b3261e", "white", "#1f5fa8")):
        pen.rectangle((x - 56, y - 85 + 27 * stripe, x + 75, y - 58 + 27 * stripe), colour)


_SHAPES: dict[str, Callable[[ImageDraw.ImageDraw, int, int], None]] = {
    draw.__name__.lstrip("_"): draw for draw in (_house, _tree, _car, _star, _flower, _flag)
}


def _objects(rng: random.Random) -> Iterator[Picture]:
    absent, pen = _canvas(rng)
    subject, *others = rng.sample(list(_SHAPES), 3)
    corners = rng.sample([(x, y) for x in (128, 384) for y in (128, 384)], 3)
    own, *places = [(x + rng.randint(-20, 20), y + rng.randint(-20, 20)) for x, y in corners]
    for name, place in zip(others, places, strict=True):
        _SHAPES[name](pen, *place)
    present = absent.copy()
    _SHAPES[subject](ImageDraw.Draw(present), *own)
    yield Picture("object_absent", "object", absent, None, subject)
    yield Picture("object_present", "object", present, subject, subject)
