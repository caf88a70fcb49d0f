"""Labels Inductor's C++ kernels, which the profiler cannot see, for the traced steps only.

Inductor's own setting for this compiles the labels in, so they would be in the timed steps too.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from diag.recording.hooks.patching import hide_from_dynamo, replace
from diag.recording.hooks.ranges import light_range
from diag.trace import names
from diag.units import shorten


@contextmanager
def cpp_kernel_labels() -> Iterator[None]:
    with ExitStack() as stack:
        for module in generated_modules():
            for name, kernel in list(vars(module).items()):
                if name.startswith("cpp_") and callable(kernel):
                    replace(stack, module, name, _labelled(kernel, names.KERNEL_PREFIX + shorten(name, 120)))
        yield


def generated_modules() -> list[Any]:
    codecache = sys.modules.get("torch._inductor.codecache")
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name.startswith("torch._inductor.runtime.compile_tasks.")
    ]
    modules += getattr(codecache.PyCodeCache, "modules", []) if codecache else []
    return list({id(module): module for module in modules}.values())


def _labelled(kernel: Callable[..., Any], name: str) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with light_range(name):
            return kernel(*args)

    hide_from_dynamo(call)
    return call
