"""Errors from loading a model by name, put in plain words."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from diag.errors import DiagError
from diag.privacy import quoted
from diag.recording.failures import Fault, fault_of
from diag.recording.options import Options

MODEL_FILE_HINT = "For any other model, write a file with get_model() and get_inputs(), and give that as the target."


@contextmanager
def loading(target: str) -> Iterator[None]:
    try:
        yield
    except DiagError:
        raise
    except Exception as error:
        if fault_of(error) in (Fault.OUT_OF_MEMORY, Fault.DEVICE_BUSY):
            raise
        text = " ".join(str(error).split())
        if "trust_remote_code" in text:
            cause = "The model needs to run code from its repository. If you trust that code, add --trust-remote-code."
        elif "does not recognize this architecture" in text or "Unrecognized" in text:
            cause = "This version of the library does not support its architecture."
        elif any(word in text.lower() for word in ("connect", "offline", "timed out")):
            cause = "There is no such folder or cached model, and the hub has none by that name or cannot be reached."
        elif any(word in text for word in ("not a valid model identifier", "Repo id must", "Repository Not Found")):
            cause = "There is no such folder, and the hub has no such model (or you have no access to it)."
        else:
            cause = quoted(text, 300)
        raise DiagError(f"Cannot load {target}. {cause} {MODEL_FILE_HINT}") from None


def where_to_initialise(options: Options, device: torch.device) -> AbstractContextManager[object]:
    """Random weights on a simulated GPU take neither time nor RAM. Elsewhere the CPU gives the same ones everywhere."""
    return device if options.simulate else nullcontext()
