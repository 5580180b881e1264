"""What `/metrics` reports."""

from collections.abc import Sequence
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..engine import Engine
from ..runtime.reply import Stats, Step

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)
_TOKEN_RATES = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace="contrafuse", registry=self.registry)
        gauge = partial(Gauge, namespace="contrafuse", registry=self.registry)
        histogram = partial(Histogram, namespace="contrafuse", registry=self.registry)
        self.requests = counter("requests", "Chat completions that have ended, by status.", ["status"])
        self.waiting = gauge("requests_waiting", "Requests that are being read, or wait for the engine.")
        self.running = gauge("requests_running", "Requests that the engine has.")
        self._first_token = histogram(
            "time_to_first_token_seconds", "From a request's arrival to an answer's start.", buckets=_SECONDS
        )
        self._rate = histogram(
            "tokens_per_second", "An answer's speed after its start.", buckets=_TOKEN_RATES
        )
        self._tokens = counter("generated_tokens", "Tokens of answers.")
        self._triggered = counter("triggered_tokens", "Those at which the method's rule applied.")
        self._prompt = counter("prompt_tokens", "Prompt tokens of finished answers, by source.", ["source"])
        cache = gauge("kv_cache_tokens", "The KV cache: in use, kept for reuse, and its budget.", ["state"])
        for state in engine.cache_use._fields:
            cache.labels(state).set_function(partial(lambda name: getattr(engine.cache_use, name), state))

    def count(self, steps: Sequence[Step]) -> None:
        self._tokens.inc(len(steps))
        self._triggered.inc(sum(step.triggered for step in steps))

    def time(self, first_token: float, tokens: int, decoding: float) -> None:
        self._first_token.observe(first_token)
        if tokens > 1 and decoding > 0:
            self._rate.observe((tokens - 1) / decoding)

    def reuse(self, stats: Stats) -> None:
        self._prompt.labels("computed").inc(stats.prefill_tokens)
        self._prompt.labels("cache").inc(stats.reused_tokens)
