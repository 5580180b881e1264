"""What a decoding step takes and returns, for every backend. Needs torch only.

A step decides one token for each `Row`. With float32 logits z:

    s = z_main + w · Σ_b a_b · (z_main − z_b)      on plausible tokens; −inf elsewhere

w is 1 for a row without a trigger. A row whose trigger does not fire is plain: s = z_main, unmasked.
Where z_main is −inf so is s, and a lone plausible token scores z_main. Ties go to the lower token id.
"""

from .edits import AttentionEdit
from .rows import Confidence, Decision, Hesitation, Lens, Margin, Row, Trigger
from .table import Column, Extent, Reach, Rules

__all__ = [
    "AttentionEdit",
    "Column",
    "Confidence",
    "Decision",
    "Extent",
    "Hesitation",
    "Lens",
    "Margin",
    "Reach",
    "Row",
    "Rules",
    "Trigger",
]
