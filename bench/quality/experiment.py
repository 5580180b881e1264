"""Has every arm answer every case, and saves the answers."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Generic

from contrafuse.cli import flags
from contrafuse.datasets.answers import Answer, Answering, Group
from contrafuse.datasets.requests import PLACEHOLDER, Item, row_seed
from contrafuse.datasets.running import run_with
from contrafuse.datasets.store import stored_manifest
from contrafuse.engine import Engine, Task
from contrafuse.errors import InputError
from contrafuse.methods import GatedTPCD, Plain
from contrafuse.methods.registry import AnyMethod, describe
from contrafuse.runtime.reply import Choice, Reply

from .arms import MARGIN_METER, Arm, controls, distinct, matched_triggers
from .cases import AnyCase, Case, image_digests, subset
from .options import Settings
from .saved import ANSWERS, GREEDY, MATCHED, Run, SavedArm

Wording = Callable[[AnyCase, AnyMethod], tuple[str, AnyMethod]]
"""The query that a method gets for a case, and the method, fitted to the case if its prompts depend on it."""


def templated(prompt: str) -> Wording[Case]:
    if PLACEHOLDER not in prompt:
        raise InputError(
            f"--prompt-template {prompt!r} must contain {PLACEHOLDER}, which stands for the question"
        )
    return lambda case, method: (prompt.replace(PLACEHOLDER, case.question), method)


@dataclass
class Experiment(Generic[AnyCase]):
    benchmark: str
    settings: Settings
    cases: Sequence[AnyCase]
    wording: Wording[AnyCase]
    max_new_tokens: int
    facts: Mapping[str, Any] = field(default_factory=dict)
    """What else decides the answers, such as the prompt. It is saved, and goes into the report."""

    def conduct(self, arms: Sequence[Arm]) -> None:
        """Does what the output folder still lacks. The model loads only if that is anything."""
        settings = self.settings
        if any(arm.chooses and isinstance(arm.method, GatedTPCD) for arm in arms):
            raise InputError(
                "tpcd-gated compares whole answers, so it cannot score candidates; drop --choose"
            )
        if settings.temperature and arms[0].chooses:
            raise InputError("--choose samples nothing, so it takes no --temperature")
        if settings.controls:
            arms = [*arms, *self._controls(arms)]
        arms = distinct(sorted(arms, key=lambda arm: arm.role == "helper"))
        self._stage(ANSWERS, arms, settings.temperature)
        if settings.controls:
            if settings.temperature:
                self._stage(GREEDY, [Arm("plain / greedy", Plain(), "control")], 0.0)
            first = Run.read(settings.output, self.benchmark, [ANSWERS])
            if matched := list(matched_triggers(arms, first)):
                self._stage(MATCHED, matched, settings.temperature)

    def _controls(self, arms: Sequence[Arm]) -> list[Arm]:
        """A run that resumes keeps the controls with which it was begun, even if there are more today."""
        added = [control for arm in arms if arm.role == "method" for control in controls(arm)]
        stored = stored_manifest(self.settings.output / ANSWERS)
        if stored and stored.loaded:
            return [control for control in added if control.label in stored.settings.get("arms", ())]
        return added

    def _stage(self, name: str, arms: Sequence[Arm], temperature: float) -> None:
        settings = self.settings
        stored = {
            "benchmark": self.benchmark,
            "model": settings.model,
            "revision": settings.revision,
            "requested_dtype": settings.dtype,
            "processor": flags.keywords(settings.processor),
            **self.facts,
            "max_new_tokens": self.max_new_tokens,
            "temperature": temperature,
            "seed": settings.seed,
            "controls": settings.controls,
            "images": len(self._digests),
            "arms": {
                arm.label: asdict(SavedArm(arm.role, arm.chooses, describe(arm.method))) for arm in arms
            },
        }
        settings.output.mkdir(parents=True, exist_ok=True)
        answerer = partial(self._answer, flags.decoding(self.max_new_tokens, temperature))
        path = settings.output / name
        summary = run_with(answerer, partial(self._items, arms), stored, path, retry_errors=True, label=name)
        if summary.errors:
            raise InputError(
                f"{summary.errors:,} answers in {path} failed, the first with: {summary.first_error}; "
                "the same command tries them again"
            )

    def _items(self, arms: Sequence[Arm]) -> Iterator[Item]:
        for case in self._chosen:
            for arm in arms:
                query, method = self.wording(case, arm.method)
                # Sampling and a random trigger draw from this seed. All arms share it, so they stay paired.
                seed = row_seed(self.settings.seed, *case.id)
                method = _with_noise_seed(method, row_seed(self.settings.seed, case.image))
                messages = flags.conversation([case.path], query)
                fields = {"arm": arm.label, "image": case.image, "question": case.question, "query": query}
                task = Task(messages, method, seed, ["yes", "no"] if arm.chooses else None)
                yield Item(fields | {"image_sha256": self._digests[case.image]}, task)

    def _answer(self, options: Mapping[str, Any], groups: Iterable[Group]) -> Generator[Answer, None, None]:
        options = {"processor_kwargs": flags.keywords(self.settings.processor), **options}
        return Answering(self._engine, options, self.settings.revision, _margins)(groups)

    @cached_property
    def _chosen(self) -> list[AnyCase]:
        """Each question once, and those about one image together, so that the engine encodes it once."""
        cases = subset(self.cases, self.settings.limit, self.settings.seed)
        return sorted({case.id: case for case in cases}.values(), key=lambda case: case.id)

    @cached_property
    def _digests(self) -> dict[str, str]:
        return image_digests(subset(self.cases, self.settings.limit, self.settings.seed))

    @cached_property
    def _engine(self) -> Engine:
        return self.settings.load(max_batch=self.settings.max_batch)


def _with_noise_seed(method: Any, seed: int) -> Any:
    """The method's own seed is mixed in, so that it can still be set or swept."""
    return replace(method, noise_seed=method.noise_seed ^ seed) if hasattr(method, "noise_seed") else method


def _margins(task: Task, outcome: Reply | Choice) -> dict[str, Any]:
    if getattr(task.method, "trigger", None) != MARGIN_METER.trigger:
        return {}
    return {
        "margins": [step.hesitation for step in (outcome.steps if isinstance(outcome, Reply) else [outcome])]
    }
