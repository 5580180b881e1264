"""Answers a run's rows on Ray Data, with one engine an actor. Only the driver touches the output."""

import pickle
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging

from ..datasets.answers import Answer, Answering, Group
from ..engine import Engine
from ..errors import InputError
from .ray_session import connected

_SHARD_ROWS = 128
_RETRIES = 3
"""Of a shard whose actor dies. Ray Data sets no limit, so a shard that kills it would never end."""
_DYING = (
    "Ray's actors keep dying, as they do when memory runs out; the saved rows are safe, so "
    "resume with a lower --max-batch or --actors, or without Ray to see the cause"
)


@dataclass(frozen=True)
class Actors:
    """An `Answerer` for `run_with`. Images and a model folder must have the same path on every machine."""

    model: str
    loading: Mapping[str, Any]
    """The arguments of `Engine.from_pretrained`."""
    options: Mapping[str, Any]
    """Those of `Engine.stream`."""
    count: int | None = None
    """None gives one a GPU, or else one a machine."""
    address: str | None = None

    def __call__(self, groups: Iterable[Group]) -> Generator[Answer, None, None]:
        with connected(self.address) as ray:
            import pyarrow

            count, cpus, gpus = self._share([n["Resources"] for n in ray.nodes() if n["Alive"]])
            # The object store spills to disk, so the driver does not hold the tasks.
            blocks = [ray.put(pyarrow.table({"shard": [pickle.dumps(s)]})) for s in _shards(groups, count)]
            model = str(Path(self.model).resolve()) if Path(self.model).is_dir() else self.model
            attempts = ray.remote(num_cpus=0)(_Attempts).remote()
            answered = ray.data.from_arrow_refs(blocks).map_batches(
                _Actor,
                fn_constructor_args=(model, self.loading, self.options, cpus, attempts),
                batch_size=1,
                batch_format="pyarrow",
                compute=ray.data.ActorPoolStrategy(size=min(count, len(blocks))),
                num_cpus=cpus,
                num_gpus=gpus,
            )
            try:
                for batch in answered.iter_batches(
                    batch_size=None, batch_format="pyarrow", prefetch_batches=0
                ):
                    for outcome in map(pickle.loads, batch["answers"].to_pylist()):
                        if isinstance(outcome, Exception):
                            raise outcome
                        yield from outcome
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
                raise ChildProcessError(_DYING) from error
            except ray.exceptions.RayError as error:
                cause = str(error).strip().rpartition("\n")[2]
                raise ChildProcessError(f"Ray gave up ({cause}); the same command resumes") from error

    def _share(self, nodes: list[Mapping[str, float]]) -> tuple[int, int, int]:
        """How many actors, and the cores and GPUs of each."""
        on_gpus = self.loading.get("device") != "cpu" and any(node.get("GPU") for node in nodes)
        kind = "GPU" if on_gpus else "CPU"
        nodes = [node for node in nodes if node.get(kind) and node.get("CPU")]
        available = int(sum(node[kind] for node in nodes))
        count = self.count or (available if on_gpus else len(nodes))
        if not 0 < count <= available:  # Ray would wait for ever
            raise InputError(
                f"{count or 1} actors need a {kind} each, but Ray has {available}; lower --actors"
            )
        each = -(-count // len(nodes))
        cores = min(node["CPU"] // (node["GPU"] if on_gpus else each) for node in nodes)
        return count, max(1, int(cores)), int(on_gpus)


def _shards(groups: Iterable[Group], actors: int) -> Iterator[list[Group]]:
    """Whole groups. The first shards are small, so that a short file still reaches every actor."""
    shard: list[Group] = []
    rows = made = 0
    for group in groups:
        shard.append(group)
        rows += len(group)
        if rows >= min(_SHARD_ROWS, 8 * (1 + made // actors)):
            yield shard
            shard, rows, made = [], 0, made + 1
    if shard:
        yield shard


class _Attempts:
    """Counts how often each shard has been begun, in a process that outlives the engines'."""

    def __init__(self) -> None:
        self._counts = Counter[int]()

    def count(self, first_row: int) -> int:
        self._counts[first_row] += 1
        return self._counts[first_row]


class _Actor:
    def __init__(
        self, model: str, loading: Mapping[str, Any], options: Mapping[str, Any], cores: int, attempts: Any
    ) -> None:
        torch.set_num_threads(cores)
        logging.disable_progress_bar()
        self._model, self._loading, self._options = model, loading, options
        self._attempts = attempts
        self._answering: Answering | None = None

    def __call__(self, batch: Any) -> dict[str, list[bytes]]:
        return {"answers": [pickle.dumps(self._answer(pickle.loads(s))) for s in batch["shard"].to_pylist()]}

    def _answer(self, shard: list[Group]) -> list[Answer] | Exception:
        """A fault in the settings travels as a value, so that the user gets its one line and no retries."""
        import ray

        if ray.get(self._attempts.count.remote(shard[0][0][0])) > 1 + _RETRIES:
            return ChildProcessError(_DYING)
        try:
            if self._answering is None:
                engine = Engine.from_pretrained(self._model, frozen=True, **self._loading)
                self._answering = Answering(engine, self._options, self._loading.get("revision"))
            return list(self._answering(shard))
        except InputError as error:
            return error
