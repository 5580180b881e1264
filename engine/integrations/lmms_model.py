"""lmms-eval's `--model contrafuse`: its generation tasks, with any method."""

import json
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NoReturn

import torch
from lmms_eval.api.instance import GenerationResult, Instance, TokenCounts
from lmms_eval.api.model import lmms

from ..datasets.progress import progress
from ..datasets.requests import row_seed
from ..engine import Engine, Task
from ..errors import InputError
from ..methods.registry import literal, parse
from ..prompts.messages import with_system
from ..runtime.reply import Reply

_LOADING = (
    *("revision", "dtype", "quantize", "trust_remote_code"),
    *("backend", "runner", "cache_bytes", "max_batch", "draft_tokens"),
)
_PROMPTING = {"processor.": "processor_kwargs", "template.": "chat_template_kwargs"}
_SAMPLING = ("temperature", "top_p", "top_k", "min_p")
_DECODING = ("max_new_tokens", "min_new_tokens", "repetition_penalty", "no_repeat_ngram_size", "num_beams")
# lmms-eval gives this `until` to every task that sets none, and its own transformers model ignores it.
_DEFAULT_STOPS = ["\n\n"]
_DEFAULT_TOKENS = 4096  # as in that model


class Contrafuse(lmms):  # type: ignore[misc]
    is_simple = False

    def __init__(
        self,
        pretrained: str,
        method: str = "htdc",
        *,
        device: str | None = None,
        system_prompt: str | None = None,
        seed: int = 0,
        batch_size: object = None,
        max_batch_size: int | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are the engine's, `processor.KEY`, `template.KEY`, and the method's.

        `batch_size` has no meaning under continuous batching, but lmms-eval always passes it.
        """
        super().__init__()
        loading: dict[str, Any] = {"max_batch": int(max_batch_size)} if max_batch_size else {}
        loading |= {key: settings.pop(key) for key in _LOADING if key in settings}
        if "revision" in loading:  # lmms-eval makes a number of whatever looks like one
            loading["revision"] = str(loading["revision"])
        self._prompting = {option: _taken(settings, prefix) for prefix, option in _PROMPTING.items()}
        self._method = parse(method, [f"{key}={value}" for key, value in settings.items()])
        self._system, self._seed = system_prompt and self._resolve_system_prompt(system_prompt), seed
        if device in (None, "cuda") and torch.cuda.is_available():  # under a launcher, a GPU for each process
            device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        self.engine = Engine.from_pretrained(str(pretrained), device=device, frozen=True, **loading)
        self.device = self.engine.model.device

    def generate_until(self, requests: Sequence[Instance]) -> list[GenerationResult]:
        """Requests with equal generation options are batched together. The first that fails stops the run."""
        alike: defaultdict[str, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            alike[json.dumps(request.args[2], sort_keys=True, default=repr)].append(index)
        results = {}
        with progress("Answering" if self.rank == 0 else None, 0, len(requests)) as show:
            for indices in alike.values():
                group = [requests[index] for index in indices]
                asked = group[0].args[2]
                replies = self.engine.stream(self._tasks(group), **self._prompting, **_options(asked))
                with closing(replies):
                    for at, reply in replies:
                        if isinstance(reply, Exception):
                            reply.add_note(f"in document {group[at].doc_id} of {group[at].task_name}")
                            raise reply
                        assert isinstance(reply, Reply)
                        counts = TokenCounts(output_tokens=len(reply.token_ids))
                        results[indices[at]] = GenerationResult(
                            _until(reply.text, asked.get("until")), counts
                        )
                        show(len(results))
        return [results[index] for index in range(len(requests))]

    def clean(self) -> None:
        """Called when all is answered, to make room for a judge. The base class drops only torch modules."""
        del self.engine
        super().clean()

    def loglikelihood(self, requests: Sequence[Instance]) -> NoReturn:
        """lmms-eval itself refuses these tasks to a chat model. `choose` ranks, but gives no likelihood."""
        raise InputError("contrafuse runs tasks whose output_type is generate_until, not loglikelihood")

    def generate_until_multi_round(self, requests: Sequence[Instance]) -> NoReturn:
        raise InputError("contrafuse runs tasks whose output_type is generate_until, not multi-round ones")

    def _tasks(self, requests: Sequence[Instance]) -> Iterator[Task]:
        """One at a time, since reading a document decodes its images."""
        repeats: Counter[tuple[str, int]] = Counter()
        for request in requests:
            _, to_messages, _, document, task, split = request.args
            messages = to_messages(self.task_dict[task][split][document])
            repeats[task, document] += 1
            seed = row_seed(self._seed, task, document, repeats[task, document])
            yield Task(with_system(messages, self._system) if self._system else messages, self._method, seed)


def _taken(settings: dict[str, Any], prefix: str) -> dict[str, Any]:
    keys = [key for key in settings if key.startswith(prefix)]
    return {key.removeprefix(prefix): literal(str(settings.pop(key))) for key in keys}


def _options(asked: Mapping[str, Any]) -> dict[str, Any]:
    """A task's generation_kwargs for the engine. As in lmms-eval's own models, a temperature decides."""
    if stray := asked.keys() - {*_SAMPLING, *_DECODING, "do_sample", "until"}:
        warnings.warn(f"contrafuse ignores the generation_kwargs {', '.join(sorted(stray))}", stacklevel=2)
    samples = bool(asked.get("temperature", asked.get("do_sample")))
    names = (*_DECODING, *(_SAMPLING if samples else ()))
    given = {name: asked[name] for name in names if asked.get(name) is not None}
    return {"max_new_tokens": _DEFAULT_TOKENS, "do_sample": samples, **given}


def _until(text: str, stops: str | Sequence[str] | None) -> str:
    if not stops or stops == _DEFAULT_STOPS:
        return text
    starts = (text.find(stop) for stop in ([stops] if isinstance(stops, str) else stops) if stop)
    return text[: min((at for at in starts if at >= 0), default=None)]
