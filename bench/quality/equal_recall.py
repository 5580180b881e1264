"""Compares a method with plain decoding cut to the same recall, since saying less lowers CHAIR too."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .captions import Caption
from .intervals import RESAMPLES, Interval


@dataclass(frozen=True)
class Draws:
    """A figure on the images as they are, and then on each resample of them."""

    values: NDArray[np.float64]

    @property
    def value(self) -> float:
        return float(self.values[0])

    def percentile(self, percent: float) -> float:
        return float(np.percentile(self.values[1:], percent))

    @property
    def interval(self) -> Interval | None:
        """It has no ends if too many resamples have no value, as a ratio to a rate that is often 0."""
        finite = np.isfinite(self.values)
        if not finite[0]:
            return None
        if len(self.values) == 1 or finite.mean() < 0.975:
            return Interval(self.value)
        low, high = np.percentile(self.values[1:][finite[1:]], [2.5, 97.5])
        return Interval(self.value, float(low), float(high))


@dataclass(frozen=True)
class Comparison:
    """Differences are the method's figure minus the other's, in points."""

    words: int
    """The number of words after which every plain caption is cut."""
    chair: Draws
    """The difference in CHAIR_s from the cut captions."""
    ratio: Draws
    """CHAIR_s over that of the cut captions."""
    recall: Draws
    """The difference in recall from the whole plain captions."""
    loops: Draws
    """The difference in the share of loops from the whole plain captions."""


class PlainCuts:
    """Plain decoding's captions, scored at every length."""

    def __init__(self, captions: Sequence[Caption]) -> None:
        self.captions, count = captions, len(captions)
        found, false = np.zeros((2, count, 1 + max(len(caption.words) for caption in captions)))
        for row, caption in enumerate(captions):
            for name, first in dict(reversed(caption.mentions)).items():
                if name in caption.truth:
                    found[row, first:] += 1
                else:
                    false[row, first:] = 1
        # A row says how often each image is drawn. The first holds every image once.
        drawn = np.random.default_rng(0).multinomial(count, [1 / count] * count, RESAMPLES * (count > 1))
        self._weights = np.vstack([np.ones(count), drawn])
        self._found, self._false = self._weights @ found, self._weights @ false

    def compare(self, captions: Sequence[Caption]) -> Comparison:
        """Takes the method's captions of the same images, in the same order.

        The cut is the shortest that reaches the method's recall, and none where that is plain's or more.
        Each resample finds its own cut, so the intervals include the doubt about where it lies.
        """
        pairs = zip(captions, self.captions, strict=True)
        own = [(c.found, c.false > 0, c.loops - p.loops, len(c.truth)) for c, p in pairs]
        found, false, loops, truths = (self._weights @ np.array(own, float)).T
        shortest = (self._found >= found[:, None]).argmax(1)
        words = np.where(found < self._found[:, -1], shortest, self._found.shape[1] - 1)
        control = self._false[np.arange(len(words)), words]
        return Comparison(
            int(words[0]),
            Draws(100 * (false - control) / len(captions)),
            Draws(np.divide(false, control, out=np.full_like(false, np.nan), where=control > 0)),
            Draws(100 * (found - self._found[:, -1]) / np.maximum(truths, 1)),
            Draws(100 * loops / len(captions)),
        )
