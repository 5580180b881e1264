"""Has every arm answer every case, and saves the answers."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, count
from time import perf_counter
from typing import Any, Generic

from contrafuse.cli import flags
from contrafuse.datasets.answers import Answer, Answering, Group
from contrafuse.datasets.requests import PLACEHOLDER, Item, row_seed
from contrafuse.datasets.running import defaults_version, require_same, run_with
from contrafuse.datasets.weights import identify
from contrafuse.decoding import Decoding
from contrafuse.engine import Engine, Task
from contrafuse.errors import InputError
from contrafuse.methods import GatedTPCD, Plain
from contrafuse.methods.checkpoint import checkpoint_id
from contrafuse.methods.registry import AnyMethod, from_description, map_methods, untuned
from contrafuse.runtime.reply import Choice, Reply

from .arms import MARGIN_METER, Arm, controls, distinct, matched_triggers
from .cases import AnyCase, Case, image_digests, subset
from .options import Settings
from .saved import ADDED, ANSWERS, GREEDY, MATCHED, Run, SavedArm, begun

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
    load: Callable[[], Engine] | None = None
    """Gives an engine that other experiments share."""
    timed: bool = False
    """Whether each answer is saved with the time that it added to the run."""

    def conduct(self, arms: Sequence[Arm]) -> None:
        """Does what the output folder still lacks. The model loads only for that, or to look up "tuned"."""
        settings = self.settings
        if any(arm.chooses and isinstance(arm.method, GatedTPCD) for arm in arms):
            raise InputError(
                "tpcd-gated compares whole answers, so it cannot score candidates; drop --choose"
            )
        if settings.temperature and arms[0].chooses:
            raise InputError("--choose samples nothing, so it takes no --temperature")
        arms = [replace(arm, method=untuned(arm.method, self._checkpoint)) for arm in arms]
        own = {arm.label: [*controls(arm)] for arm in arms if settings.controls and arm.role == "method"}
        held = self._resume([*arms, *chain(*own.values())])
        # A saved method keeps the controls with which it was begun, even if there are more today.
        arms += [control for label in own if label not in held for control in own[label]]
        arms.sort(key=lambda arm: arm.role == "helper")
        fresh = distinct([*held.values(), *arms])
        self._extend(ANSWERS, [arm for arm in arms if arm.role == "method" or arm in fresh], held)
        if settings.controls:
            if settings.temperature:
                self.stage(GREEDY, [Arm("plain / greedy", Plain(), "control")], 0.0)
            run = Run.read(settings.output, self.benchmark)
            matched = [*matched_triggers([*held.values()], run)]
            stale = [arm.label for arm in matched if _unmatched(held.get(arm.label, arm)) != _unmatched(arm)]
            if stale:
                raise InputError(
                    f"{stale[0]!r} in {settings.output} was matched to a method that has been replaced; "
                    f"delete the file that holds it ({MATCHED}, or a later one)"
                )
            self._extend(MATCHED, matched, held)

    def _resume(self, wanted: Sequence[Arm]) -> dict[str, Arm]:
        """Completes the begun files and returns their arms. A wanted arm must equal the one of its label."""
        held: dict[str, Arm] = {}
        named = {arm.label: arm for arm in reversed(wanted)}
        for name, manifest in begun(self.settings.output).items():
            stored = manifest.settings.get("arms", {})
            arms = [named.get(label) or self._restored(label, SavedArm.of(stored[label])) for label in stored]
            self.stage(name, arms, 0.0 if name == GREEDY else self.settings.temperature)
            held |= {arm.label: arm for arm in arms}
        return held

    def _restored(self, label: str, saved: SavedArm) -> Arm:
        try:
            return Arm(label, from_description(saved.method), saved.role, saved.chooses)
        except InputError:
            raise InputError(
                f"{self.settings.output} holds {label!r}, whose code this command does not load; "
                "list it in --method again, and its answers will be kept"
            ) from None

    def _extend(self, first_name: str, arms: Sequence[Arm], held: dict[str, Arm]) -> None:
        """Answers the arms that are not `held` in a file of their own, and adds them to those."""
        if new := [arm for arm in arms if arm.label not in held]:
            taken = begun(self.settings.output)
            names = chain([first_name], map(ADDED.format, count(1)))
            self.stage(next(name for name in names if name not in taken), new, self.settings.temperature)
            held |= {arm.label: arm for arm in new}

    def stage(self, name: str, arms: Sequence[Arm], temperature: float = 0.0) -> None:
        """Completes one file of answers. It raises `InputError` if that was begun with anything else."""
        settings = self.settings
        decoding = (
            settings.decoding if temperature else Decoding(repetition_penalty=settings.repetition_penalty)
        )
        stored = {
            "benchmark": self.benchmark,
            "model": settings.model,
            "revision": settings.revision,
            "requested_dtype": settings.dtype,
            "quantize": settings.quantize,
            "processor": flags.keywords(settings.processor),
            **({"template": flags.keywords(settings.template_arg)} if settings.template_arg else {}),
            **self.facts,
            "max_new_tokens": self.max_new_tokens,
            "temperature": temperature,
            **{name: value for name, value in decoding.arguments().items() if name != "do_sample"},
            "seed": settings.seed,
            "controls": settings.controls,
            "images": len(self._digests),
            "arms": {arm.label: asdict(arm.saved) for arm in arms},
        }
        settings.output.mkdir(parents=True, exist_ok=True)
        version = defaults_version(settings.output / ANSWERS)
        answerer = partial(self._answer, decoding.options(self.max_new_tokens, defaults_version=version))
        path = settings.output / name
        label = f"{settings.output.name}/{name}"
        summary = run_with(answerer, partial(self._items, arms), stored, path, retry_errors=True, label=label)
        if summary.errors:
            drop = "" if name in (ANSWERS, MATCHED, GREEDY) else ", and deleting that file drops its methods"
            raise InputError(
                f"{summary.errors:,} answers in {path} failed, the first with: {summary.first_error}; "
                f"the same command tries them again{drop}"
            )

    def _items(self, arms: Sequence[Arm]) -> Iterator[Item]:
        for case in self._chosen:
            for arm in arms:
                query, method = self.wording(case, arm.method)
                # Sampling and a random trigger draw from this seed. All arms share it, so they stay paired.
                seed = row_seed(self.settings.seed, *case.id)
                method = map_methods(
                    method, partial(_with_noise_seed, row_seed(self.settings.seed, case.image))
                )
                messages = flags.conversation([case.path], query)
                fields = {"arm": arm.label, "image": case.image, "question": case.question, "query": query}
                task = Task(messages, method, seed, ["yes", "no"] if arm.chooses else None)
                yield Item(fields | {"image_sha256": self._digests[case.image]}, task)

    def _answer(self, options: Mapping[str, Any], groups: Iterable[Group]) -> Generator[Answer, None, None]:
        options = {**self.settings.prompting, **options}
        if first := begun(self.settings.output).get(ANSWERS):
            loaded = identify(self._engine.model, self.settings.revision)
            require_same(self.settings.output / ANSWERS, first.loaded, loaded)
        answers = Answering(self._engine, options, self.settings.revision, _margins)(groups)
        return _with_seconds(answers) if self.timed else answers

    def _checkpoint(self) -> str:
        return checkpoint_id(self._engine.model)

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
        return self.load() if self.load else self.settings.load(max_batch=self.settings.max_batch)


def _unmatched(arm: Arm) -> dict[str, Any]:
    """A matched trigger's parameters without the two that were measured, which may round differently."""
    return {**arm.saved.method, "margin": None, "random_rate": None}


def _with_seconds(answers: Generator[Answer, None, None]) -> Generator[Answer, None, None]:
    """The times are saved with the answers, so their sum survives any number of interruptions."""
    with closing(answers):
        last = perf_counter()
        for answer in answers:
            now = perf_counter()
            yield answer._replace(result=answer.result | {"seconds": round(now - last, 4)})
            last = now


def _with_noise_seed(seed: int, method: Any) -> Any:
    """The method's own seed is mixed in, so that it can still be set or swept."""
    return replace(method, noise_seed=method.noise_seed ^ seed) if hasattr(method, "noise_seed") else method


def _margins(task: Task, outcome: Reply | Choice) -> dict[str, Any]:
    if getattr(task.method, "trigger", None) != MARGIN_METER.trigger:
        return {}
    return {
        "margins": [step.hesitation for step in (outcome.steps if isinstance(outcome, Reply) else [outcome])]
    }
