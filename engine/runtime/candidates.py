"""The token sequences that stand for each candidate answer."""

import re
from collections.abc import Callable, Mapping, Sequence

from ..errors import InputError

Candidates = Sequence[str] | Mapping[str, Sequence[str]]
"""The answers, or each answer's own surface forms."""
Form = tuple[int, ...]

_NUMBER = re.compile(r"\s*[+-]?\.?\d[\d,.]*\s*")


def token_forms(candidates: Candidates, encode: Callable[[str], Form]) -> dict[str, list[Form]]:
    """Returns each candidate's token sequences: only the single tokens, if every candidate has one."""
    listed = isinstance(candidates, list | tuple | Mapping)
    if not listed or not all(isinstance(name, str) and name.strip() for name in candidates):
        raise InputError(f"candidates must be a list of non-empty texts, not {candidates!r}")
    if not 1 < len(set(candidates)) == len(candidates):
        raise InputError(f"candidates must be at least two different texts, not {list(candidates)}")
    whole = {}
    for name in candidates:
        cases = (name, name.lower(), name.capitalize(), name.upper())
        texts = (
            candidates[name] if isinstance(candidates, Mapping) else [s + c for c in cases for s in ("", " ")]
        )
        if isinstance(texts, str) or not texts or not all(isinstance(text, str) and text for text in texts):
            raise InputError(f"the forms of {name!r} must be a list of non-empty texts, not {texts!r}")
        whole[name] = sorted({encode(text) for text in texts})
    single: dict[str, list[Form]] = {
        name: [form for form in forms if len(form) == 1] for name, forms in whole.items()
    }
    return single if all(single.values()) and not any(map(_NUMBER.fullmatch, candidates)) else whole
