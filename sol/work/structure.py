"""The least work left to an honest kernel that exploits the problem's structure.

The floor decides whether a time is called impossible, so it allows for anything that the values of masks and
indices might save. The remainder guides a search, so it subtracts only savings that the graph makes certain.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sol.work import indexing, matmuls
from sol.work.demand import demand, share_of_piece
from sol.work.repeats import distinct_share, find_repeats
from sol.work.rules import (
    GATHERS,
    SCALINGS,
    UNKNOWN,
    rule_for,
    share_read,
    uses_stored_statistics,
    written_bytes,
)
from sol.work.values import Dataflow, Value

# The triangle of a product of two triangular matrices takes a sixth of the dense work: a third of the half.
_TRIANGULAR_FACTORS = 1 / 3
_JOINS = ("cat", "concat", "stack", "pad", "constant_pad_nd")
_ELEMENT_GATHERS = ("gather", "take", "nll_loss")


@dataclass(frozen=True)
class Floor:
    """`weight_bytes` may be packed ahead of the call. `shortcuts` says what lowered the counts."""

    matrix_flops: int
    input_bytes: int
    weight_bytes: int
    written_bytes: int
    shortcuts: tuple[str, ...]


@dataclass(frozen=True)
class Remainder:
    """The `shares` of each op's matrix and vector FLOPs that the exact `rewrites` leave."""

    shares: tuple[tuple[float, float], ...]
    read_bytes: int
    rewrites: tuple[str, ...]


@dataclass(frozen=True)
class _Facts:
    """What is known of a value from its operands.

    If it is a gate that indices or a mask have set, `picked` is the share of its elements that are not zero.
    """

    from_input: bool = False
    from_parameter: bool = False
    from_matmul: bool = False
    density: float = 1.0
    picked: float = 1.0


class _Structure:
    """`needed` is the share of each value's elements that the outputs depend on.

    `carried` is the share that must be computed, which is smaller where only sums of the value are used.
    """

    def __init__(self, flow: Dataflow, certain: bool) -> None:
        self._certain = certain
        self._facts: dict[Value, _Facts] = {}
        self._found: dict[str, list[str]] = defaultdict(list)
        self._repeats = find_repeats(flow.values)
        self._cut_by_columns = _cut_by_columns(flow)
        for value in flow.values:
            self._facts[value] = _facts(value, self._facts, certain)
            if value.in_place and self._facts[value].from_input:
                self._facts[value.root] = replace(self._facts[value.root], from_input=True)
        self.needed = demand(flow, self._elements_needed, whole_writes=certain, disjoint=certain)
        self.carried = demand(flow, self._numbers_needed, whole_writes=certain, disjoint=certain)
        self.input_bytes = round(sum(v.bytes * self.needed[v] for v in flow.values if v.kind == "input"))
        weights = (value for value in flow.values if value.stored and value.kind != "input")
        self.weight_bytes = round(sum(value.bytes * self.carried[value] for value in weights))

    @property
    def causes(self) -> tuple[str, ...]:
        return tuple(f"{cause}: {_some(names)}" for cause, names in self._found.items())

    def vector_share(self, value: Value) -> float:
        return (1.0 if _mixes(value) else self.carried[value]) * self._facts[value].from_input

    def matrix_share(self, value: Value) -> float:
        """The share of an op's matrix FLOPs that is left. Notes why in `causes`."""
        count = rule_for(value).flops(value)
        if not count.matrix or not self.needed[value]:
            return 0.0
        # A recurrence's last step needs all before it.
        whole = self._certain and (_mixes(value) and "query" not in value.args)
        used, summed = (1.0, 1.0) if whole else (self.needed[value], self.carried[value] / self.needed[value])
        savings = {
            "only a part of the result is used (a slice, triangle or mask)": used,
            "the result is only summed, averaged or cut to a triangle": summed,
            "an operand is broadcast or repeated": distinct_share(value, self._repeats),
            **_savings(value, self._facts, self._certain),
        }
        if count.least_matrix is not None and not self._certain:
            cause = "a mask may hide most keys" if matmuls.is_masked(value) else "Winograd or FFT convolution"
            savings[cause] = count.least_matrix / count.matrix
        share = 1.0
        for cause, factor in savings.items():
            if factor < 0.999:
                self._found[cause].append(value.name)
                share *= factor
        return share

    def _elements_needed(self, user: Value, operand: Value, share: float) -> float:
        if not self._certain:
            if user.op in _JOINS and operand.numel <= user.numel:
                return share_of_piece(operand.numel, user.numel, share * user.numel)
            return share * _least_read(user, operand, self._facts)
        if user.op.startswith(_ELEMENT_GATHERS) and not operand.root.stored:
            # One element of each row, such as a label's log-probability, is made from the whole row.
            return share
        if user in self._cut_by_columns and operand is not user.args["input"]:
            return share
        # Part of a product needs one factor whole. Only of a layer is that known to be the weights.
        varying = sum(self._facts[other].from_input for other in user.operands)
        whole = _mixes(user) or (rule_for(user).matmul and (varying > 1 or user.op == "einsum"))
        return (1.0 if whole else share) * share_read(user, operand)

    def _numbers_needed(self, user: Value, operand: Value, share: float) -> float:
        facts, elements = self._facts, self._elements_needed(user, operand, self.needed[user])
        cached = not facts[user].from_input
        if rule_for(user).matmul and not cached and not facts[operand].from_input:
            # Weights can be summed ahead of the call as the result will be, or merged into earlier ones.
            return 0.0 if _is_merged(user, facts, self._certain) else min(elements, share)
        if user.op == "getitem":
            return share
        # An einsum may have a batch of its own weights for each sum, which nothing can be merged into.
        if not cached and (not _is_linear(user, operand) or (self._certain and user.op == "einsum")):
            return elements
        numbers = min(elements, share * user.numel / max(1, operand.numel))
        is_cut = user.op in ("triu", "tril") and not (cached or self._certain)
        return numbers * _TRIANGULAR_FACTORS if is_cut else numbers


