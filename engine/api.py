"""The names that `import contrafuse` offers."""

from .analysis import Calibration
from .engine import Engine, Task
from .errors import InputError
from .methods import HTDC, ICD, M3ID, PAI, TPCD, VCD, Blank, Blur, GatedTPCD, Plain, Pressure, Safe
from .methods.gated import Verdict
from .methods.plan import Context, Contrast, Method, Plan, Variant
from .runtime.handle import Handle
from .runtime.reply import Choice, Reply, Stats, Step

__all__ = [
    "HTDC",
    "ICD",
    "M3ID",
    "PAI",
    "TPCD",
    "VCD",
    "Blank",
    "Blur",
    "Calibration",
    "Choice",
    "Context",
    "Contrast",
    "Engine",
    "GatedTPCD",
    "Handle",
    "InputError",
    "Method",
    "Plain",
    "Plan",
    "Pressure",
    "Reply",
    "Safe",
    "Stats",
    "Step",
    "Task",
    "Variant",
    "Verdict",
]
