"""diag tells you why a PyTorch model is slow. See docs/api.md.

Names are imported on first use, so `import diag` loads neither torch nor NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from diag.api.existing import analyze, compare, load
    from diag.api.in_script import Capture, capture
    from diag.api.models import check, profile
    from diag.errors import DiagError, GateError
    from diag.experiments.sweeps import sweep
    from diag.results import Results

__version__ = "0.1.0"
__all__ = [
    "Capture",
    "DiagError",
    "GateError",
    "Results",
    "analyze",
    "capture",
    "check",
    "compare",
    "load",
    "profile",
    "sweep",
]
_HOMES = {
    "api.existing": ("analyze", "compare", "load"),
    "api.in_script": ("Capture", "capture"),
    "api.models": ("check", "profile"),
    "experiments.sweeps": ("sweep",),
    "errors": ("DiagError", "GateError"),
    "results": ("Results",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"diag.{module}"), name)
    raise AttributeError(f"module 'diag' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
