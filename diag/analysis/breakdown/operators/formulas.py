"""The FLOPs and bytes that an operator needs at the least, from its inputs. docs/kernels.md has the conventions."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from math import prod

from diag.trace.inputs import Inputs, element_bytes


@dataclass(frozen=True)
class Cost:
    flops: float
    bytes: float
    is_product: bool = False  # a matrix product, a convolution or attention: what tensor cores run


def _any_of(names: str) -> str:
    return f"({'|'.join(names.split())})"


PRODUCT = re.compile(r"^aten::(mm|bmm|addmm|baddbmm|_addmm_activation|_scaled_mm(_v2)?|_int_mm)$")
GROUPED_PRODUCT = re.compile(r"^aten::_(scaled_)?grouped_mm(_v2)?$")
PACKED_PRODUCT = re.compile(r"^aten::_weight_int[48]pack_mm(_for_cpu)?$")
VECTOR_PRODUCT = re.compile(r"^aten::(add)?mv$")
BARE_ATTENTION = re.compile(r"^aten::_(flash|efficient|cudnn)_attention_(forward|backward)$")
CONVOLUTION = re.compile(r"^aten::convolution(_backward)?$")
ATTENTION = re.compile(r"^aten::_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?(_backward)?$")
ELEMENTWISE = re.compile(
    "^aten::"
    + _any_of(
        "add sub rsub mul div neg pow sqrt rsqrt exp log abs sin cos erf reciprocal clamp clamp_min where masked_fill "
        "lerp addcmul addcdiv relu gelu silu tanh sigmoid hardtanh hardswish leaky_relu elu softplus threshold copy"
    )
    + "(_|_backward)?$"
)
NORMALIZATION = re.compile(
    r"^aten::((native|cudnn|miopen|_fused)_(layer|batch|group|rms)_norm|_(log_)?softmax)(_backward(_data)?)?$"
)
_NORMALIZATION_FLOPS = 5  # for each element; these are limited by bandwidth whatever the exact figure


def product_sizes(name: str, inputs: Inputs) -> tuple[int, int, int, int]:
    """Batch, m, k and n."""
    first = int("add" in name)
    (*batch, m, k), (*_, n) = inputs.shapes[first], inputs.shapes[first + 1]
    return prod(batch), m, k, n


def _product(name: str, inputs: Inputs) -> Cost:
    batch, m, k, n = product_sizes(name, inputs)
    first = int("add" in name)
    # A later tensor is a scale, or the `out` argument, whose dtype may be wider than the operands'.
    outputs = [
        dtype
        for shape, dtype in zip(inputs.shapes[first + 2 :], inputs.dtypes[first + 2 :], strict=True)
        if prod(shape) == batch * m * n > 1
    ]
    moved = inputs.bytes_of(*range(first + 2)) + batch * m * n * element_bytes(
        next(iter(outputs), inputs.dtypes[first])
    )
    return Cost(batch * m * n * (2 * k + first), moved, True)


def _grouped_product(name: str, inputs: Inputs) -> Cost:
    """An operand with two dimensions is divided among the groups, so only two stacks multiply the work."""
    (*stacks, m, k), (*other_stacks, _, n) = inputs.shapes[:2]
    outputs = prod(stacks if other_stacks else ()) * m * n
    return Cost(2 * outputs * k, inputs.bytes_of(0, 1) + outputs * element_bytes(inputs.dtypes[0]), True)


def _packed_product(name: str, inputs: Inputs) -> Cost:
    """The layout of 4-bit weights differs between devices. Their scales have a column for each output."""
    (m, k), n = inputs.shapes[0], inputs.shapes[3][1] if "int4" in name else inputs.shapes[1][0]
    return Cost(2 * m * n * k, inputs.bytes_of() + m * n * element_bytes(inputs.dtypes[0]), True)


def _vector_product(name: str, inputs: Inputs) -> Cost:
    first = int("add" in name)
    m, k = inputs.shapes[first]
    return Cost(m * (2 * k + first), inputs.bytes_of(*range(first + 2)) + m * element_bytes(inputs.dtype), True)


def _convolution(name: str, inputs: Inputs) -> Cost:
    if name.endswith("backward"):
        output, image, weight = inputs.shapes[:3]
        is_transposed, passes = inputs.numbers(7)[0], sum(inputs.numbers(10)[:2])
    else:
        image, weight = inputs.shapes[:2]
        is_transposed, passes, output = inputs.numbers(6)[0], 1, _convolved(inputs)
    positions = image[0] * prod((image if is_transposed else output)[2:])
    moved = (prod(image) + prod(weight) + prod(output)) * element_bytes(inputs.dtype)
    return Cost(passes * 2 * positions * prod(weight), passes * moved, True)


def _convolved(inputs: Inputs) -> tuple[int, ...]:
    image, weight = inputs.shapes[:2]
    stride, padding, dilation, extra = ((inputs.numbers(n) * len(image))[: len(image) - 2] for n in (3, 4, 5, 7))
    sides = zip(image[2:], weight[2:], stride, padding, dilation, extra, strict=True)
    if inputs.numbers(6)[0]:
        grown = ((side - 1) * s - 2 * p + d * (k - 1) + e + 1 for side, k, s, p, d, e in sides)
        return (image[0], weight[1] * inputs.numbers(8)[0], *grown)
    return (image[0], weight[0], *((side + 2 * p - d * (k - 1) - 1) // s + 1 for side, k, s, p, d, _ in sides))


def _is_causal(name: str, inputs: Inputs) -> bool:
    """In every variant the flag follows the dropout rate, which is the first argument with a decimal point."""
    dropout = next((n for n, value in enumerate(inputs.values) if "." in value), None)
    if name.startswith("aten::_efficient_attention"):  # there it is a number, and zero for no mask
        return next((value for value in inputs.values[(dropout or 0) + 1 :] if value.isdecimal()), "0") != "0"
    flags = [value for value in inputs.values[dropout or 0 :] if value in ("True", "False")]
    return dropout is not None and flags[:1] == ["True"]


def _attention(name: str, inputs: Inputs) -> Cost:
    first = int(name.endswith("backward"))
    shapes = inputs.shapes[first : first + 3]
    if BARE_ATTENTION.search(name):
        if any(dtype == "int32" and shape for dtype, shape in zip(inputs.dtypes, inputs.shapes, strict=True)):
            raise ValueError("sequences of different lengths, which only a tensor's values give")
        if "cudnn" not in name:  # these have their heads after their tokens
            shapes = tuple((batch, heads, tokens, width) for batch, tokens, heads, width in shapes)
    (*heads, queries, width), (*_, keys, _), (*_, value_width) = shapes
    scores = prod(heads) * queries * keys * (0.5 if _is_causal(name, inputs) and queries == keys else 1)
    output_bytes = prod(heads) * queries * value_width * element_bytes(inputs.dtypes[first])
    moved = inputs.bytes_of(first, first + 1, first + 2) + output_bytes
    if first:  # the scores are computed again, and then four gradients
        return Cost(2 * scores * (3 * width + 2 * value_width), 2 * moved, True)
    return Cost(2 * scores * (width + value_width), moved, True)


def _elementwise(name: str, inputs: Inputs) -> Cost:
    elements = prod(map(max, zip_longest(*(shape[::-1] for shape in inputs.shapes), fillvalue=1)))
    if name == "aten::copy_":
        return Cost(0, inputs.bytes_of(0, 1))
    return Cost(elements, inputs.bytes_of() + elements * element_bytes(inputs.dtype))


def _normalization(name: str, inputs: Inputs) -> Cost:
    return Cost(_NORMALIZATION_FLOPS * prod(inputs.shapes[0]), inputs.bytes_of() + inputs.bytes_of(0))


_PRODUCTS: dict[re.Pattern[str], Callable[[str, Inputs], Cost]] = {
    PRODUCT: _product,
    GROUPED_PRODUCT: _grouped_product,
    PACKED_PRODUCT: _packed_product,
    VECTOR_PRODUCT: _vector_product,
    CONVOLUTION: _convolution,
    ATTENTION: _attention,
    BARE_ATTENTION: _attention,
}
_FORMULAS = _PRODUCTS | {
    ELEMENTWISE: _elementwise,
    NORMALIZATION: _normalization,
}


def computing_dtype(name: str, inputs: Inputs) -> str | None:
    operand = int("add" in name)
    has_scales = PRODUCT.search(name) or GROUPED_PRODUCT.search(name)
    return inputs.dtypes[operand] if has_scales and len(inputs.dtypes) > operand else inputs.dtype


def has_formula(name: str) -> bool:
    return any(pattern.search(name) for pattern in _FORMULAS)


def is_product(name: str) -> bool:
    return any(pattern.search(name) for pattern in _PRODUCTS)


@lru_cache(4096)
def cost_of(name: str, inputs: Inputs) -> Cost | None:
    formula = next((formula for pattern, formula in _FORMULAS.items() if pattern.search(name)), None)
    if inputs.is_sparse:  # its work depends on how many values it stores, which no trace says
        return None
    try:
        return formula(name, inputs) if formula and inputs.dtype and any(inputs.shapes) else None
    except (ValueError, IndexError, ZeroDivisionError):  # older traces lack the scalars, and nested tensors a shape
        return None
