"""The names that `import contrafuse` offers."""

from contrafuse.errors import InputError
from contrafuse.methods import HTDC, ICD, M3ID, PAI, TPCD, VCD, Blank, Blur, Plain, Pressure, Safe
from contrafuse.methods.plan import Context, Contrast, Method, Plan, Variant

__all__ = [
    "HTDC",
    "ICD",
    "M3ID",
    "PAI",
    "TPCD",
    "VCD",
    "Blank",
    "Blur",
    "Context",
    "Contrast",
    "InputError",
    "Method",
    "Plain",
    "Plan",
    "Pressure",
    "Safe",
    "Variant",
]
