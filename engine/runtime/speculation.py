"""Decides which jobs of a pass get a draft, and how far the pass's rows then take each of them."""

from collections.abc import Mapping, Sequence

from ..ops.contract import LONGEST_DRAFT
from ..workers.worker import Capabilities
from .drafts import History
from .job import Branch, Job

_SAVED = 0.85
"""The share of a step's time that is its forward pass. The rest is spent on a drafted step too."""


class Speculation:
    def __init__(self, draft_tokens: int) -> None:
        self._most = min(draft_tokens, LONGEST_DRAFT)
        self._history = History()

    def propose(
        self, jobs: Sequence[Job], fed: Mapping[Branch, int], alone: bool, worker: Capabilities
    ) -> None:
        """Gives drafts to the jobs that a decoding pass reads. `fed` has each branch's tokens in the pass."""
        if not (self._most and (costs := worker.drafting)):
            return
        tokens = sum(fed.values())
        most = min(self._most, (costs.pass_tokens - tokens) // tokens)
        # Earlier answers change the sizes of the passes, which must not change the bits of this one.
        history = self._history if costs.any_size or (alone and costs.invariant) else None
        # A right guess saves most of its job's share of a pass, and any guess costs a token in each branch.
        saving = _SAVED * (1 + costs.token_cost * (tokens - 1)) / len(jobs)
        for job in jobs if most > 0 else ():
            due = job.due(worker)
            if all(fed[branch] == 1 for branch in due):
                draft = job.draft(history, most, costs.token_cost * len(due) / saving)
                for branch in due:
                    branch.draft = list(draft)

    def accept(self, job: Job, worker: Capabilities) -> bool:
        """If the pass has computed the rows of the job's next step too, points its branches at them."""
        if job.finished or job.error or not any(branch.draft for branch in job.branches):
            return False
        due = job.due(worker)
        if not all(branch.draft and branch.draft[:1] == branch.tokens[branch.cached :] for branch in due):
            return False
        for branch in due:
            del branch.draft[0]
            branch.row, branch.cached = branch.row + 1, branch.cached + 1
        return True

    def remember(self, job: Job) -> None:
        for generation in job.generations if self._most and job.finished else ():
            for request in generation.requests:
                self._history.remember([step.token_id for step in request.steps])

    def clear(self) -> None:
        self._history = History()
