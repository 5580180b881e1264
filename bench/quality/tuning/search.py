"""Successive halving within a time budget. It sees only the search half, and knows no model or file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from ..captions import Caption
from ..equal_recall import Comparison, Draws, PlainCuts

SLACK = 3.0
"""The points by which recall may fall, and loops may rise, from plain decoding's."""
FIRST_IMAGES = 16

_PILOTS = 4
_FINALISTS = 2
# The first images may take this share of the search's time, and the reporting half this share of all of it.
_FIRST_SHARE, _REPORT_SHARE = 1 / 3, 0.5
# This stands for plain decoding with the image's encoding and its prefill, which all candidates share.
_SHARED_COST = 1.5

Round = Callable[[Sequence[str], slice], tuple[Mapping[str, Sequence[Caption]], float]]
"""Captions these images with these candidates, and returns the captions and the seconds that they took."""


def broken_limit(comparison: Comparison) -> str | None:
    """Says which limit the method breaks on the images as they are, if any."""
    if comparison.recall.value < -SLACK:
        return "lost recall"
    return "loops" if comparison.loops.value > SLACK else None


def expected_gain(comparison: Comparison) -> float:
    """The mean fall in CHAIR_s over the resamples, where one that breaks a limit counts as no gain.

    The strongest setting that keeps the limits on these images often breaks them on the next.
    """
    within = (comparison.recall.values >= -SLACK) & (comparison.loops.values <= SLACK)
    return -float((comparison.chair.values * within).mean())


@dataclass
class Search:
    """Every decision follows from the captions and their times, so a run that resumes repeats them all."""

    costs: Mapping[str, float]
    """The relative cost of each candidate, by its label."""
    images: int
    reporting_images: int
    seconds: float
    caption: Round
    spent: float = 0.0
    captions: dict[str, list[Caption]] = field(default_factory=dict)
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    """Each candidate's standing on all the images that it has seen."""
    fates: dict[str, str] = field(default_factory=dict)
    """Why each candidate left the search."""
    _unit_seconds: float = 0.0

    def run(self) -> str | None:
        """Returns the winner, or None if no candidate is ahead of plain decoding within the limits."""
        seen = min(FIRST_IMAGES, self.images)
        live = self._admit(seen)
        while True:
            live = self._ranked(live, seen)
            if seen == self.images or not live:
                break
            kept = live[: self._affordable(live, seen)]
            size = min(seen, self.images - seen, int(self._left(kept) / self._image_seconds(kept)))
            if size < min(FIRST_IMAGES // 4, self.images - seen):
                break
            self.fates |= dict.fromkeys(live[len(kept) :], "outranked")
            self._measure(["plain", *kept], slice(seen, seen + size))
            live, seen = kept, seen + size
        self.fates |= {label: self._fault(label) or "outranked" for label in live}
        ahead = [label for label in live if self.fates[label] == "outranked"]
        if winner := max(ahead, key=lambda label: expected_gain(self.comparisons[label]), default=None):
            self.fates[winner] = "winner"
        return winner

    def images_to_report(self, winner: str) -> int:
        """How many of the reporting half fit in the time that is left. It is fixed before any is seen."""
        affordable = int((self.seconds - self.spent) / self._image_seconds([winner]))
        return min(self.reporting_images, max(FIRST_IMAGES, affordable))

    def _fault(self, label: str) -> str | None:
        """Says why the candidate could not win as it stands, if it could not."""
        own = self.comparisons[label]
        return broken_limit(own) or (None if own.chair.value < 0 else "no gain")

    def _admit(self, images: int) -> list[str]:
        """Times a few of the cheapest candidates on the first images, and then adds as many as fit."""
        waiting = sorted(self.costs, key=self.costs.__getitem__)
        live, waiting = waiting[:_PILOTS], waiting[_PILOTS:]
        self._measure(["plain", *live], slice(images))
        while True:
            left = _FIRST_SHARE * (self._left(live) + self.spent) - self.spent
            needs = accumulate(self.costs[label] * images * self._unit_seconds for label in waiting)
            if not (count := sum(need <= left for need in needs)):
                break
            self._measure(waiting[:count], slice(images))
            live, waiting = live + waiting[:count], waiting[count:]
        self.fates |= dict.fromkeys(waiting, "no time")
        return live

    def _measure(self, labels: Sequence[str], images: slice) -> None:
        captions, seconds = self.caption(labels, images)
        for label in labels:
            self.captions.setdefault(label, []).extend(captions[label])
        units = sum(self.costs.get(label, _SHARED_COST) * len(captions[label]) for label in labels)
        self.spent += seconds
        self._unit_seconds = max(seconds / units, 1e-9)

    def _ranked(self, live: Sequence[str], seen: int) -> list[str]:
        """Drops the clear losers, and orders the rest by how good each may still prove to be."""
        plain, promise = PlainCuts(self.captions["plain"]), {}
        for label in live:
            own = self.comparisons[label] = plain.compare(self.captions[label])
            if seen == self.images:
                promise[label] = own.chair.value
            elif own.recall.percentile(99) < -SLACK:
                self.fates[label] = "lost recall"
            elif own.loops.percentile(1) > SLACK:
                self.fates[label] = "loops"
            elif own.chair.percentile(1) > 0:
                self.fates[label] = "no gain"
            else:
                # A point beyond a limit costs two of CHAIR_s. The lower quartile gives doubt its benefit.
                excess = np.maximum([-own.recall.values - SLACK, own.loops.values - SLACK], 0).sum(0)
                promise[label] = Draws(own.chair.values + 2 * excess).percentile(25)
        return sorted(promise, key=promise.__getitem__)

    def _affordable(self, ranked: Sequence[str], seen: int) -> int:
        """The most candidates that can go on, if each later round halves them. It is never under half."""

        def seconds(count: int, seen: int) -> float:
            size = min(seen, self.images - seen)
            return size and size * self._image_seconds(ranked[:count]) + seconds(_half(count), seen + size)

        counts = range(len(ranked), _half(len(ranked)), -1)
        return next((n for n in counts if seconds(n, seen) <= self._left(ranked)), _half(len(ranked)))

    def _left(self, live: Sequence[str]) -> float:
        """The seconds left for the search, once those that the leader would need to report are set aside."""
        report = self.reporting_images * self._image_seconds(live[:1])
        # Once a lone candidate is ahead, the reporting half needs the time more.
        settled = len(live) == 1 and live[0] in self.comparisons and not self._fault(live[0])
        return self.seconds - self.spent - (report if settled else min(report, _REPORT_SHARE * self.seconds))

    def _image_seconds(self, labels: Sequence[str]) -> float:
        return self._unit_seconds * (_SHARED_COST + sum(self.costs[label] for label in labels))


def _half(count: int) -> int:
    return max(_FINALISTS, (count + 1) // 2)
