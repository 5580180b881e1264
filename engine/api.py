"""The names that `import contrafuse` offers."""

from contrafuse.analysis import Calibration
from contrafuse.engine import Engine, Task
from contrafuse.errors import InputError
from contrafuse.methods import HTDC, ICD, M3ID, PAI, TPCD, VCD, Blank, Blur, GatedTPCD, Plain, Pressure, Safe
from contrafuse.methods.gated import Verdict
from contrafuse.methods.plan import Context, Contrast, Method, Plan, Variant
from contrafuse.runtime.reply import Choice, Reply, Stats, Step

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
