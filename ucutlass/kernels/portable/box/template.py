"""The box convolution as a template, for every target: on wgmma, mma.sync or the CUDA cores."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ucutlass.codegen.conv import channel_sizes, derived_sizes, size_rule
from ucutlass.codegen.cost import StageCost
from ucutlass.codegen.encoding import encode_scalar, product_of
from ucutlass.codegen.rules import check
from ucutlass.codegen.source import TranslationUnit
from ucutlass.codegen.template import EMULATED_SMS, Context, Emitted, Read, Rounding, Template, TestSize
from ucutlass.codegen.tiles import mma_k
from ucutlass.gpus import Gpu
from ucutlass.kernels.portable.box.config import BoxConfig
from ucutlass.kernels.portable.box.constants import config_code
from ucutlass.kernels.portable.box.cost import box_cost
from ucutlass.kernels.portable.box.function import FunctionWriter
from ucutlass.kernels.portable.box.passes import CHANNEL, in_box_order
from ucutlass.kernels.portable.box.problem import problem_of
from ucutlass.kernels.portable.box.results import finish_of, parts_dim
from ucutlass.kernels.portable.box.search import best_first, configurations, first_legal
from ucutlass.kernels.portable.box.weights import PackedTaps, PackedWeights, TapPacker, WeightPacker
from ucutlass.language import ir
from ucutlass.language.kinds.conv import ConvStage
from ucutlass.language.layouts import channels_last_order
from ucutlass.language.stages import Typed
from ucutlass.language.terms import Shape, padded
from ucutlass.runtime.plan import Expression, LaunchArguments, Operand, Result

# The kernel adds a box's sides and halo to positions in 32 bits.
MOST_EXTENT = 2**30


def _operand(conv: ConvStage, name: str, shape: Shape) -> Operand:
    rank = len(conv.shape)
    view: list[Expression] = list(in_box_order(padded(shape, rank), 1))
    return {"name": name, "order": list(channels_last_order(rank)), "view": view}


def _packed(weights: PackedWeights) -> Operand:
    return {"name": weights.name, "view": [-1]}


def _result(conv: ConvStage, tensor: ir.Tensor) -> Result:
    operand, type = _operand(conv, tensor.name, tensor.type.shape), tensor.type
    return {
        **operand,
        "dtype": ir.DTYPES[type.dtype].torch,
        "shape": list(type.shape),
        "memory": operand["order"] if type.channels_last else None,
    }


def _derived(conv: ConvStage, config: BoxConfig, has_parts: bool) -> list[list[Expression]]:
    """The sizes that it defines, and those that it was built for and so checks."""
    problem, shape, rules = config.problem, in_box_order(conv.shape, 1), derived_sizes(conv)
    sides = [side * phases for side, phases in zip(config.box, config.phases, strict=True)]
    pools = zip(conv.pooled[2:], conv.shape[2:], conv.window, strict=True) if conv.window else ()
    rules += ([dim, ["floor_divide", whole, side]] for dim, whole, side in pools)
    rules += ([dim, conv.groups] for dim in (conv.shape[1], conv.source[1]) if problem.is_depthwise)
    if has_parts:
        boxes = product_of(["ceil_div", shape[a], sides[a]] for a in sorted(problem.walked))
        rules.append([parts_dim(conv), ["ceil_div", boxes, ["ceil_div", boxes, config.split]]])
    return rules


class BoxConv(Template[ConvStage, BoxConfig]):
    kind = "conv"
    handicap = 1.0
    stores_slices = True

    def accepts(self, stage: ConvStage) -> bool:
        return stage.algorithm in (None, "box")

    def reads(self, stage: ConvStage, typed: Typed) -> list[Read]:
        loads = (term.name for term in stage.terms if term.op == "load")
        return list(map(Read, (stage.node.source.name, stage.node.weights.name, *loads)))

    def configure(self, stage: ConvStage, context: Context) -> BoxConfig:
        """The first legal configuration. If there is none, it refuses the one that breaks a rule last."""
        check(stage.node, [size_rule(stage)])
        problem = problem_of(stage, context.typed)
        if legal := first_legal(problem, stage.node.options):
            return legal
        every = configurations(problem, stage.node.options)
        nearest = max(
            every, key=lambda each: next(n for n, rule in enumerate(each.rules()) if not rule.holds)
        )
        check(stage.node, filter(None, [nearest.broken_rule]))
        return nearest

    def choose(self, stage: ConvStage, context: Context, gpu: Gpu) -> BoxConfig:
        """The best estimate among those that have the stage's options."""
        config = self.configure(stage, context)
        return best_first(config.problem, stage.node.options, gpu)[0][1]

    def candidates(self, stage: ConvStage, config: BoxConfig, context: Context, gpu: Gpu) -> list[BoxConfig]:
        options = replace(stage.node.options, box=None, channels=None, split=None)
        return [each for _, each in best_first(config.problem, options, gpu)]

    def emit(self, stage: ConvStage, config: BoxConfig, context: Context) -> Emitted:
        problem, types = config.problem, context.typed.types
        function = FunctionWriter(stage, config, context.typed)
        code, finish = function.code(), finish_of(stage, config)
        definitions = f"{config_code(stage, config, function)}\n\n{code}"
        header = "box_depthwise.cuh" if problem.sliding else "box_conv.cuh"
        unit = TranslationUnit(context.comment, (header,), definitions, "BoxConv<Config, Function>")
        weights = PackedWeights(stage.node, stage.dtype, None, stage, config)
        taps = PackedTaps(stage.node, stage.dtype, None, stage, config)
        shapes = (in_box_order(shape, 1) for shape in (stage.shape, stage.source))
        sizes: list[Expression] = [n for *x, c in shapes for n in (*x, ["ceil_div", c, problem.groups])]
        whole = in_box_order(stage.shape, 1)
        launch: LaunchArguments = {
            "derive": _derived(stage, config, bool(finish)),
            "limits": [[whole[a], config.box[a] * config.phases[a]] for a in sorted(problem.covered)],
            "results": [_result(stage, tensor) for tensor in function.results],
            "operands": [
                _operand(stage, stage.node.source.name, stage.source),
                _packed(weights),
                *(_operand(stage, name, types[name].shape) for name in function.loads),
                *([_packed(taps)] if problem.sliding else []),
            ],
            "sizes": sizes,
            "constants": [problem.groups, config.split],
            "scalars": [encode_scalar(scalar) for scalar in function.scalars.values],
            "max_size": MOST_EXTENT,
        }
        prepare = (TapPacker(), taps) if problem.sliding else (WeightPacker(), weights)
        return Emitted("conv", launch, unit, finish, prepare)

    def cost(self, stage: ConvStage, config: BoxConfig, gpu: Gpu) -> StageCost:
        return box_cost(stage.name, config, gpu)

    def rounding(self, stage: ConvStage, config: BoxConfig) -> Rounding:
        """The figures are those of the GEMMs on the same instructions."""
        if stage.precision == "fp32":
            return Rounding()
        bits, halves = (25, 1) if config.problem.has_wgmma else (24, 2)
        return Rounding(stage.precision, bits, mma_k(stage.precision) // halves, config.promotion)

    def test_sizes(self, stage: ConvStage, config: BoxConfig) -> Iterator[TestSize]:
        problem, (channels, *_) = config.problem, stage.source[1:]
        yield from channel_sizes(stage, config.chunk, config.box[CHANNEL], problem.groups)
        yield TestSize("the reuse of a slot of the input", (channels,), 2 * problem.groups * config.chunk)
        if config.promotion:
            summed = max(config.chunk, config.promotion // stage.taps_per_phase)
            yield TestSize("a promotion", (channels,), problem.groups * summed)
        sides = [side * phases for side, phases in zip(config.box, config.phases, strict=True)]
        shape = in_box_order(stage.shape, 1)
        for axis, name in enumerate(("images", "planes", "rows", "columns")):
            yield TestSize(f"a second box of {name}", shape[axis : axis + 1], sides[axis])
        if walked := sorted(problem.walked):
            first = config.split * math.prod(sides[a] for a in walked)
            yield TestSize("a task's second box", tuple(shape[a] for a in walked), first)
        else:
            resident = EMULATED_SMS * config.memory.blocks * math.prod(sides[:CHANNEL])
            yield TestSize("a block's second box", shape[:CHANNEL], resident)
