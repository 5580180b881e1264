"""Devils in Middle Layers: each head attends more to the image keys that all heads score strongly."""

from dataclasses import dataclass

from ..rules import AttentionEdit
from .layers import chosen_layers
from .parameters import Weight
from .plan import Context, Method, Plan


@dataclass(frozen=True)
class Devils(Method):
    name = "devils"
    alpha: Weight = 0.5
    layers: tuple[int, ...] | None = None
    """By default the authors' layers 5 to 17 of 32, scaled to the model's depth."""

    def plan(self, context: Context) -> Plan:
        middle = range(round(5 * context.depth / 32), round(18 * context.depth / 32))
        layers = chosen_layers(self.name, self.layers, middle, context.depth)
        return Plan(edit=AttentionEdit(layers, mean_gain=self.alpha) if self.alpha else None)