def least_work(flow: Dataflow) -> Floor:
    structure = _Structure(flow, certain=False)
    flops = sum(structure.matrix_share(value) * rule_for(value).flops(value).matrix for value in flow.values)
    # Indices may all be the same, and a mask may be empty.
    written = written_bytes(flow, lambda v: float(not (indexing.is_scatter(v) or v.op == "masked_fill")))
    return Floor(round(flops), structure.input_bytes, structure.weight_bytes, written, structure.causes)


def remaining_work(flow: Dataflow, ops: Sequence[Value]) -> Remainder:
    structure = _Structure(flow, certain=True)
    shares = tuple((structure.matrix_share(op), structure.vector_share(op)) for op in ops)
    return Remainder(shares, structure.input_bytes + structure.weight_bytes, structure.causes)


def _cut_by_columns(flow: Dataflow) -> set[Value]:
    """The linear layers of which only ranges of columns are read. Each column has weights of its own."""
    layers = {v for v in flow.values if v.op == "linear" and len(v.args["weight"].shape) == 2}
    for user in flow.values:
        if not (user.part and user.part[0] == len(user.operands[0].shape) - 1):
            layers.difference_update(user.operands)
    return layers.difference(flow.outputs)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _savings(value: Value, facts: dict[Value, _Facts], certain: bool) -> dict[str, float]:
    """Factors on a product's FLOPs that come from its operands."""
    if not facts[value].from_input:
        return {"it depends on weights alone and can be cached": 0.0}
    if not rule_for(value).matmul:
        return {}
    factors = matmuls.factors(value)
    return {
        "an operand is triangular, diagonal or masked": math.prod(facts[f].density for f in factors),
        "a matrix times its own transpose is symmetric": 0.5 if _is_gram(factors, certain) else 1.0,
        # The first product of a chain is charged for the whole of it.
        "products in a row can be merged or reordered": float(not _is_merged(value, facts, certain)),
    }


def _is_merged(product: Value, facts: dict[Value, _Facts], certain: bool) -> bool:
    chained = any(facts[factor].from_matmul for factor in matmuls.factors(product))
    return chained and (not certain or _has_weights(product, facts))


def _has_weights(product: Value, facts: dict[Value, _Facts]) -> bool:
    """Whether it multiplies by one matrix of weights, which the next such matrix can be merged into."""
    weights = [factor for factor in matmuls.factors(product) if not facts[factor].from_input]
    return len(weights) == 1 and math.prod(weights[0].shape[2:]) == 1 and product.args.get("groups", 1) == 1


def _is_gram(factors: list[Value], certain: bool) -> bool:
    if len(factors) != 2 or factors[0].root is not factors[1].root:
        return False
    left, right = (factor.tensors[0] for factor in factors)
    # Queries and keys may be two slices of one projection.
    return not certain or (
        left.dim() > 1
        and (left.mT.shape, left.mT.stride(), left.storage_offset())
        == (right.shape, right.stride(), right.storage_offset())
    )


def _mixes(value: Value) -> bool:
    return rule_for(value).mixes or (value.op == "batch_norm" and not uses_stored_statistics(value))


