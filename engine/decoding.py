"""How commands, benchmarks and the server pick tokens: as their own options say, on any checkpoint."""

from dataclasses import dataclass
from typing import Any

from .errors import InputError


@dataclass(frozen=True)
class Decoding:
    temperature: float = 0.0
    top_k: int = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    num_beams: int = 1

    def __post_init__(self) -> None:
        if not self.temperature and (self.top_p, self.top_k) != (Decoding.top_p, Decoding.top_k):
            raise InputError("--top-p and --top-k apply only to sampling; give a --temperature too")
        if self.repetition_penalty <= 0:
            raise InputError(f"--repetition-penalty must be above 0, not {self.repetition_penalty}")
        if self.num_beams > 1 and self.temperature:
            raise InputError("--num-beams does not sample; leave out --temperature")

    def arguments(self) -> dict[str, Any]:
        """Returns those of `model.generate` that differ from transformers' own defaults."""
        changed = {name: value for name, value in vars(self).items() if value != getattr(Decoding, name)}
        return {"do_sample": bool(self.temperature), **changed}

    def options(
        self, max_new_tokens: int, logprobs: int | None = None, defaults_version: int | None = None
    ) -> dict[str, Any]:
        """Returns the options of `Engine.chat`. A run of version 1 follows the checkpoint's config."""
        options = {"max_new_tokens": max_new_tokens, **self.arguments()}
        options |= {} if defaults_version == 1 else {"use_model_defaults": False}
        return options | ({} if logprobs is None else {"logprobs": logprobs})


GREEDY = Decoding()
