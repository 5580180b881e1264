"""Images and conversations to ask about."""

import random

from PIL import Image, ImageDraw


def picture(seed=0, size=(48, 32)):
    """Coloured shapes on a coloured ground. `size` is (width, height), or one number for a square."""
    width, height = (size, size) if isinstance(size, int) else size
    rng = random.Random(seed)
    image = Image.new("RGB", (width, height), tuple(rng.randbytes(3)))
    draw = ImageDraw.Draw(image)
    for shape in (draw.rectangle, draw.ellipse) * 5:
        left, right = sorted(rng.randrange(width) for _ in range(2))
        top, bottom = sorted(rng.randrange(height) for _ in range(2))
        shape((left, top, right, bottom), fill=tuple(rng.randbytes(3)))
    return image


def conversation(text, *images):
    """One user turn: the images, then the text."""
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
