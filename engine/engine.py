"""The public face: a wrapped model that generates, chats and chooses with any method."""

import threading
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Any, Self, overload

import torch
from torch import Tensor

from . import analysis, loading
from .errors import InputError
from .methods.parameters import Count, Range, Seed, Share, check
from .methods.plan import Context, Method, Variant
from .methods.registry import AnyMethod, MethodLike, resolve
from .ops.select import BackendName
from .prompts.reader import Reader
from .prompts.sources import Chat, Tokens
from .runtime.assembly import Assembly, RunnerName, Settings
from .runtime.choice import Aggregate, Candidates, Choosing, token_forms
from .runtime.generation import Ask, Call
from .runtime.job import Job
from .runtime.options import Options, ending
from .runtime.outputs import assemble
from .runtime.reply import Choice, Reply
from .runtime.serving import finish, ordered, serve
from .workers.survey import fingerprint

Messages = Sequence[Mapping[str, Any]]
Methods = MethodLike | Sequence[MethodLike]
Keywords = Mapping[str, Any] | None
Results = Generator[tuple[int, Reply | Choice | Exception], None, None]

# Processed pixels stay on the host, whatever the model's device.
_PIXEL_BYTES = 1 << 28


@dataclass(frozen=True)
class Task:
    """One request to `Engine.stream`. With candidates, it is a choice among them."""

    messages: Messages
    method: MethodLike = "plain"
    seed: int | None = None
    candidates: Candidates | None = None
    aggregate: Aggregate = "logsumexp"


@dataclass(frozen=True)
class BranchPrompt:
    text: str
    inputs: dict[str, Any]
    """As the processor would return them, ready for the model."""


