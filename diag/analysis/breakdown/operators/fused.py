"""What went into each of Inductor's fused kernels."""

import re

from diag.analysis.breakdown.operators.calls import OperatorCalls
from diag.results import FusedKernel, Row
from diag.trace import names

_FUSED_NAME = re.compile(r"^(?:graph_\d+_)?(?:triton_\w{3}|cpp)_fused_(\w+?)_\d+$")
# Inductor joins the operators' names with underscores, which these names have themselves.
_LONG_NAMES = re.compile(
    r"_?(?:(?:native|_native|_unsafe|_to|_log|_safe|_scaled_dot_product_\w+?|_prepare)_)?"
    r"(?:(?:layer|batch|group|rms)_norm(?:_legit(?:_no_training|_functional)?)?|nll_loss(?:_forward)?|masked_fill"
    r"|max_pool2d_with_indices|embedding_dense|constant_pad_nd|index_put|softmax_online|[a-z0-9]+)"
    r"(?:_like|_backward(?:_data)?)?"
)


def fused_kernels(
    kernels: list[Row], calls: OperatorCalls, seen_compiling: dict[str, FusedKernel]
) -> list[FusedKernel]:
    files = {group.name.removeprefix(names.KERNEL_PREFIX): group.inputs.generated_file for group in calls.groups}
    found = []
    for row in kernels:
        if named := _FUSED_NAME.match(row.name):
            known = seen_compiling.get(row.name) or FusedKernel(name=row.name)
            operators = known.operators or [word.lstrip("_") for word in _LONG_NAMES.findall(named[1])]
            file = files.get(row.name) or known.file
            found.append(FusedKernel(name=row.name, operators=operators, lines=known.lines, file=file))
    return found
