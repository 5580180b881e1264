"""The engine and the transformers peers, each as a function that answers once and times itself.

Through `generate`, the processor runs before the clock for everyone; through `chat`, on it for everyone.
"""

import time
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from statistics import fmean
from typing import Any, cast

import torch
import transformers
from torch import Tensor

from contrafuse.decoding import Decoding
from contrafuse.engine import Engine, Task
from contrafuse.methods import Plain
from contrafuse.methods.plan import Method
from contrafuse.methods.registry import AnyMethod
from contrafuse.runtime.reply import Reply, Step

from .. import baseline
from ..baseline.edit import editing_method
from ..baseline.loop import Inputs, now
from .cases import Case
from .sample import Run, Sample
from .settings import Entrant
from .workload import Pretrained, Workload, stacked

_SEED = 0
"""Every entrant's, for sampling and for a random trigger."""


def takes_part(entrant: Entrant, case: Case) -> bool:
    if entrant.kind == "engine":
        return True
    if entrant.kind in ("generate", "llama"):
        return type(case.method) is Plain
    return case.judged_by == case.label and not (entrant.kind == "compiled" and editing_method(case.method))


def wrap(workload: Workload, entrant: Entrant) -> Engine:
    settings: dict[str, Any] = {"backend": entrant.backend, "runner": entrant.runner, "frozen": True}
    settings["quantize"] = entrant.quantize
    if entrant.draft_tokens is not None:
        settings["draft_tokens"] = entrant.draft_tokens
    return Engine(workload.model, workload.processor, max_batch=workload.settings.batch, **settings)


def asker(
    workload: Workload, engine: Engine, entrant: Entrant, method: AnyMethod
) -> Callable[..., list[Reply]]:
    """A call of the engine on the benchmark's requests."""
    numbers = range(entrant.requests)
    options = {"max_new_tokens": workload.settings.new_tokens, "seed": _SEED, **entrant.decoding.arguments()}
    options |= {} if entrant.logprobs is None else {"logprobs": entrant.logprobs}
    if chat := _chatting(workload):
        conversations = [chat.conversation(number) for number in numbers]
        options |= chat.prompting
        if entrant.submits:
            task = Task(conversations[0], method, options.pop("seed"), options=options)
            return lambda: [cast(Reply, engine.submit(task).result())]
        return lambda **more: engine.chat(conversations, method, **options, **more)
    built = [workload.for_engine(engine, method, number) for number in numbers]
    options |= stacked([workload.given(number) for number in numbers])
    options["branch_inputs"] = {name: stacked([own[name] for own in built]) for name in built[0]}
    return lambda **more: (
        engine.generate(method=method, return_dict_in_generate=True, **options, **more).replies
    )


def engine_run(workload: Workload, engine: Engine, entrant: Entrant, method: AnyMethod) -> Run:
    ask = asker(workload, engine, entrant, method)

    def run() -> Sample:
        engine.clear_cache()
        if entrant.warm:
            ask()
        emitted: list[Step] = []
        watch = {"on_step": emitted.append} if entrant.requests > 1 else {}
        began = now(workload.model)
        replies = ask(**watch)
        total = now(workload.model) - began

        # The last request starts last, so its steps hold no other's first prefill.
        last, timings = replies[-1], replies[-1].stats.timings
        span, width = timings.total - timings.first_token, float(entrant.requests)
        if emitted and timings.steps and not last.gate:
            # Counted, since requests that do not fit at once run in waves.
            started = next(at for at, step in enumerate(emitted) if step is last.steps[0])
            width = (len(emitted) - 1 - started) / len(timings.steps)
        rate = fmean(reply.stats.trigger_rate for reply in replies)
        passes, triggered = last.stats.forward_passes, [step.triggered for step in last.steps]
        return Sample(last.token_ids, timings.steps, total, span, passes, rate, width, triggered=triggered)

    return run


