"""The plan for one forward pass, and the batch that it becomes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from ..workers.forward_batch import ForwardBatch, NewBranch, Span
from ..workers.worker import Capabilities, Usage
from .job import Branch, Job
from .kv_cache import ForkedCache, PagedCache


@dataclass
class Schedule:
    """One pass as it is being planned, with what is left of its budget."""

    tokens: int
    tiles: int
    rows: int
    starts: dict[Branch, int] = field(default_factory=dict)
    """Where the span of each branch that is fed starts."""
    jobs: dict[Job, bool] = field(default_factory=dict)
    """The jobs that have tokens in the pass, and whether they are prefilling."""
    ready: list[Job] = field(default_factory=list)
    """The jobs whose due branches the pass reads."""
    starting: dict[int, Usage] = field(default_factory=dict)
    """The usage of each request that the pass encodes or prefills for, by id."""

    def batch(
        self, cache: PagedCache | ForkedCache, new: dict[Branch, NewBranch], worker: Capabilities
    ) -> ForwardBatch:
        """Tells each branch its rows, and takes those that the worker has yet to hear of out of `new`."""
        batch = ForwardBatch(slots=cache.slots, prefill=any(self.jobs.values()))
        row, counted = 0, set[int]()
        for branch, start in self.starts.items():
            batch.new += [new.pop(branch)] if branch in new else []
            spans = _spans(branch, start, cache.cuts(branch, start))
            batch.spans += spans
            if spans[-1].rows:
                branch.row, row = row, row + branch.rows + len(branch.draft)
                branch.prefilling = False
            shares = worker.packs_branches or (worker.batches_steps and spans[0].is_step and len(spans) == 1)
            if not shares or id(branch.usage) not in counted:
                branch.usage.forward_passes += len(spans)
            counted |= {id(branch.usage)} if shares else set()
        batch.layers = tuple(sorted({layer for span in batch.spans for layer in span.layers}))
        return batch


def _spans(branch: Branch, start: int, cuts: Mapping[int, bool]) -> list[Span]:
    """Returns the branch's tokens from `start` to `cached`, cut at these places, and then its draft."""
    spans, images = [], branch.prompt.image_positions
    ends = sorted(at for at in cuts if start < at < branch.cached)
    for begin, end in pairwise([start, *ends, branch.cached]):
        rows = max(0, end - max(begin, len(branch.tokens) - branch.rows))
        features = branch.features if begin <= (images or [0])[-1] else None
        layers = branch.layers if rows else ()
        tokens = branch.tokens[begin:end]
        if end == branch.cached:
            tokens, rows = tokens + branch.draft, rows + len(branch.draft)
        spans.append(
            Span(
                branch.id,
                begin,
                tokens,
                branch.slots,
                rows,
                layers,
                features,
                images,
                cuts.get(end, False),
                branch.edit,
                len(branch.prompt.ids) - 1,
                branch.prompt.blocks,
            )
        )
    return spans
