"""Measures as sums over images, with 95% intervals."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

RESAMPLES = 4000

Kind = Literal["rate", "ratio", "mean", "count", "value"]
"""A rate is a share of trials, in percent. A ratio is any other percentage. The last two have no interval."""


class Interval(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Tally:
    """A measure whose value is the sum of the images' numerators over the sum of their denominators."""

    kind: Kind
    by_image: dict[str, tuple[float, float]]

    @property
    def sums(self) -> tuple[float, float]:
        return sum(top for top, _ in self.by_image.values()), sum(n for _, n in self.by_image.values())

    @property
    def value(self) -> float | None:
        """None where nothing applies, as precision without a yes."""
        top, bottom = self.sums
        if self.kind == "count":
            return top
        return self._scale * top / bottom if bottom else None

    def estimate(self) -> Interval | None:
        """Wilson's interval for a rate; for a ratio or a mean, one from resampling the images."""
        if (value := self.value) is None:
            return None
        if self.kind == "rate":
            low, high = stats.binomtest(*map(round, self.sums)).proportion_ci(method="wilson")
            return Interval(value, 100 * float(low), 100 * float(high))
        if self.kind in ("count", "value"):
            return Interval(value)
        images = sorted(self.by_image)
        return _resampled(value, len(images), self._over(images))

    def minus(self, other: "Tally") -> Interval | None:
        """Both sides get the same resampled images, so what they agree on adds no width."""
        if self.value is None or other.value is None or self.kind in ("count", "value"):
            return None
        images = sorted(self.by_image.keys() | other.by_image.keys())
        ours, theirs = self._over(images), other._over(images)
        return _resampled(self.value - other.value, len(images), lambda drawn: ours(drawn) - theirs(drawn))

    @property
    def _scale(self) -> int:
        return 100 if self.kind in ("rate", "ratio") else 1

    def _over(self, images: list[str]) -> Callable[[NDArray[Any]], NDArray[Any]]:
        """The value for each row of indices into `images`."""
        tops, bottoms = np.array([self.by_image.get(image, (0, 0)) for image in images], float).T
        return lambda drawn: self._scale * tops[drawn].sum(-1) / bottoms[drawn].sum(-1)


@dataclass(frozen=True)
class Estimated(Tally):
    """A figure that is no sum over images, with an interval that was worked out elsewhere."""

    interval: Interval | None

    def estimate(self) -> Interval | None:
        return self.interval


def tally(kind: Kind, parts: Iterable[tuple[str, float, float]]) -> Tally:
    """From (image, numerator, denominator)."""
    by_image: dict[str, tuple[float, float]] = {}
    for image, top, bottom in parts:
        before = by_image.get(image, (0, 0))
        by_image[image] = before[0] + top, before[1] + bottom
    return Tally(kind, by_image)


def each(kind: Kind, trials: Iterable[tuple[str, float]]) -> Tally:
    """From (image, outcome), for trials of equal weight."""
    return tally(kind, ((image, outcome, 1) for image, outcome in trials))


def single(value: float | None) -> Tally:
    """Wraps a figure that is not a sum over images, and so has no interval."""
    return each("value", [] if value is None else [("", value)])


def _resampled(value: float, count: int, statistic: Callable[[NDArray[Any]], NDArray[Any]]) -> Interval:
    if count < 2:
        return Interval(value)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a draw without a denominator is left out below
        drawn = stats.bootstrap(
            (np.arange(count),),
            lambda indices, axis: statistic(indices),
            n_resamples=RESAMPLES,
            batch=500,
            vectorized=True,
            method="percentile",
            rng=np.random.default_rng(0),
        ).bootstrap_distribution
    low, high = np.percentile(drawn[np.isfinite(drawn)], [2.5, 97.5])
    return Interval(value, float(low), float(high))