def _facts(value: Value, facts: dict[Value, _Facts], certain: bool) -> _Facts:
    if value.stored:
        return _Facts(from_input=value.kind == "input", from_parameter=value.kind == "parameter")
    # A scatter in place reads nothing of its destination, and yet holds it.
    operands = [o for o in value.operands if share_read(value, o) or indexing.is_scatter(value)]
    from_input = any(facts[operand].from_input for operand in operands)
    chained = any(facts[operand].from_matmul and _is_linear(value, operand) for operand in operands)
    if certain:
        # Only then is the product all that its successor sees.
        is_alone = sum(facts[operand].from_input for operand in operands) == 1
        product = _has_weights(value, facts) if rule_for(value).matmul else chained and is_alone
        return _Facts(from_input, from_matmul=from_input and product, density=_zeros(value, operands, facts))
    return _Facts(
        from_input=from_input,
        from_parameter=any(facts[operand].from_parameter for operand in operands),
        from_matmul=from_input and (chained or rule_for(value).matmul),
        density=_density(value, operands, facts),
        picked=_picked(value, operands, facts),
    )


def _zeros(value: Value, operands: list[Value], facts: dict[Value, _Facts]) -> float:
    """The share of elements that are not certain to be zero."""
    if value.op in ("diag_embed", "eye") or (value.op == "diag" and len(value.shape) == 2):
        return 1 / _row(value)
    if value.op in ("triu", "tril"):
        return share_read(value, value.operands[0])
    keeps = value.kind == "view" or value.op in ("mul", "multiply", "to", "clone", "contiguous")
    return min((facts[o].density for o in operands if keeps and o.numel == value.numel), default=1.0)


def _picked(value: Value, operands: list[Value], facts: dict[Value, _Facts]) -> float:
    if indexing.is_scatter(value) and not _varies(value.args["self"], facts):
        return indexing.share_scattered(value)
    if value.op == "one_hot":
        return 1 / _row(value)
    if rule_for(value).matmul:
        return 1.0
    inherited = [facts[o].picked for o in operands if o.numel >= value.numel or value.kind == "view"]
    return min([*inherited, facts[operands[0]].density if value.op.endswith("softmax") else 1.0])


def _density(value: Value, operands: list[Value], facts: dict[Value, _Facts]) -> float:
    """The share of elements that may be other than zero, or other than masked out."""
    if value.op in ("diag", "diag_embed", "eye") or _is_masking(value, facts):
        return 1 / _row(value)
    if rule_for(value).matmul:
        return 1.0
    same_size = [o for o in operands if o.numel == value.numel or value.kind == "view"]
    inherited = min((facts[operand].density for operand in same_size), default=1.0)
    if value.op in ("triu", "tril"):
        # Two cuts leave a band, of any width.
        return share_read(value, value.operands[0]) if inherited == 1 else 1 / _row(value)
    return inherited


def _is_masking(value: Value, facts: dict[Value, _Facts]) -> bool:
    """Whether the op applies a mask. Its values are not in the graph, so it may leave one element a row."""
    if value.op in ("masked_fill", "where"):
        mask = value.args.get("mask") or value.args["condition"]
        # A test of the very values that it selects among is an activation, and needs them all.
        return not set(mask.operands) & set(value.operands)
    if value.op not in ("add", *SCALINGS) or len(value.shape) < 2:
        return False
    return any(
        operand.shape[-2:] == value.shape[-2:]
        and (operand.tensors[0].dtype.itemsize == 1 or not _varies(operand, facts))
        for operand in value.operands
    )


def _row(value: Value) -> int:
    return max(1, value.shape[-1]) if value.shape else 1


def _varies(value: Value, facts: dict[Value, _Facts]) -> bool:
    return facts[value].from_input or facts[value].from_parameter


def _is_linear(user: Value, operand: Value) -> bool:
    if user.op in SCALINGS:
        # Scaling by a number, a row or a column can move across a product; by a whole matrix it cannot.
        whole = [other for other in user.operands if other.numel == user.numel]
        return whole == [operand] and (operand is user.operands[0] or user.op.startswith("mul"))
    return rule_for(user).linear or (rule_for(user) is not UNKNOWN and uses_stored_statistics(user))


def _least_read(user: Value, operand: Value, facts: dict[Value, _Facts]) -> float:
    """`share_read`, under the values of indices and masks that read the least."""
    gathered = user.op in GATHERS.split() and operand is user.operands[0]
    if (
        rule_for(user) is UNKNOWN
        or gathered
        or (user.op == "embedding_bag" and operand is user.args["weight"])
    ):
        # An unknown op may ignore its operand, and indices may all be the same.
        return 0.0
    if (groups := indexing.groups_of(user, operand)) > 1:
        # All groups but one may be empty.
        return 1 / groups
    if matmuls.is_masked(user) and indexing.is_key_or_value(user, operand):
        return 1 / max(1, operand.shape[-2])
    share = share_read(user, operand) / (_row(user) if _is_masking(user, facts) else 1)
    if rule_for(user).matmul or user.op in ("mul", "multiply"):
        # What meets a gate's zeros, as an expert that no token chose does, is not needed.
        share *= min((facts[other].picked for other in user.operands if other is not operand), default=1.0)
    return share
