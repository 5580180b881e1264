"""What each method is: branches, weights, a mask and a trigger. No loops and no devices."""

from contrafuse.methods.degraded import Blank, Blur
from contrafuse.methods.gated import GatedTPCD
from contrafuse.methods.htdc import HTDC
from contrafuse.methods.icd import ICD
from contrafuse.methods.no_image import M3ID, PAI
from contrafuse.methods.plain import Plain
from contrafuse.methods.tpcd import TPCD, Pressure, Safe
from contrafuse.methods.vcd import VCD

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
