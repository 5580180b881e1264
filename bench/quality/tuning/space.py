"""The candidates that are searched by default, and what a candidate costs."""

from contrafuse.methods import GatedTPCD
from contrafuse.methods.plan import Context
from contrafuse.methods.registry import AnyMethod, named

from ..arms import Arm, distinct, swept

# These ranges are ours. They count in a model of 32 layers, and are scaled to the model's depth.
_LAYERS = {"early": (5, 14), "earliest": (2, 12)}

# Each row is a method and its axes, written as for --sweep. Among equal costs, earlier rows are tried first.
_SPACE = [
    "devils alpha=0.8,0.6,1.0 layers={early}",
    "devils alpha=0.5,0.6,0.4,0.7",
    "combined edit.alpha=0.8,0.6 edit.layers={early} contrast=brief",
    "pai alpha=0 beta=0 boost=0.3,0.4,0.5",
    "devils alpha=0.5,0.8 layers={earliest}",
    "pai boost=0.2,0.4",
    "combined contrast=tpcd contrast.alpha=0.5,2",
    "combined edit.alpha=0.6 edit.layers={early} contrast=tpcd contrast.alpha=1",
    "combined contrast=pai contrast.boost=0 contrast.alpha=0.3",
    "combined edit=pai edit.alpha=0 edit.beta=0 edit.boost=0.3 contrast=tpcd contrast.alpha=1",
    "tpcd beta=0.1,0",
    "combined contrast=htdc",
    "combined contrast=vcd",
    "deco alpha=0.2,0.6",
    "dola",
    "htdc",
    "vcd",
]


def default_candidates(depth: int) -> list[Arm]:
    layers = {
        name: str(list(range(round(first * depth / 32), round(end * depth / 32)))).replace(" ", "")
        for name, (first, end) in _LAYERS.items()
    }
    rows = (row.format(**layers).split() for row in _SPACE)
    return distinct(arm for name, *axes in rows for arm in swept(name, named(name), axes))


def relative_cost(method: AnyMethod, depth: int) -> float:
    """Guesses a caption's cost in plain captions. Candidates share their passes, so none is timed alone."""
    if isinstance(method, GatedTPCD):
        return sum(relative_cost(stream, depth) for stream in method.streams().values())
    plan = method.plan(Context(depth))
    branches = plan.variants[1:]
    images = sum(bool(branch.image or branch.pixels) for branch in branches)
    return 1 + len(branches) + images / 2 + len(plan.layers) / 5
