"""The work in a traced problem: FLOPs by kind of unit, and the fewest bytes."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_map_only

from sol.work.demand import demand
from sol.work.rules import UNKNOWN, rule_for, share_read, share_written, written_bytes
from sol.work.structure import Floor, Remainder, least_work, remaining_work
from sol.work.values import Dataflow, Value, dataflow, describe
from sol.work.widening import narrow_products

_STORAGE = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}
_FP8 = {torch.float8_e4m3fn, torch.float8_e5m2}


@dataclass(frozen=True)
class OpWork:
    """One op as a kernel of its own. `matrix_flops` can run on tensor cores; `vector_flops` cannot."""

    name: str
    op: str
    shape: tuple[int, ...]
    matrix_flops: int
    vector_flops: int
    bytes: int
    counted: bool

    @property
    def flops(self) -> int:
        return self.matrix_flops + self.vector_flops


@dataclass(frozen=True)
class Work:
    """The ops that the outputs depend on, and the traffic of a kernel that fused them all.

    `storage` is the narrowest type that the matmuls, or else the operands, are kept in or widened from.
    """

    ops: tuple[OpWork, ...]
    read_bytes: int
    written_bytes: int
    storage: str
    unread: tuple[str, ...]
    floor: Floor
    remainder: Remainder | None = None

    def after_algebra(self) -> "Work":
        """What is left to a kernel that applies the exact rewrites that the graph shows."""
        if (left := self.remainder) is None:
            return self
        ops = tuple(
            replace(op, matrix_flops=round(op.matrix_flops * m), vector_flops=round(op.vector_flops * v))
            for op, (m, v) in zip(self.ops, left.shares, strict=True)
        )
        return replace(self, ops=ops, read_bytes=min(self.read_bytes, left.read_bytes), remainder=None)

    @property
    def matrix_flops(self) -> int:
        return sum(op.matrix_flops for op in self.ops)

    @property
    def vector_flops(self) -> int:
        return sum(op.vector_flops for op in self.ops)

    @property
    def flops(self) -> int:
        return self.matrix_flops + self.vector_flops

    @property
    def bytes(self) -> int:
        return self.read_bytes + self.written_bytes

    @property
    def uncounted(self) -> tuple[str, ...]:
        """The ops whose FLOPs are unknown."""
        return tuple(dict.fromkeys(op.op for op in self.ops if not op.counted))


def count_work(graph: ExportedProgram) -> Work:
    flow = dataflow(graph)
    used = shares_used(flow)
    live = [value for value in flow.values if value.kind == "op" and used[value]]
    stored = [value for value in flow.values if value.stored]
    ops = tuple(_op_work(value) for value in live)
    matmuls = [value for value, op in zip(live, ops, strict=True) if op.matrix_flops]
    return Work(
        ops=ops,
        read_bytes=round(sum(value.bytes * used[value] for value in stored)),
        written_bytes=written_bytes(flow, share_written),
        storage=_storage(matmuls or stored, narrow_products(flow.values, matmuls)),
        unread=tuple(value.name for value in stored if value.kind == "input" and not used[value]),
        floor=least_work(flow),
        remainder=remaining_work(flow, live),
    )


def shares_used(flow: Dataflow) -> dict[Value, float]:
    """The share of each value that the ops as written read."""
    return demand(flow, _read_as_written, whole_writes=True)


def call_work(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[torch.Tensor]
) -> tuple[OpWork, str]:
    """The work of one call of an aten op, and the type that it computes in."""
    given = tree_map_only(torch.Tensor, lambda tensor: Value("", "input", "", (tensor,)), (args, kwargs))
    value = describe("", op, given[0], given[1], tuple(results))
    return _op_work(value), _storage([value])


def _read_as_written(user: Value, operand: Value, share: float) -> float:
    """An op that runs at all runs in full; only views pass a part on."""
    return share_read(user, operand) * (share if user.kind == "view" else 1.0)


def _op_work(value: Value) -> OpWork:
    flops, counted = rule_for(value).flops(value), rule_for(value) is not UNKNOWN
    read = sum(operand.bytes * share_read(value, operand) for operand in dict.fromkeys(value.operands))
    traffic = round(read + value.bytes * share_written(value))
    return OpWork(value.name, value.op, value.shape, flops.matrix, flops.vector, traffic, counted)


def _storage(values: list[Value], widened: Set[str] = frozenset()) -> str:
    types = {tensor.dtype for value in values for tensor in value.tensors}
    read = {operand.tensors[0].dtype for value in values for operand in value.operands}
    if torch.float4_e2m1fn_x2 in read:
        return "nvfp4"
    if (types | read) & _FP8 or "fp8" in widened:
        return "fp8"
    if any(value.op == "int_mm" for value in values) or "int8" in widened:
        return "int8"
    return next((name for dtype, name in _STORAGE.items() if dtype in types or name in widened), "fp32")
