"""Which decoder layers a method works on."""

from collections.abc import Iterable, Sequence

from ..errors import InputError


def chosen_layers(
    name: str, given: Sequence[int] | None, default: Iterable[int], depth: int
) -> tuple[int, ...]:
    """Returns the given layers, of which negative ones count from the end, or else the default ones."""
    listed = list(default if given is None else given)
    if not listed or not all(type(layer) is int and -depth <= layer < depth for layer in listed):
        raise InputError(f"{name}: layers must list some of the model's {depth} layers, not {listed}")
    return tuple(sorted({layer % depth for layer in listed}))
