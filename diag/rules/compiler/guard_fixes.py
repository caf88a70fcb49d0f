"""What to do about a recompile depends on the guard that failed."""

from collections import Counter

from diag.evidence import GuardChange, Signal

_AS_A_TENSOR = "Pass the number as a tensor, or keep it in a buffer."
_FIXES = {
    GuardChange.GRAD_MODE: "Training and evaluation each need their own compiled code. Compiling once for "
    "each is harmless.",
    GuardChange.SETTING: "Keep that setting the same for every call.",
    GuardChange.LAZY_ATTRIBUTE: "Build that attribute in __init__, not in the first call.",
    GuardChange.SHAPE: "Compile with dynamic=True, or pad to a few fixed sizes. A size of 0 or 1 always gets its own "
    "code.",
    GuardChange.LAYOUT: "Call .contiguous() on that input before the compiled call.",
    GuardChange.DTYPE: "Give that input one dtype, rank and device before the call.",
    GuardChange.LENGTH: "Stack the list into one tensor, or keep its length fixed.",
    GuardChange.INTEGER: _AS_A_TENSOR,
    GuardChange.NUMBER: _AS_A_TENSOR,
    GuardChange.OBJECT: "A string or an object cannot become a tensor. Keep it out of the compiled function, or reuse "
    "the same one.",
    GuardChange.LOOP_BOUND: "Dynamo unrolls the loop, so its bounds are constants even in a tensor. Replace the loop "
    "with a slice or a mask.",
}


def cause_and_fix(group: list[Signal], is_repeated: bool) -> tuple[str | None, str | None]:
    change = Counter(signal.change for signal in group for _ in range(signal.count)).most_common(1)[0][0]
    if change != GuardChange.INTEGER:
        return (change.value, _FIXES[change]) if change else (None, None)
    once = "Dynamo treats an integer that has changed as variable from then on, so one recompile is harmless."
    return GuardChange.NUMBER.value, _FIXES[change] if is_repeated else once