def peer_run(workload: Workload, entrant: Entrant, method: AnyMethod, schedule: Sequence[bool] = ()) -> Run:
    """`schedule` is the engine's triggers. Left to itself, a peer would round differently and have others."""
    if entrant.kind == "generate":
        return _generate_run(workload, entrant)
    assert isinstance(method, Method)
    model, new_tokens, chat = workload.model, workload.settings.new_tokens, _chatting(workload)
    ready = {} if chat else workload.for_baseline(method, 0)

    def prepare() -> Inputs:
        return chat.deferred(method, 0) if chat else ready

    if entrant.decoding.num_beams > 1:
        return _beam_run(workload, entrant.decoding, method, prepare)

    def run() -> Sample:
        options = {"schedule": schedule, "seed": _SEED, **_loop_options(entrant.decoding, model.device)}
        began = now(model)
        if entrant.kind == "loop":
            trace = baseline.decode(model, prepare(), method, new_tokens, **options)
        else:
            compiled = entrant.kind == "compiled"
            trace = baseline.decode_batched(model, prepare(), method, new_tokens, compiled, **options)
        total = now(model) - began
        span, rate = trace.total_s - trace.first_token_s, fmean(step.triggered for step in trace.steps)
        return Sample(trace.token_ids, trace.decode_s, total, span, trace.forward_passes, rate)

    return run


def _beam_run(workload: Workload, decoding: Decoding, method: Method, prepare: Callable[[], Inputs]) -> Run:
    """The baseline's beams follow no schedule, since each has its own trigger."""
    model, new_tokens = workload.model, workload.settings.new_tokens
    options = _loop_options(decoding, model.device)

    def run() -> Sample:
        began = now(model)
        search = baseline.beam_search(model, prepare(), method, new_tokens, decoding.num_beams, **options)
        total, steps = now(model) - began, search.step_s[1:]
        rate = fmean(chain.from_iterable(search.triggered))
        return Sample(list(search.beams[0].token_ids), steps, total, sum(steps), search.forward_passes, rate)

    return run


class _Stopwatch:
    """A streamer, whose first call brings the prompt. Beam search takes none, so there it is a criterion."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())  # they are on the host by now

    def end(self) -> None:
        del self.times[0]

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        self.put(input_ids[:, -1].cpu())
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def _generate_run(workload: Workload, entrant: Entrant) -> Run:
    def process() -> dict[str, Any]:
        return stacked([workload.given(number) for number in range(entrant.requests)])

    model, ready = workload.model, None if _chatting(workload) else process()
    options = {"max_new_tokens": workload.settings.new_tokens, **entrant.decoding.arguments()}

    @torch.inference_mode()
    def run() -> Sample:
        torch.manual_seed(_SEED)
        watch, began = _Stopwatch(), now(model)
        inputs = ready or process()
        timer = {"stopping_criteria": [watch]} if entrant.decoding.num_beams > 1 else {"streamer": watch}
        ids = model.generate(**inputs, **options, **timer)
        total, times = now(model) - began, watch.times
        tokens = ids[-1, inputs["input_ids"].shape[1] :].tolist()
        steps = [later - earlier for earlier, later in pairwise(times)]
        return Sample(tokens, steps, total, times[-1] - times[0], len(times), 0.0, entrant.requests)

    return run


def _loop_options(decoding: Decoding, device: torch.device) -> dict[str, Any]:
    """What transformers builds from the same settings."""
    options: dict[str, Any] = {}
    if decoding.repetition_penalty != 1:
        options["processors"] = [transformers.RepetitionPenaltyLogitsProcessor(decoding.repetition_penalty)]
    if decoding.temperature:
        warpers: list[tuple[Any, float, float]] = [
            (transformers.TemperatureLogitsWarper, decoding.temperature, 1),
            (transformers.TopKLogitsWarper, decoding.top_k, 0),
            (transformers.TopPLogitsWarper, decoding.top_p, 1),
        ]
        options["warpers"] = [warper(value) for warper, value, neutral in warpers if value != neutral]
        options["generator"] = torch.Generator(device).manual_seed(_SEED)
    return options


def _chatting(workload: Workload) -> Pretrained | None:
    return cast(Pretrained, workload) if workload.settings.interface == "chat" else None
