"""What each method is: branches, weights, a mask and a trigger. No loops and no devices."""

from .degraded import Blank, Blur
from .gated import GatedTPCD
from .htdc import HTDC
from .icd import ICD
from .no_image import M3ID, PAI
from .plain import Plain
from .tpcd import TPCD, Pressure, Safe
from .vcd import VCD

__all__ = [
    "HTDC",
    "ICD",
    "M3ID",
    "PAI",
    "TPCD",
    "VCD",
    "Blank",
    "Blur",
    "GatedTPCD",
    "Plain",
    "Pressure",
    "Safe",
]
