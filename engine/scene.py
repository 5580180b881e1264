"""A drawn picture for demos, warm-ups and benchmarks."""

from PIL import Image, ImageDraw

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
