"""Passes diag on to the programs that a process starts, while os.environ stays as the user set it."""

import _posixsubprocess
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import update_wrapper
from typing import Any

from diag.recording.child_variables import SETTINGS_VARIABLE, variables_for
from diag.trace.transparent import TRANSPARENT_FILE

_PATH = b"PYTHONPATH"


def pass_on(settings: str, has_hook: bool) -> None:
    """A child that gets no environment of its own inherits C's, which os.environ does not read again."""
    putenv = os.putenv

    def variables(users_path: Any) -> dict[bytes, bytes]:
        added = variables_for(settings, has_hook, users_path and os.fsdecode(users_path))
        return {os.fsencode(name): os.fsencode(value) for name, value in added.items()}

    def completed(given: Mapping[Any, Any]) -> Mapping[Any, Any]:
        own = {os.fsencode(name): os.fsencode(value) for name, value in given.items()}
        return given if os.fsencode(SETTINGS_VARIABLE) in own else own | variables(own.get(_PATH))

    def as_pairs(pairs: list[bytes]) -> list[bytes]:
        return [b"=".join(pair) for pair in completed(dict(pair.split(b"=", 1) for pair in pairs)).items()]

    def after_change(name: Any, value: Any = None) -> None:
        for pair in variables(value).items() if os.fsencode(name) == _PATH else ():
            putenv(*pair)

    after_change(_PATH, os.environ.get("PYTHONPATH"))
    for function in () if has_hook else ("putenv", "unsetenv"):
        _intercept(os, function, after=after_change)
    for function in ("execve", "posix_spawn", "posix_spawnp"):
        _intercept(os, function, position=2, change=completed)
    plain = _posixsubprocess.fork_exec
    _intercept(_posixsubprocess, "fork_exec", position=5, change=as_pairs)
    if getattr(sys.modules.get("subprocess"), "_fork_exec", None) is plain:  # a .pth file has imported it
        sys.modules["subprocess"]._fork_exec = _posixsubprocess.fork_exec  # type: ignore[attr-defined]


def _intercept(
    module: Any,
    name: str,
    position: int = sys.maxsize,
    change: Callable[[Any], Any] = lambda given: given,
    after: Callable[..., None] = lambda *args: None,
) -> None:
    original = getattr(module, name)

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position and args[position] is not None:
            with suppress(TypeError, ValueError, AttributeError):  # the original then raises its own error
                args = (*args[:position], change(args[position]), *args[position + 1 :])
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = None
            raise
        after(*args)
        return result

    stand_in.__code__ = stand_in.__code__.replace(co_filename=TRANSPARENT_FILE)
    update_wrapper(stand_in, original)
    stand_in.__module__ = module.__name__  # where pickle looks for it
    setattr(module, name, stand_in)
    if original in os.supports_fd:
        os.supports_fd.add(stand_in)
