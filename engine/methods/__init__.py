"""What each method is: branches, weights, a mask and a trigger. No loops and no devices."""

from .brief import Brief
from .combined import Combined
from .deco import DeCo
from .degraded import Blank, Blur
from .devils import Devils
from .dola import DoLa
from .gated import GatedTPCD
from .htdc import HTDC
from .icd import ICD
from .negative import Negative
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
    "Brief",
    "Combined",
    "DeCo",
    "Devils",
    "DoLa",
    "GatedTPCD",
    "Negative",
    "Plain",
    "Pressure",
    "Safe",
]
