from dataclasses import dataclass

import contrafuse as cf


@dataclass(frozen=True)
class Mine(cf.TPCD):
    alpha: float = 3.0
