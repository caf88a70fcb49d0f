"""Puts a failed Dynamo guard into plain words."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from diag.privacy import quoted
from diag.recording.recorder import is_from_signal_handler

_PHRASES = (
    (
        r"tensor '(.+?)' size mismatch at index (\d+)\. expected (\S+), actual (\d+)",
        r"\1.shape[\2] changed from \3 to \4",
    ),
    (r"tensor '(.+?)' stride mismatch.*", r"the memory layout of \1 changed"),
    (r"tensor '(.+?)' (dtype|rank) mismatch\. expected (\w+), actual (\w+)", r"the \2 of \1 changed from \3 to \4"),
    (r"tensor '(.+?)' requires_grad mismatch.*", r"\1.requires_grad changed"),
    (r"tensor '(.+?)' dispatch key set mismatch.*", r"the device or mode of \1 changed"),
    (r"GLOBAL_STATE changed: (.+)", r"a global setting changed (\1)"),
    (r"___check_obj_id\((.+), \d+\).*", r"\1 is now another object"),
    (r"___check_type_id\((.+), \d+\).*", r"the type of \1 changed"),
    (r"(.+) is None$", r"\1 is no longer None"),
)


def in_plain_words(reason: str, local_names: Mapping[str, Any], global_names: Mapping[str, Any]) -> str:
    guard = re.sub(r"^!?[\d/]+: ", "", reason.strip().splitlines()[0]).split("  #")[0].strip()
    guard = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", guard)
    plain = None
    if equality := re.fullmatch(r"(.+?) == (.+)", guard):
        try:
            now = _value(ast.parse(equality[1], mode="eval").body, {**global_names, **local_names})
            plain = f"{equality[1]} changed from {equality[2]} to {quoted(repr(now), 40)}"
        except Exception as error:  # the user's own attributes can raise anything
            if is_from_signal_handler(error):
                raise
            plain = f"{equality[1]} is no longer {equality[2]}"
    for pattern, phrase in _PHRASES:
        if not plain and (found := re.match(pattern, guard)):
            plain = found.expand(phrase)
    plain = re.sub(r"\._(modules|parameters|buffers)\['(\w+)'\]", r".\2", plain or f"this no longer held: {guard}")
    return quoted(plain.strip(), 200)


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
