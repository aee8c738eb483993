"""Finds products whose operands were only widened, so that tensor cores can take them as they were."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from sol.work import matmuls
from sol.work.repeats import Repeats, find_repeats
from sol.work.rules import SCALINGS, rule_for
from sol.work.values import Value

_CODES = {
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e5m2), "fp8"),
    **dict.fromkeys((torch.int8, torch.uint8, torch.bool), "int8"),
}
_HALVES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
# Each element of their result is an element of their first operand, but for its sign, or a constant.
_MOVES = (
    "to to_copy type_as clone contiguous reshape reshape_as flatten flip roll repeat tile repeat_interleave "
    "embedding index index_select gather pad constant_pad_nd neg abs relu tril triu masked_fill"
)
_JOINS = ("cat", "concat", "stack")


def narrow_products(values: Sequence[Value], products: Iterable[Value]) -> set[str]:
    """The types of 16 bits or fewer that some of the `products` can run in."""
    repeats, held = find_repeats(values), dict[Value, str]()
    for value in values:
        held[value] = _held_by(value, held, repeats)
    return {_common({held[x] for x in _factors(product)}) for product in products} - {""}


def _factors(product: Value) -> list[Value]:
    if "query" in product.args:
        return [product.args[name] for name in ("query", "key", "value")]
    return matmuls.factors(product) if rule_for(product).matmul else product.operands


def _common(types: set[str]) -> str:
    """Either half type holds any code."""
    halves = types.difference(_CODES.values())
    return next(iter(types)) if len(types) == 1 else "" if len(halves) > 1 else next(iter(halves), "bf16")


def _held_by(value: Value, held: Mapping[Value, str], repeats: Repeats) -> str:
    """The narrow type that holds the value, apart from scales that can be applied to the product's sums."""
    dtype, operands = value.tensors[0].dtype, value.operands
    if dtype in _CODES:
        return _CODES[dtype]
    is_view = value.kind == "view" and value.base is not None and value.base.tensors[0].dtype == dtype
    is_scaling = value.op in SCALINGS and not value.args.get("rounding_mode")
    inherited = ""
    if is_view or value.op in _MOVES.split() or (is_scaling and len(operands) == 1):
        inherited = held[operands[0]]
    elif value.op in _JOINS:
        inherited = _common({held[x] for x in operands})
    elif value.op == "copy" and isinstance(source := value.args["src"], Value):
        inherited = held[source]
    elif is_scaling:
        # The other operand is a scale for each row or block.
        whole = [x for x in operands if x.numel == value.numel and not any(repeats[x])] or operands[:1]
        is_numerator = whole[0] is operands[0] or value.op.startswith("mul")
        if len(whole) == 1 and is_numerator:
            inherited = held[whole[0]]
    return inherited if inherited in _CODES.values() else _HALVES.get(dtype, inherited)
