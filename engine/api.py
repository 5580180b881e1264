"""The names that `import contrafuse` offers."""

from .analysis import Calibration
from .engine import Engine, Task
from .errors import InputError
from .methods import (
    HTDC,
    ICD,
    M3ID,
    PAI,
    TPCD,
    VCD,
    Blank,
    Blur,
    Brief,
    Combined,
    DeCo,
    Devils,
    DoLa,
    GatedTPCD,
    Negative,
    Plain,
    Pressure,
    Safe,
)
from .methods.gated import Verdict
from .methods.plan import Chance, Context, Contrast, Method, Plan, StepLogits, Variant
from .rules import AttentionEdit, Confidence, Hesitation, Margin
from .runtime.handle import Handle
from .runtime.reply import Choice, Reply, Stats, Step

__all__ = [
    "HTDC",
    "ICD",
    "M3ID",
    "PAI",
    "TPCD",
    "VCD",
    "AttentionEdit",
    "Blank",
    "Blur",
    "Brief",
    "Calibration",
    "Chance",
    "Choice",
    "Combined",
    "Confidence",
    "Context",
    "Contrast",
    "DeCo",
    "Devils",
    "DoLa",
    "Engine",
    "GatedTPCD",
    "Handle",
    "Hesitation",
    "InputError",
    "Margin",
    "Method",
    "Negative",
    "Plain",
    "Plan",
    "Pressure",
    "Reply",
    "Safe",
    "Stats",
    "Step",
    "StepLogits",
    "Task",
    "Variant",
    "Verdict",
]
