"""The public face: a wrapped model that generates, chats and chooses with any method."""

import inspect
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Self, overload

import torch
from torch import Tensor

from . import analysis, loading, qformer
from .errors import InputError
from .methods.parameters import Count, Range, Share, check
from .methods.plan import Context, Method, Plan
from .methods.registry import AnyMethod, MethodLike, resolve
from .ops.contract import LONGEST_DRAFT
from .ops.select import BackendName
from .prompts.text_processor import tokenizer_of
from .runtime.candidates import Candidates
from .runtime.choice import Aggregate
from .runtime.client import ending_streamer, ordered, run_jobs
from .runtime.core import EngineCore
from .runtime.custom_generate import custom_generate
from .runtime.guidance import guided
from .runtime.handle import Handle
from .runtime.job import Job
from .runtime.kv_cache import CacheUse
from .runtime.options import GenerationOptions
from .runtime.outputs import generate_output
from .runtime.reply import Choice, Reply
from .runtime.tasks import Messages, Task, TaskReader, jobs_for_tokens, refuse_generation_options
from .workers.select import Quantization, RunnerName, WorkerSettings

__all__ = ["BranchPrompt", "Engine", "Task"]

Methods = MethodLike | Sequence[MethodLike]
Keywords = Mapping[str, Any] | None
Results = Generator[tuple[int, Reply | Choice | Exception], None, None]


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
        quantize: Quantization = None,
        draft_tokens: int = LONGEST_DRAFT,
        frozen: bool = False,
    ) -> None:
        """`frozen` promises that the model will not change, so that calls need not read its weights."""
        settings = WorkerSettings(backend, runner, cache_bytes, quantize)
        check("draft_tokens", draft_tokens, Annotated[int, Range(0)])
        check("max_batch", max_batch, Count)
        check("frozen", frozen, bool)
        self.model, self.processor = loading.unwrap(model), processor
        self.quantize = quantize
        self._settings = settings, max_batch, draft_tokens, frozen
        self._core = EngineCore(self.model, *self._settings)

    @classmethod
    def from_pretrained(
        cls,
        name: str,
        *,
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        quantize: Quantization = None,
        **settings: Any,
    ) -> Self:
        """Loads on CUDA if there is one, in the checkpoint's dtype unless that is slow on this CPU.

        `settings` are the engine's own, and any other arguments of transformers' `from_pretrained`.
        """
        own = {key: settings.pop(key) for key in inspect.signature(Engine).parameters if key in settings}
        model, processor = loading.load(
            name, dtype, device, revision, trust_remote_code, quantize, **settings
        )
        return cls(model, own.pop("processor", processor), quantize=quantize, **own)

    @property
    def backend(self) -> str:
        return self._described().backend

    @property
    def runner(self) -> str:
        return self._described().scheduler.worker.name

    @property
    def runner_reason(self) -> str:
        return self._described().reason

    @property
    def tokenizer(self) -> Any:
        """The processor's, or the processor itself if the model is text-only."""
        return tokenizer_of(self.processor)

    @property
    def takes_images(self) -> bool:
        return getattr(self.processor, "image_processor", None) is not None

    @property
    def cache_use(self) -> CacheUse:
        """Any thread may read this, and it waits for nothing. On the transformers runner it is all zeros."""
        return self._core.scheduler.cache.use

    @property
    def custom_generate(self) -> Callable[..., Any]:
        """For `model.generate(custom_generate=...)`, which then takes the arguments of `generate`."""
        return custom_generate(loading.unwrap(self.model), self.generate)

    def clear_cache(self) -> None:
        """Forgets pixels, image features, KV and earlier answers. Running requests compute theirs again."""
        self._current().clear()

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
        """Does what `model.generate` does, with a method for all rows or one for each."""
        with ending_streamer(arguments.get("streamer")):
            began, core = time.perf_counter(), self._current()
            if core.model.config.model_type in qformer.FAMILIES:
                arguments = qformer.with_prompt(core.model, inputs, arguments)
            elif inputs is not None and arguments.setdefault("input_ids", inputs) is not inputs:
                raise InputError("both inputs and input_ids were given; pass one")
            arguments["generation_config"] = generation_config
            options = GenerationOptions(core.model, self.tokenizer, arguments)
            built = branch_inputs or {}
            sources = core.rows(self.processor, options.inputs, built)
            methods = _each(method, len(sources))
            names = (v.name for one in methods for plan in _plans(one, core) for v in plan.variants)
            if unused := built and set(built) - set(names):
                raise InputError(f"branch_inputs names {sorted(unused)}, which the method has no branch for")
            if options.guidance_scale is not None:
                methods, built = guided(options, methods)
                sources = core.rows(self.processor, options.inputs, built)
            ids, jobs = jobs_for_tokens(sources, methods, seed, options, core.limits, began)
            ordered(run_jobs(core.driver, jobs))
        return generate_output(ids, jobs, options)

    @overload
    def chat(self, messages: Messages, method: MethodLike = "plain", **options: Any) -> Reply: ...
    @overload
    def chat(
        self, messages: Sequence[Messages], method: Methods = "plain", **options: Any
    ) -> list[Reply]: ...
    def chat(
        self, messages: Any, method: Methods = "plain", *, seed: int | None = None, **options: Any
    ) -> Any:
        """Returns a conversation's reply, or a list of them for a list. The options are those of `stream`."""
        with ending_streamer(options.get("streamer")):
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
        seed: int | None = None,
        **options: Any,
    ) -> Any:
        """Scores the candidate answers instead of generating one. Only a random trigger uses the seed."""
        refuse_generation_options(options)
        task = partial(Task, seed=seed, candidates=candidates, aggregate=aggregate)
        return self._answer(messages, method, task, options)

    def submit(self, task: Task) -> Handle:
        """Reads the task and its images now, raising any fault in them, and answers it in the background."""
        core = self._current()
        job = TaskReader(core, self.processor, {}, single=False).job(task)
        if job.on_step:
            raise InputError("submit takes no on_step; iterate over the handle for the steps")
        return Handle(core.driver, job, partial(_result, job))

    def stream(self, tasks: Iterable[Task], **options: Any) -> Results:
        """Gives each task's index and result as it finishes. A task that fails gives its error instead.

        Tasks are taken a few ahead of the model, and each is read whole when it is taken. The options are
        `processor_kwargs`, `chat_template_kwargs`, `logprobs` and the generation options of `generate`.
        """
        with ending_streamer(options.get("streamer")):
            yield from self._stream(self._current(), tasks, options)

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
        """Returns the keyword probabilities that HTDC sees, layer by layer, after these answer tokens."""
        core, htdc = self._current(), analysis.require_hesitation(resolve(method))
        prompt = core.conversation(self.processor, messages, keywords).given
        job = analysis.LensJob(prompt, token_ids, htdc, core.limits)
        ordered(run_jobs(core.driver, [job]))
        return job.result()

    def branches(
        self, messages: Messages, method: MethodLike, **keywords: Keywords
    ) -> dict[str, BranchPrompt]:
        """Returns each branch's prompt by name, the main one first. It takes the two `_kwargs` of `chat`."""
        core = self._current()
        source = core.conversation(self.processor, messages, keywords)
        variants = (
            variant for plan in _plans(resolve(method), core) for variant in source.fit(plan).variants
        )
        prompts = {variant.name: source.prompt(variant) for variant in variants}
        decode = self.tokenizer.decode
        return {name: BranchPrompt(decode(prompt.ids), prompt.inputs()) for name, prompt in prompts.items()}

    def _answer(
        self, messages: Any, method: Methods, task: Callable[..., Task], options: dict[str, Any]
    ) -> Any:
        core, conversations = self._current(), messages if _is_list(messages) else [messages]
        for conversation in conversations:
            core.reader(self.processor).check(conversation)
        tasks = [task(*pair) for pair in zip(conversations, _each(method, len(conversations)), strict=True)]
        results = ordered(self._stream(core, tasks, options))
        return results if _is_list(messages) else results[0]

    def _stream(self, core: EngineCore, tasks: Iterable[Task], options: Mapping[str, Any]) -> Results:
        single = isinstance(tasks, Sequence) and len(tasks) == 1
        reader = TaskReader(core, self.processor, options, single)
        background = core.driver.device.type != "cpu" and not single

        def jobs() -> Iterator[Job | Exception]:
            for task in tasks:
                try:
                    made: Job | Exception = reader.job(task)
                except Exception as error:
                    made = error
                yield made

        # A device decodes in the background while this thread reads tasks. A CPU has no cores to spare.
        with closing(run_jobs(core.driver, jobs(), background)) as ended:
            for index, job in ended:
                yield index, job if isinstance(job, Exception) else _result(job)

    def _described(self) -> EngineCore:
        """A callback may ask what runs its request, although it may not call the engine."""
        return self._core if self._core.driver.in_callback else self._current()

    def _current(self) -> EngineCore:
        """Returns the core, brought up to date with the model. Each public call does this once."""
        if self._core.process != os.getpid() or self._core.model is not self.model:
            self.model = loading.unwrap(self.model)
            self._core = EngineCore(self.model, *self._settings)
        else:
            self._core.refresh()
        return self._core


def _result(job: Job) -> Any:
    result = job.result()
    return result[0] if isinstance(result, list) else result


def _is_list(messages: Any) -> bool:
    return isinstance(messages, list | tuple) and all(isinstance(item, list | tuple) for item in messages)


def _each(method: Methods, rows: int) -> list[AnyMethod]:
    if not isinstance(method, list | tuple):
        return [resolve(method)] * rows  # type: ignore[arg-type]
    if len(method) != rows:
        raise InputError(f"method lists {len(method)} methods for {rows} requests; give one, or one for each")
    return [resolve(one) for one in method]


def _plans(method: AnyMethod, core: EngineCore) -> list[Plan]:
    methods = [method] if isinstance(method, Method) else method.streams().values()
    return [one.plan(Context(core.limits.depth, checkpoint=core.limits.checkpoint)) for one in methods]
