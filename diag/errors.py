"""Expected failures. The CLI prints their message and no traceback."""

import difflib
from collections.abc import Iterable


class DiagError(Exception):
    """Bad usage or input."""


class Unavailable(DiagError):
    """A backend cannot run on this machine. The message gives the remedy."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them all."""
    known = list(choices)
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known)}."


class GateError(AssertionError):
    """A finding that must not be there is, or could not be looked for. `results` holds all that was measured."""

    results: object = None
