"""Matching NVTX and profiler ranges."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import nvtx
import torch

from diag.trace import names

# A tenth of record_function's cost, which matters around short kernels.
light_range = torch._C._profiler._RecordFunctionFast


@contextmanager
def nvtx_range(name: str) -> Iterator[None]:
    nvtx.push_range(name, domain=names.NVTX_DOMAIN)
    try:
        yield
    finally:
        nvtx.pop_range(domain=names.NVTX_DOMAIN)


class Range:
    """A range that can be opened and closed by separate calls. It does little while it is open."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._record: Any = None

    def __enter__(self) -> "Range":
        nvtx.push_range(self._name, domain=names.NVTX_DOMAIN)
        if torch.autograd._profiler_enabled():
            self._record = light_range(self._name)
            self._record.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        if self._record is not None:
            self._record.__exit__(None, None, None)
            self._record = None
        nvtx.pop_range(domain=names.NVTX_DOMAIN)


def labelled(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with Range(name):
            return function(*args, **kwargs)

    return call
