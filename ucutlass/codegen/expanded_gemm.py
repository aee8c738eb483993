"""A GEMM on tensor cores that do not take its quantised operands, which are first expanded to a wide type."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ucutlass.codegen.block_scales import Expander, Prepared, Preparer, expanded_k
from ucutlass.codegen.cost import StageCost
from ucutlass.codegen.expanded_codes import CodesExpander
from ucutlass.codegen.layouts import ROW_ALIGNMENT
from ucutlass.codegen.template import Config, Context, Emitted, Read, Rounding, Template, TestSize
from ucutlass.codegen.tiles import round_up
from ucutlass.gpus import Gpu
from ucutlass.language import ir
from ucutlass.language.kinds.gemm import GemmStage
from ucutlass.language.layouts import contiguous
from ucutlass.language.stages import Typed

WIDE = "bf16"


@dataclass(frozen=True)
class ExpandedConfig:
    """The `template` that multiplies the expanded operands, and its `own` configuration."""

    precision: str
    template: Template[Any, Any]
    own: Config

    @property
    def options(self) -> ir.Options:
        return replace(self.own.options, precision=self.precision)


def _widened(gemm: GemmStage) -> GemmStage:
    """The stage that multiplies what the expander stores. Block-scaled operands both become bf16."""
    if gemm.expands:
        node = replace(gemm.node, b=ir.Operand(f"{gemm.name}:b", True))
        return replace(gemm, node=node, k_major=(gemm.k_major[0], True), codes=(None, None))
    node = replace(
        gemm.node,
        a=ir.Operand(f"{gemm.name}:a", False),
        b=ir.Operand(f"{gemm.name}:b", True),
        options=replace(gemm.node.options, precision=WIDE),
    )
    return replace(
        gemm, node=node, dtype=WIDE, precision=WIDE, k_dim=expanded_k(gemm), k_major=(True, True), blocks=()
    )


def _with_expanded(gemm: GemmStage, typed: Typed) -> Typed:
    """The rows have their padding, so that no template asks for a copy."""
    wide, types, strides = _widened(gemm), dict(typed.types), dict(typed.strides)
    padded = round_up(gemm.k, ROW_ALIGNMENT // ir.DTYPES[WIDE].size)
    program = replace(typed.program, dims=(*typed.program.dims, (expanded_k(gemm), padded)))
    for each in (Prepared.of(gemm, side, typed) for side in (0, 1)[gemm.expands :]):
        types[each.name] = ir.TensorType(wide.dtype, (*each.batch, *each.rows, wide.k_dim))
        strides[each.name] = contiguous([*program.extents((*each.batch, *each.rows)), padded])
    return replace(typed, program=program, types=types, strides=strides)


def _expanders(gemm: GemmStage, typed: Typed) -> list[tuple[Preparer, Prepared]]:
    """The first one's launch brings the other's with it."""
    a, b = (Prepared.of(gemm, side, typed) for side in (0, 1))
    if codes := gemm.codes[1]:
        return [(CodesExpander(codes, tuple(typed.types[name].dtype for _, name in codes.tables)), b)]
    return [(Expander(Expander()), a), (Expander(), b)]


def _widened_context(gemm: GemmStage, context: Context) -> Context:
    return replace(context, typed=_with_expanded(gemm, context.typed))


class ExpandedGemm(Template[GemmStage, ExpandedConfig]):
    """It leaves the product to the first of a target's `others` that accepts it."""

    kind = "gemm"

    def __init__(self, others: Sequence[Template[Any, Any]]) -> None:
        self.others = [each for each in others if each.kind == self.kind]

    def _template(self, gemm: GemmStage) -> Template[Any, Any]:
        return next(each for each in self.others if each.accepts(_widened(gemm)))

    def accepts(self, stage: GemmStage) -> bool:
        return bool(stage.blocks)

    def reads(self, stage: GemmStage, typed: Typed) -> list[Read]:
        given = (read for expander, each in _expanders(stage, typed) for read in expander.reads(each, typed))
        wide = self._template(stage).reads(_widened(stage), _with_expanded(stage, typed))
        return [*given, *(read for read in wide if read.tensor in typed.types)]

    def configure(self, stage: GemmStage, context: Context) -> ExpandedConfig:
        template = self._template(stage)
        own = template.configure(_widened(stage), _widened_context(stage, context))
        return ExpandedConfig(stage.precision, template, own)

    def candidates(
        self, stage: GemmStage, config: ExpandedConfig, context: Context, gpu: Gpu
    ) -> Iterator[ExpandedConfig]:
        others = config.template.candidates(
            _widened(stage), config.own, _widened_context(stage, context), gpu
        )
        return (replace(config, own=own) for own in others)

    def emit(self, stage: GemmStage, config: ExpandedConfig, context: Context) -> Emitted:
        emitted = config.template.emit(_widened(stage), config.own, _widened_context(stage, context))
        return emitted._replace(prepare=_expanders(stage, context.typed)[0])

    def cost(self, stage: GemmStage, config: ExpandedConfig, gpu: Gpu) -> StageCost:
        return config.template.cost(_widened(stage), config.own, gpu)

    def rounding(self, stage: GemmStage, config: ExpandedConfig) -> Rounding:
        return config.template.rounding(_widened(stage), config.own)

    def test_sizes(self, stage: GemmStage, config: ExpandedConfig) -> Iterator[TestSize]:
        return iter(config.template.test_sizes(_widened(stage), config.own))

    def launches(self, config: ExpandedConfig) -> int:
        return config.template.launches(config.own)

    def can_improve(self, config: ExpandedConfig, cost: StageCost) -> bool:
        return config.template.can_improve(config.own, cost)
