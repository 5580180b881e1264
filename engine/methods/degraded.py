"""Contrast with a blank or a blurred image."""

from dataclasses import dataclass

from PIL import Image, ImageFilter

from .parameters import Share, Weight
from .plan import Context, Contrast, Method, Plan, Variant


@dataclass(frozen=True)
class Solid:
    """Paints an image in one grey. It ignores the content, so it also works without the original."""

    level: int

    def __call__(self, image: Image.Image) -> Image.Image:
        return Image.new("RGB", image.size, (self.level,) * 3)


@dataclass(frozen=True)
class Blank(Method):
    name = "blank"
    alpha: Weight = 1.0
    beta: Share = 0.1

    def plan(self, context: Context) -> Plan:
        return Plan((Contrast(Variant("blank", image=Solid(128)), self.alpha),), beta=self.beta)


@dataclass(frozen=True)
class Blur(Method):
    name = "blur"
    alpha: Weight = 1.0
    beta: Share = 0.1
    radius: Share = 0.02
    """The Gaussian's σ, as a share of the image's longer side."""

    def plan(self, context: Context) -> Plan:
        return Plan((Contrast(Variant("blurred", image=self._blur), self.alpha),), beta=self.beta)

    def _blur(self, image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur(self.radius * max(image.size)))
