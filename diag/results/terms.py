"""The words and limits that the records share."""

import re
from typing import Literal

SCHEMA_VERSION = 1
PARTS = ("kernel", "communication", "memory", "launch", "host", "unknown")
Status = Literal["ok", "failed", "unavailable"]
Basis = Literal["observed", "predicted"]
Verdict = Literal["faster", "slower", "same"]
Setting = str | int | float | bool | None
IGNORE_COMMENT = re.compile(r"#\s*diag:\s*ignore\[([^\]]*)\]")
NOISE = "noise"  # the cause that stands for all those too small to tell apart
SAME_WITHIN = 0.03  # identical processes differ by about this much, from memory layout alone
