"""The unit of admission."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from .batch import Batch


class Job(ABC):
    """Batches that are admitted and released together, and so are sure to share their prefixes."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        self.batches = batches
        self.requests = [request for batch in batches for request in batch.requests]
        self.branches = [branch for request in self.requests for branch in request.branches]
        self.done = False
        self.error: Exception | None = None

    def fail(self, error: Exception) -> None:
        self.error = error
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            traceback.clear_frames(
                error.__traceback__
            )  # they hold the very tensors that a retry needs room for

    def review(self) -> None:  # noqa: B027
        """Called after a step in which a request finished. It may pause or wake batches.

        The job is done when no batch is running.
        """

    @abstractmethod
    def result(self) -> Any:
        """Once it is done without an error."""
