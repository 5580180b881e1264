"""Tells one set of weights from another, since a model's name stays when its branch or folder changes."""

import hashlib
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from ..methods.checkpoint import weight_samples

_SAMPLES = 64


def identify(model: Any, revision: str | None) -> dict[str, str]:
    """The dtype, the Hub commit if there is one, and a digest of evenly spaced values of every weight."""
    samples = weight_samples(model, _SAMPLES)
    digests = [hashlib.sha256(sample.cpu().numpy().tobytes()).digest() for sample in samples]
    commit = _commit(model.name_or_path, revision)
    return {
        "dtype": dtype_name(model),
        **({"commit": commit} if commit else {}),
        # Sorted, because releases of transformers name and order the weights differently.
        "weights": hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16],
    }


def dtype_name(model: Any) -> str:
    """The model's dtype as `--dtype` takes it."""
    return str(model.dtype).removeprefix("torch.")


def _commit(name: str, revision: str | None) -> str | None:
    try:
        config = (
            None if Path(name).is_dir() else try_to_load_from_cache(name, "config.json", revision=revision)
        )
    except HFValidationError:
        return None
    return Path(config).parent.name if isinstance(config, str) else None