class Engine:
    """Wraps a transformers model without patching it or copying its weights. Threads may share it."""

    def __init__(
        self,
        model: Any,
        processor: Any = None,
        *,
        backend: BackendName = "auto",
        runner: RunnerName = "auto",
        cache_bytes: int | None = None,
        max_batch: int = 32,
    ) -> None:
        check("runner", runner, RunnerName)
        check("cache_bytes", cache_bytes, Annotated[int, Range(0)] | None)
        check("max_batch", max_batch, Count)
        self.model, self.processor = loading.unwrap(model), processor
        self._settings = Settings(backend, runner, cache_bytes, max_batch)
        self._lock = threading.Lock()
        self._built: tuple[object, Assembly] | None = None
        self._assembly()

    @classmethod
    def from_pretrained(
        cls,
        name: str,
        *,
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        **settings: Any,
    ) -> Self:
        """By default on CUDA if there is one, in the checkpoint's dtype unless that is slow on this CPU."""
        return cls(*loading.load(name, dtype, device, revision, trust_remote_code), **settings)

    @property
    def backend(self) -> str:
        return self._assembly().backend

    @property
    def runner(self) -> str:
        return self._assembly().loop.runner.name

    @property
    def runner_reason(self) -> str:
        return self._assembly().reason

    def clear_cache(self) -> None:
        """Forgets pixels, image features and KV prefixes. Needed after writing to a weight's `.data`."""
        self._assembly().loop.clear()
        if self.processor is not None:
            self._reader.clear()

    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: Any = None,
        *,
        method: Methods = "plain",
        seed: int | None = None,
        branch_inputs: Mapping[str, Mapping[str, Any]] | None = None,
        **arguments: Any,
    ) -> Any:
        """`model.generate`, with a method for all rows or one for each."""
        with ending(arguments.get("streamer")):
            began, assembly = time.perf_counter(), self._assembly()
            if inputs is not None and arguments.setdefault("input_ids", inputs) is not inputs:
                raise InputError("both inputs and input_ids were given; pass one")
            call = self._call(assembly, {**arguments, "generation_config": generation_config})
            built = branch_inputs or {}
            sources = Tokens.rows(
                call.options.inputs, built, assembly.limits.image_token, lambda: self._reader
            )
            methods = _each(method, len(sources))
            if unused := built and set(built) - {v.name for m in methods for v in _variants(m, assembly)}:
                raise InputError(f"branch_inputs names {sorted(unused)}, which the method has no branch for")
            ids, jobs = call.jobs(sources, methods, seed, began)
            finish(assembly.loop, jobs)
        return assemble(ids, jobs, call.options)

    @overload
    def chat(self, messages: Messages, method: MethodLike = "plain", **options: Any) -> Reply: ...
    @overload
    def chat(
        self, messages: Sequence[Messages], method: Methods = "plain", **options: Any
    ) -> list[Reply]: ...
    def chat(
        self, messages: Any, method: Methods = "plain", *, seed: int | None = None, **options: Any
    ) -> Any:
        """A conversation's reply, or a list of them for a list. The options are those of `stream`."""
        with ending(options.get("streamer")):
            return self._answer(messages, method, partial(Task, seed=seed), options)

    @overload
    def choose(
        self, messages: Messages, candidates: Candidates, method: MethodLike = ..., **options: Any
    ) -> Choice: ...
    @overload
    def choose(
        self, messages: Sequence[Messages], candidates: Candidates, method: Methods = ..., **options: Any
    ) -> list[Choice]: ...
    def choose(
        self,
        messages: Any,
        candidates: Candidates,
        method: Methods = "plain",
        *,
        aggregate: Aggregate = "logsumexp",
        **options: Any,
    ) -> Any:
        """Scores the candidate answers instead of generating one."""
        if stray := options.keys() - {"processor_kwargs", "chat_template_kwargs"}:
            raise InputError(f"{', '.join(stray)}: choose generates nothing, so it takes no such option")
        return self._answer(
            messages, method, partial(Task, candidates=candidates, aggregate=aggregate), options
        )

    def stream(self, tasks: Iterable[Task], **options: Any) -> Results:
        """Each task's index and result, as it finishes. One that fails gives its error, and the rest go on.

        Tasks are read a few ahead of the model. The options are `processor_kwargs`, `chat_template_kwargs`
        and the generation options of `generate`.
        """
        with ending(options.get("streamer")):
            yield from self._stream(tasks, **options)

    def _stream(
        self,
        tasks: Iterable[Task],
        *,
        processor_kwargs: Keywords = None,
        chat_template_kwargs: Keywords = None,
        **options: Any,
    ) -> Results:
        assembly = self._assembly()
        call, reader = self._call(assembly, options), self._reader
        lone = isinstance(tasks, Sequence) and len(tasks) == 1
        call.options.require_chat(lone)

        def make(task: Task, seed: int | None) -> Job:
            began, method = time.perf_counter(), resolve(task.method)
            check("seed", seed, Seed | None)
            source = Chat(reader, task.messages, processor_kwargs, chat_template_kwargs)
            if task.candidates is not None:
                forms = token_forms(
                    task.candidates, lambda text: reader.codec.encode(reader.codec.escape(text))
                )
                return Choosing(source, method, forms, task.aggregate, assembly.limits, began)
            ids = torch.tensor([source.given.ids], device=assembly.shell.device)
            job = call.job([Ask(source, method, seed)], ids, torch.ones_like(ids), began)
            call.options.announce(ids)
            return job

        makers = (partial(make, task, call.options.seed(task.seed, lone)) for task in tasks)
        # On a CPU a second thread would only take cores from the model.
        jobs = serve(assembly.loop, makers, in_thread=not lone and assembly.shell.device.type != "cpu")
        with closing(jobs):
            for index, job in jobs:
                result = job if isinstance(job, Exception) else job.result()
                yield index, result[0] if isinstance(result, list) else result

    def calibrate(
        self,
        requests: Iterable[Messages | Task],
        rate: float = 0.05,
        method: MethodLike = "htdc",
        **options: Any,
    ) -> analysis.Calibration:
        """Finds the `trigger_center` at which HTDC triggers on this share of the steps of plain answers."""
        check("rate", rate, Share)
        htdc = analysis.require_hesitation(resolve(method))
        observer = analysis.observer(htdc)
        tasks = (replace(one if isinstance(one, Task) else Task(one), method=observer) for one in requests)
        return analysis.calibration(htdc, ordered(self.stream(tasks, **options)), rate)

    def lens(
        self,
        messages: Messages,
        token_ids: Sequence[int] = (),
        method: MethodLike = "htdc",
        **keywords: Keywords,
    ) -> analysis.LayerLens:
        """The keyword probabilities that HTDC sees, layer by layer, at the step after these answer tokens."""
        assembly, htdc = self._assembly(), analysis.require_hesitation(resolve(method))
        job = analysis.Looking(
            Chat(self._reader, messages, **keywords).given, token_ids, htdc, assembly.limits
        )
        finish(assembly.loop, [job])
        return job.result()

    def branches(
        self, messages: Messages, method: MethodLike, **keywords: Keywords
    ) -> dict[str, BranchPrompt]:
        """Each branch's prompt by name, the main one first. Takes the two `_kwargs` of `chat`."""
        source = Chat(self._reader, messages, **keywords)
        prompts = {
            variant.name: source.prompt(variant) for variant in _variants(resolve(method), self._assembly())
        }
        decode = self.processor.tokenizer.decode
        return {name: BranchPrompt(decode(prompt.ids), prompt.inputs()) for name, prompt in prompts.items()}

    def _answer(
        self, messages: Any, method: Methods, task: Callable[..., Task], options: dict[str, Any]
    ) -> Any:
        conversations = messages if _is_list(messages) else [messages]
        for conversation in conversations:
            self._reader.check(conversation)
        tasks = [task(*pair) for pair in zip(conversations, _each(method, len(conversations)), strict=True)]
        results = ordered(self._stream(tasks, **options))
        return results if _is_list(messages) else results[0]

    def _assembly(self) -> Assembly:
        """Built again whenever the model has changed, which drops every cache."""
        current = fingerprint(self.model)
        with self._lock:
            if self._built is None or self._built[0] != current:
                self._built = None  # frees the old pool first
                self._built = current, Assembly.of(self.model, self._settings)
            return self._built[1]

    def _call(self, assembly: Assembly, arguments: Mapping[str, Any]) -> Call:
        tokenizer = getattr(self.processor, "tokenizer", None)

        def detokenize(tokens: list[int]) -> str:
            return str(tokenizer.decode(tokens, skip_special_tokens=True)).strip() if tokenizer else ""

        return Call(Options(self.model, assembly.shell, tokenizer, arguments), assembly.limits, detokenize)

    @cached_property
    def _reader(self) -> Reader:
        if not hasattr(self.processor, "tokenizer"):
            raise InputError("this needs the model's processor, as in Engine(model, processor)")
        limits, budget = (
            self._assembly().limits,
            min(self._settings.budget(torch.device("cpu")), _PIXEL_BYTES),
        )
        return Reader(self.processor, limits.image_token, limits.context, budget)


def _is_list(messages: Any) -> bool:
    return isinstance(messages, list | tuple) and all(isinstance(item, list | tuple) for item in messages)


def _each(method: Methods, rows: int) -> list[AnyMethod]:
    if not isinstance(method, list | tuple):
        return [resolve(method)] * rows  # type: ignore[arg-type]
    if len(method) != rows:
        raise InputError(f"method lists {len(method)} methods for {rows} requests; give one, or one for each")
    return [resolve(one) for one in method]


def _variants(method: AnyMethod, assembly: Assembly) -> list[Variant]:
    methods = [method] if isinstance(method, Method) else method.streams().values()
    return [variant for one in methods for variant in one.plan(Context(assembly.limits.depth)).variants]
