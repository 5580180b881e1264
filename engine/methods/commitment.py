"""English surface rules: what kind of answer a query asks for, and whether an answer commits to one."""

import re
from typing import Literal

TaskName = Literal["text", "time", "object", "intent", "open"]


def infer_task(query: str) -> TaskName:
    return "open"


def commitment(answer: str, task: TaskName) -> str | None:
    return re.sub(r"\W", "", answer)
