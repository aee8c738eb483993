"""The traffic of a program that could stay on chip, and the constructs that would keep it there."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from sol.gap import Gap
from sol.units import with_prefix
from ucutlass.language import ir
from ucutlass.language.names import names_in
from ucutlass.language.ops import INDEX
from ucutlass.language.stages import Typed

MOST_DESCRIBED = 3
_MOVE_STEPS = "Move the reader's steps to the end of the writer."
_NARROW = "Store it as f16 or bf16, if the tolerance allows."
_RECOMPUTE = "Repeat the writer's steps in the reader, and store only what the writer reduces."
_COMMUTE = "A sum or a mean that follows only linear steps can be taken of an operand or the weights instead."
_ATTEND = "If a gemm reads the softmax and heads have at most 256 values, one attention stage does all three."
_PACKING = (
    "Let a stage store it for the product, with no view between them, or choose a precision or a layout "
    "(channels_last) that reads it as it is."
)
# By the kind of the writer and what the reader does. The first row that matches applies, and "" matches all.
_REMEDIES = (
    ("aten", "", "Write that op as steps of a stage, or apply it to weights alone."),
    ("", "aten", "Write that op as steps of a stage."),
    ("gemm", "softmax", f"{_ATTEND} {_NARROW}"),
    ("gemm", "reduction", f"A gemm's own steps can reduce its rows or its columns. {_COMMUTE}"),
    ("gemm", "pool", f"Pool neighbouring columns in the gemm's own steps, with .window. {_COMMUTE}"),
    ("conv", "softmax", "Take the softmax in the conv's own steps, with .along(1)."),
    ("gemm", "gemm", f"If only linear steps lie between, reassociate the products. {_NARROW}"),
    ("conv", "reduction", f"Reduce in the conv's own steps, so that it is not stored. {_COMMUTE}"),
    ("conv", "pool", "Pool in the conv's own steps. An average pool can also fold into its weights."),
    ("", "gather", "Join the weights so that one stage writes the whole, or pick before the writer."),
    ("pool", "", _NARROW),
    ("", "pointwise", _MOVE_STEPS),
    ("map", "gemm", f"A scale of rows or columns can move to the gemm's steps or its weights. {_NARROW}"),
    ("map", "conv", "Move the writer's pointwise steps into the conv, before `>> convolve(it)`."),
    ("map", "attention", "Steps on the queries can move into the attention stage, as `>> scores(…)`."),
    ("map", "", _RECOMPUTE),
    ("", "", _NARROW),
)


@dataclass(frozen=True)
class Intermediate:
    """A tensor that one launch stores for later ones. `bytes` counts its store and each read."""

    name: str
    bytes: int
    route: str
    remedy: str


def _kind(statement: ir.Statement) -> str:
    return statement.kind if isinstance(statement, ir.Stage) else "aten"


def _work(statement: ir.Statement, typed: Typed) -> str:
    if _kind(statement) != "map":
        return _kind(statement)
    stage = typed.stages[statement.results[0].name]
    reductions = {term.op for term in stage.terms if term.reduction}
    if stage.node.geometry.window:
        return "pool"
    if not reductions and any(term.op == INDEX for term in stage.terms):
        return "gather"
    return "softmax" if "softmax" in reductions else "reduction" if reductions else "pointwise"


def _stored(typed: Typed, gap: Gap) -> Iterator[Intermediate]:
    def size(name: str) -> int:
        type = typed.types[name]
        return int(math.prod(typed.program.sizes(type.shape)) * ir.DTYPES[type.dtype].size)

    def owner(name: str) -> str:
        root = typed.roots.get(name, name)
        return gap.wholes.get(root, root)

    returned = {owner(each.name) for each in typed.program.returns}
    writers = {
        gap.wholes.get(result.name, result.name): stage
        for stage in gap.stages
        for result in stage.statement.results
    }
    reads: dict[str, list[tuple[str, ir.Statement, int]]] = {}
    for stage in gap.stages:
        views: dict[str, int] = {}
        made = {result.name for result in stage.statement.results}
        # What a concatenation copies lies outside it.
        own = {gap.wholes.get(name, name) for name in made if _work(stage.statement, typed) == "gather"}
        for name in (name for name in names_in(stage.statement) if name not in made):
            if (root := owner(name)) in writers and root not in own:
                views[root] = min(views.get(root, 0) + size(name), size(root))
        for root, moved in views.items():
            reads.setdefault(root, []).append((stage.label, stage.statement, moved))
    for name, readers in reads.items():
        if name not in returned:
            writer, work = _kind(writers[name].statement), _work(readers[0][1], typed)
            made_by = "pool" if _work(writers[name].statement, typed) == "pool" else writer
            remedy = next(
                text for made, used, text in _REMEDIES if made in ("", made_by) and used in ("", work)
            )
            route = f"stored by its {writer}, and read by {', '.join(label for label, _, _ in readers)}"
            yield Intermediate(name, size(name) + sum(moved for _, _, moved in readers), route, remedy)


def intermediates(typed: Typed, gap: Gap) -> list[Intermediate]:
    """Those of the program whose `gap` this is, and the copies that pack operands, the largest first."""
    copies = (
        Intermediate(
            launch.name, int(launch.dram_bytes), f"copied into the layout of {stage.label}", _PACKING
        )
        for stage in gap.stages
        for launch in stage.launches
        if launch.kind == "copy"
    )
    # A product may skip the zeros of a triangular tensor.
    total = int(gap.prediction.total.dram_bytes)
    found = (replace(each, bytes=min(each.bytes, total)) for each in (*_stored(typed, gap), *copies))
    return sorted(found, key=lambda each: -each.bytes)


def on_chip_bytes(typed: Typed, gap: Gap) -> int:
    """How much of the estimated DRAM traffic is that of intermediates."""
    return min(sum(each.bytes for each in intermediates(typed, gap)), int(gap.prediction.total.dram_bytes))


def advise(typed: Typed, gap: Gap) -> list[str]:
    """Sentences that name the stage with most of the gap, the avoidable traffic, and how to avoid it."""
    lines = [f"{worst}."] if (worst := gap.describe_worst()) else []
    avoidable, total = on_chip_bytes(typed, gap), gap.prediction.total.dram_bytes
    if avoidable <= total / 100:
        return [*lines, "No intermediate is worth keeping on chip, so only less work would be faster."]
    lines.append(
        f"Of {with_prefix(total, 'B')} of DRAM traffic, {with_prefix(avoidable, 'B')} could stay on chip."
    )
    said: set[str] = set()
    for each in intermediates(typed, gap)[:MOST_DESCRIBED]:
        if each.bytes > total / 100:
            remedy = f" {each.remedy}" * (each.remedy not in said)
            lines.append(f"{each.name} moves {with_prefix(each.bytes, 'B')}: it is {each.route}.{remedy}")
            said.add(each.remedy)
    return lines
