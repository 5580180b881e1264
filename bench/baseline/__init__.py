"""Each method as a careful researcher would write it on transformers.

Every branch has its own image encoding, KV cache and forward passes. This is both the yardstick of the
benchmarks and the oracle of the tests, so it shares no logic with the engine: of a method it reads only
the name and the fields.
"""

from .batched import decode_batched
from .beams import Beam, Search, beam_search
from .choice import Choice, choose
from .loop import decode, generate
from .prompts import branch_inputs
from .trace import Step, Trace

__all__ = [
    "Beam",
    "Choice",
    "Search",
    "Step",
    "Trace",
    "beam_search",
    "branch_inputs",
    "choose",
    "decode",
    "decode_batched",
    "generate",
]
