"""Temporary changes to torch, undone by an ExitStack."""

import functools
import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_ABSENT = object()


def replace(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    own = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    if own is _ABSENT:
        stack.callback(delattr, owner, name)
    else:
        stack.callback(setattr, owner, name, own)


def wrap(stack: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` is called with the original, and then the arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    replace(stack, owner, name, wrapper)


def listen(stack: ExitStack, name: str, receive: Callable[[str], None]) -> None:
    """Hear all that one of torch's loggers says, whatever levels, filters or logging.disable() the user has set.

    The user sees no more than before.
    """
    logger = logging.getLogger(name)
    is_wanted, handle = logger.isEnabledFor, logger.handle

    def handle_ours_first(record: logging.LogRecord) -> None:
        receive(record.getMessage())
        if is_wanted(record.levelno):
            handle(record)

    replace(stack, logger, "isEnabledFor", lambda level: True)
    replace(stack, logger, "handle", handle_ours_first)


def hide_from_dynamo(*functions: Callable[..., Any]) -> None:
    """Our callbacks can run while Dynamo intercepts frames. It must compile neither them nor what they call."""
    from torch._C._dynamo import eval_frame

    for function in functions:
        if hasattr(eval_frame, "set_code_exec_strategy"):
            skip = eval_frame._FrameAction.SKIP
            eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
        else:
            eval_frame.skip_code(function.__code__)
