"""The command line that is being served, which each run saves."""

from contextvars import ContextVar

_COMMAND_LINE: ContextVar[tuple[str, ...]] = ContextVar("command_line", default=())


def set_command_line(words: list[str]) -> None:
    _COMMAND_LINE.set(tuple(word.encode(errors="replace").decode() for word in words))


def command_line() -> list[str]:
    """Empty for a call of the Python API."""
    return list(_COMMAND_LINE.get())
