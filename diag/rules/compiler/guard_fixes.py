"""What to do about a recompile depends on the guard that failed."""

import re

from diag.evidence import Signal

# The cause, the guard as diag words it, and the fix. The first that matches is taken.
_FIXES = (
    (
        "grad-mode",
        r"global setting changed \((grad_mode|.*inference)|requires_grad changed|^\S*\.training changed|dispatch key",
        "Training and evaluation each need their own compiled code. Once for each is harmless.",
    ),
    ("setting", r"global setting changed", "Keep that setting the same for every call."),
    (
        "lazy-attribute",
        r"self\S* is no longer None|hasattr",
        "Build that attribute in __init__, not in the first call.",
    ),
    (
        "shape",
        r"\.shape\[|\.size\(\)|\.stride\(\)",
        "Compile with dynamic=True, or pad to a few fixed sizes. A size of 0 or 1 always gets its own code.",
    ),
    ("layout", r"memory layout", "Call .contiguous() on that input before the compiled call."),
    ("dtype", r"^the (dtype|rank|device or mode) of", "Give that input one dtype, rank and device before the call."),
    ("length", r"^len\(", "Stack the list into one tensor, or keep its length fixed."),
    ("number", r"changed from -?\d[\d.e+-]* to -?\d", "Pass the number as a tensor, or keep it in a buffer."),
    (
        "object",
        r"changed from ['\"]|another object|the type of",
        "A string or an object cannot become a tensor. Keep it out of the compiled function, or reuse the same one.",
    ),
)
_LOOP_BOUND = (
    "loop-bound",
    "Dynamo unrolls the loop, so its bounds are constants even in a tensor. Replace the loop with a slice or a mask.",
)


def cause_and_fix(group: list[Signal], is_repeated: bool) -> tuple[str | None, str | None]:
    signal = max(group, key=lambda each: sum(other.count for other in group if other.text[:12] == each.text[:12]))
    cause, fix = next(((c, fix) for c, pattern, fix in _FIXES if re.search(pattern, signal.text)), (None, None))
    if cause in ("number", "shape", None) and re.search(r"\brange\(|^while\b", signal.at.source or ""):
        return _LOOP_BOUND
    if cause == "number" and not is_repeated and "." not in signal.text.partition("changed")[2]:
        return cause, "Dynamo treats an integer that has changed as variable from then on, so once is harmless."
    return cause, fix
