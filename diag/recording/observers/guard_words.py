"""Puts a failed Dynamo guard into plain words, and says what kind of thing changed."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from diag.evidence import GuardChange
from diag.privacy import quoted
from diag.recording.recorder import is_from_signal_handler

_SIZE = r"tensor '(.+?)' size mismatch at index (\d+)\. expected (\S+), actual (\d+)"
_DTYPE = r"tensor '(.+?)' (dtype|rank) mismatch\. expected (\w+), actual (\w+)"
# Dynamo's words, diag's, and what changed.
_PHRASES = (
    (_SIZE, r"\1.shape[\2] changed from \3 to \4", GuardChange.SHAPE),
    (r"tensor '(.+?)' stride mismatch.*", r"the memory layout of \1 changed", GuardChange.LAYOUT),
    (_DTYPE, r"the \2 of \1 changed from \3 to \4", GuardChange.DTYPE),
    (r"tensor '(.+?)' requires_grad mismatch.*", r"\1.requires_grad changed", GuardChange.GRAD_MODE),
    (r"tensor '(.+?)' dispatch key set mismatch.*", r"the device or mode of \1 changed", GuardChange.DTYPE),
    (r"GLOBAL_STATE changed: (grad_mode.*|.*inference.*)", r"a global setting changed (\1)", GuardChange.GRAD_MODE),
    (r"GLOBAL_STATE changed: (.+)", r"a global setting changed (\1)", GuardChange.SETTING),
    (r"___check_obj_id\((.+), \d+\).*", r"\1 is now another object", GuardChange.OBJECT),
    (r"___check_type_id\((.+), \d+\).*", r"the type of \1 changed", GuardChange.OBJECT),
    (r"(.+) is None$", r"\1 is no longer None", GuardChange.LAZY_ATTRIBUTE),
    (r".*hasattr\(.*", r"this guard failed: \g<0>", GuardChange.LAZY_ATTRIBUTE),
    (r".*\.(size|stride)\(\).*", r"this guard failed: \g<0>", GuardChange.SHAPE),
    (r".*", r"this guard failed: \g<0>", None),
)
_VALUES = {bool: None, int: GuardChange.INTEGER, float: GuardChange.NUMBER, str: GuardChange.OBJECT}


def explain_guard(reason: str, scope: Mapping[str, Any]) -> tuple[str, GuardChange | None]:
    guard = re.sub(r"^!?[\d/]+: ", "", reason.strip().splitlines()[0]).split("  #")[0].strip()
    guard = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", guard)
    plain, change = next((m.expand(words), change) for old, words, change in _PHRASES if (m := re.match(old, guard)))
    if equality := re.fullmatch(r"(.+?) == (.+)", guard):
        try:
            now = _value(ast.parse(equality[1], mode="eval").body, scope)
            plain = f"{equality[1]} changed from {equality[2]} to {quoted(repr(now), 40)}"
            change = GuardChange.LENGTH if guard.startswith("len(") else change or _VALUES.get(type(now))
        except Exception as error:  # the user's own attributes can raise anything
            if is_from_signal_handler(error):
                raise
            plain = f"{equality[1]} is no longer {equality[2]}"
    if re.search(r"\.training\b", guard):
        change = GuardChange.GRAD_MODE
    return quoted(re.sub(r"\._(modules|parameters|buffers)\['(\w+)'\]", r".\2", plain).strip(), 200), change


def _value(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    """Follows a path such as self.sizes[0], without running the guard as code."""
    if isinstance(node, ast.Name):
        return scope[node.id]
    if isinstance(node, ast.Attribute):
        return getattr(_value(node.value, scope), node.attr)
    if isinstance(node, ast.Subscript):
        return _value(node.value, scope)[ast.literal_eval(node.slice)]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "len":
        return len(_value(node.args[0], scope))
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "size":
        return _value(node.func.value, scope).size()
    raise ValueError(ast.dump(node))
