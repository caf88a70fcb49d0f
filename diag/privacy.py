"""Keeps the values of arguments and environment variables, and the secrets in URLs, out of what diag saves."""

import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from functools import lru_cache

from diag.units import shorten

HIDDEN = "<hidden>"
# A shorter value cannot be told from the ordinary words and numbers of a message.
SHORTEST_SECRET, SHORTEST_ARGUMENT, SHORTEST_VARIABLE = 4, 6, 8
SHORTEST_TOKEN = 16  # only a value this long is hidden in source code, where a model's name is no leak
_SECRET_NAME = re.compile(
    r"(?<![a-z])(token|secret|pwd?|pass(word|wd|phrase)?|(api)?key|auth|credentials?|cookie|dsn|webhook)(?![a-z])", re.I
)
_OPTION = re.compile(r"--[A-Za-z][\w.-]*(=|$)|-[A-Za-z]|[+~]{0,2}[a-z_][a-z_\d.]*=(?=[^=])|--$")
_SEPARATORS = re.compile(r"""[\s,;:="'{}\[\]&@]+""")
_LOGIN = r"""[^\s/"'<>]+|[^\s/:"'<>@]+:[^\s"'<>@]+"""  # a password may have a slash
_URL = re.compile(rf"""(?<=\w://)(?:({_LOGIN})@)?([^\s?#;"'<>]*)([?#;][^\s"'<>]+)?""")
_LONG_PATH_PART = re.compile(r"(?<=[/:])(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]{20,}")  # as a webhook's token is
_arguments: list[str] = []


def keep_private(arguments: Sequence[str]) -> None:
    """Names the arguments of the user's program, whose values `redact` then hides."""
    _arguments[:] = arguments


def without_values(arguments: Sequence[str]) -> list[str]:
    """The names of the options, with a mark in place of each value."""
    return [name + (HIDDEN if value else "") for name, value in _split(arguments)]


def without_url_secrets(text: str) -> str:
    def hide(url: re.Match[str]) -> str:
        login, place, query = url.groups()
        return (
            (f"{HIDDEN}@" if login else "") + _LONG_PATH_PART.sub(HIDDEN, place) + (query[0] + HIDDEN if query else "")
        )

    return _URL.sub(hide, text) if "://" in text else text


def redact(text: str, is_source: bool = False) -> str:
    """For text that the user's program or its libraries wrote, and that diag quotes."""
    variables = tuple((name, os.environ.get(name, "")) for name in list(os.environ))
    values = _private_values(tuple(_arguments), variables, is_source, "torch" in sys.modules)
    text = without_url_secrets(text)  # first, since a URL with a value hidden in it may no longer look like one
    return values.sub(HIDDEN, text) if values else text


def quoted(text: str, width: int) -> str:
    """Redacted before it is cut, since half a secret would no longer be recognised."""
    return shorten(redact(text), width)


def _split(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Into an option's name and a value. What follows the name of a secret is its value, whatever it looks like."""
    is_secret = False
    for argument in arguments:
        name = found[0] if (found := _OPTION.match(argument)) and not is_secret else ""
        is_secret = name == argument and not name.endswith("=") and bool(_SECRET_NAME.search(name))
        yield name, argument[len(name) :]


@lru_cache(maxsize=4)
def _private_values(
    arguments: tuple[str, ...], variables: tuple[tuple[str, str], ...], is_source: bool, has_torch: bool
) -> re.Pattern[str] | None:
    named = [(name, value, SHORTEST_VARIABLE) for name, value in variables]
    named += [(name, value, SHORTEST_ARGUMENT) for name, value in _named_values(arguments)]
    # Findings and tracebacks name source files, so the folders of the code are never hidden.
    code = "\n".join((sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), __file__, *sys.path, *_own_folder()))
    values = set()
    for name, value, usual in named:
        shortest = SHORTEST_SECRET if _SECRET_NAME.search(name) else SHORTEST_TOKEN if is_source else usual
        parts = [part for part in _SEPARATORS.split(value) if len(part) >= max(shortest, SHORTEST_VARIABLE)]
        if " " in value and not _SECRET_NAME.search(f"{name} {value}"):  # a sentence, such as a commit's message
            parts = [part for part in parts if not re.fullmatch("[A-Z]?[a-z]{,14}[.]?", part)]
        values |= {each for each in (value, *parts) if len(each) >= shortest and each.rstrip("/") not in code}
    values -= _words_of_torch() if has_torch else set()
    patterns = [
        # In source, a short value that is not a whole string is a name, such as `loss` after `--sort-key loss`.
        rf"""(?<=["']){re.escape(value)}(?=["'])""" if is_source and len(value) < SHORTEST_TOKEN else re.escape(value)
        for value in sorted(values, key=len, reverse=True)
    ]
    return re.compile("|".join(patterns)) if patterns else None


def _words_of_torch() -> set[str]:
    """`float32` or `item` is no secret, and the diagnosis reads such words in the compiler's messages."""
    torch = sys.modules["torch"]
    return {*vars(torch), *dir(getattr(torch, "Tensor", None))}


def _named_values(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    for before, (name, value) in zip(("", *arguments), _split(arguments), strict=False):
        if value:
            yield name or before, value


def _own_folder() -> list[str]:
    try:
        return [os.getcwd()]
    except OSError:  # the script has deleted it
        return []
