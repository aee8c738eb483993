"""What every template of the conv stage shares: its epilogue, the layouts of its operands, and its launch."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from ucutlass.codegen.encoding import encode_scalar, product_of
from ucutlass.codegen.layouts import ROW_ALIGNMENT, PackedLayout
from ucutlass.codegen.rules import MAX_EXTENT, Rule
from ucutlass.codegen.scalar_function import ELEMENTS, Scalars, Writer, finished
from ucutlass.codegen.source import CudaTemplate, Epilogue
from ucutlass.codegen.template import Config, Context, Emitted, Read, Template, TestSize
from ucutlass.codegen.tiles import TileConfig, round_up
from ucutlass.language import ir
from ucutlass.language.kinds.conv import ConvStage
from ucutlass.language.kinds.conv_geometry import SpatialAxis, beyond_im2col
from ucutlass.language.kinds.conv_steps import conv_form
from ucutlass.language.layouts import channels_last, channels_last_order
from ucutlass.language.precisions import PRECISIONS
from ucutlass.language.stages import Typed
from ucutlass.language.terms import MAX_TENSORS, Shape, Term, flops_of
from ucutlass.runtime.plan import Expression, LaunchArguments, Operand, Result

# The instructions that place and store one result.
SCATTER_FLOPS = 6


class ConvWork(NamedTuple):
    """`products` are multiply-adds with their padding, and `epilogue` is in FLOPs with those of the stores.

    DRAM is taken to give each input once. `epilogue_elements` are those that it stores or reads whole.
    """

    products: int
    epilogue: int
    flops: int
    dram_bytes: int
    epilogue_elements: int


def conv_work(conv: ConvStage) -> ConvWork:
    results = conv.groups * conv.outputs * conv.batch * math.prod(conv.lengths)
    weights = conv.groups * conv.outputs * conv.taps * conv.inputs
    read = conv.groups * conv.inputs * conv.batch * math.prod(map(SpatialAxis.span, conv.axes, conv.lengths))
    whole = results * (1 + sum(load.shape == conv.shape for load in conv.loads))
    moved = (read + weights) * ir.DTYPES[conv.dtype].size + whole * ir.DTYPES[conv.stores[0].type.dtype].size
    products, each = weights * conv.positions, flops_of(conv.terms)
    return ConvWork(products, results * (each + SCATTER_FLOPS), 2 * products + results * each, moved, whole)


def size_rule(conv: ConvStage) -> Rule:
    largest = max(round_up(conv.positions, 256) * conv.phases, conv.batch * conv.groups * conv.outputs)
    return Rule(
        "",
        min(conv.batch, conv.inputs, conv.outputs) > 0 and largest <= MAX_EXTENT,
        "the convolution is empty, or too large for 32-bit extents",
        "keep the batch times the result's positions from 1 to 2^31",
    )


def suits_im2col(conv: ConvStage) -> bool:
    is_open = conv.algorithm is None and conv.precision != "fp32" and not beyond_im2col(conv.axes)
    return is_open or conv.algorithm == "im2col"


def channel_sizes(conv: ConvStage, inputs: int, outputs: int, groups: int) -> Iterator[TestSize]:
    """For a kernel that takes this many channels of a group at a time."""
    yield TestSize("a second image", conv.shape[:1], 1)
    yield TestSize("a second iteration of the channel loop", (conv.channels,), groups * inputs)
    yield TestSize("a second block of output channels", conv.shape[1:2], groups * outputs)


def mainloop_sizes(conv: ConvStage, config: TileConfig, rows: int = 0) -> Iterator[TestSize]:
    """`rows` are those of a tile, if blocks join to make it taller than their own."""
    batch, _, *lengths = conv.shape
    yield from channel_sizes(conv, config.k_per_tile, config.tile[1], conv.groups)
    yield TestSize("a second tile of positions", (batch, *lengths), (rows or config.tile[0]) * conv.phases)
    for path, count in config.mainloop_paths():
        yield TestSize(
            path, (conv.channels,), conv.groups * config.k_per_tile * (count // conv.taps_per_phase)
        )


def lies_channels_last(typed: Typed, name: str) -> bool:
    shape = typed.types[name].shape
    return len(shape) > 2 and typed.strides[name] == channels_last(typed.program.extents(shape))


def offset_of(typed: Typed, conv: ConvStage, load: Term) -> str:
    """The function's argument that gives an operand's element."""
    form = conv_form(load.shape, conv.shape) or ""
    whole = "last" if lies_channels_last(typed, load.name) and load.shape == conv.shape else "first"
    return {"scalar": "0", "whole": whole}.get(form, form)


def conv_function(typed: Typed, conv: ConvStage) -> Epilogue:
    scalars = Scalars()
    writer = Writer(scalars, {term: "sum" for term in conv.terms if term.op == "product"})
    for index, load in enumerate(conv.loads):
        element, writer.values[load] = ELEMENTS[typed.types[load.name].dtype], f"load{index}"
        writer.lines.append(
            f"float const load{index} = load_float<{element}>(p{index}, {offset_of(typed, conv, load)});"
        )
    places = [("int", "channel"), ("int", "plane"), ("int64_t", "first"), ("int64_t", "last")]
    pointers = [("void const*", f"p{index}") for index in range(MAX_TENSORS)]
    return finished(writer, conv.stores[0].term, places + pointers, ("loads.cuh",) * bool(conv.loads))


def has_unit_stride(typed: Typed, conv: ConvStage) -> bool:
    return typed.strides[conv.node.source.name][-1] == 1


def _im2col_reads(conv: ConvStage, typed: Typed) -> tuple[Read, Read]:
    """The input with its channels last, and the weights with their taps first. A view sets groups apart."""
    x, w, transposed = conv.node.source.name, conv.node.weights.name, conv.node.transposed
    mode, rank, width = PRECISIONS[conv.precision], len(conv.shape), f"{conv.name}:channels"

    def packed(name: str, order: tuple[int, ...], view: Shape = ()) -> Read:
        return Read(
            name, PackedLayout(mode.element, mode.parts == 2, order=order), view, (width, conv.inputs)
        )

    spatial, shifted = tuple(range(2, rank)), tuple(range(3, rank + 1))
    weights = packed(w, (*spatial, 1, 0) if transposed else (*spatial, 0, 1))
    if conv.groups > 1:
        batch, _, *lengths = typed.types[x].shape
        if transposed:
            weights = packed(w, (*shifted, 0, 2, 1), (conv.groups, width, *typed.types[w].shape[1:]))
        return packed(x, (1, 0, *shifted, 2), (batch, conv.groups, width, *lengths)), weights
    is_aligned = conv.inputs * ir.DTYPES[conv.dtype].size % ROW_ALIGNMENT == 0
    is_ready = is_aligned and lies_channels_last(typed, x) and (mode.element, mode.parts) == (conv.dtype, 1)
    return Read(x) if is_ready else packed(x, channels_last_order(rank)), weights


def in_five(shape: Shape) -> list[Any]:
    """As [B, C, D, H, W]."""
    return [*shape[:2], *(1,) * (5 - len(shape)), *shape[2:]]


def window_checks(name: str, weights: Shape, axes: Sequence[SpatialAxis]) -> list[list[Expression]]:
    """Rules that refuse weights with another window than the one that the kernel was built for."""
    message = f"the kernels were made for a window of {[axis.size for axis in axes]}, and {name} has another"
    hint = "compile the program with the new window"
    return [[dim, axis.size, message, hint] for dim, axis in zip(weights[2:], axes, strict=True)]


def derived_sizes(conv: ConvStage) -> list[list[Expression]]:
    """Defines the convolution's sizes, and checks the weights against the input."""
    x, w, y, groups = conv.source, conv.weights, conv.shape, conv.groups
    both: list[Expression] = [w[0], ["mul", w[1], groups]]
    takes, gives = both if conv.node.transposed else both[::-1]
    spatial = zip(y[2:], x[2:], conv.sliding_axes, strict=True)
    rules: list[list[Expression]] = [[x[1], takes], [y[1], gives]]
    rules += window_checks(conv.node.weights.name, w, conv.axes)
    rules += ([dim, ["slide", length, *map(int, axis)]] for dim, length, axis in spatial)
    # The groups must divide the channels.
    return [*rules, [w[0], ["mul", groups, ["ceil_div", w[0], groups]]]]


_Config = TypeVar("_Config", bound=Config)


class ConvTemplate(Template[ConvStage, _Config]):
    """A kernel for a plain stage. One that is no `implicit_gemm` reads by any strides."""

    kind, stores_slices = "conv", True
    # Their estimates leave out a block's latency and most traffic in shared memory, which the box's counts.
    handicap = 1.15
    cuda: CudaTemplate
    implicit_gemm: bool

    @abstractmethod
    def members(self, conv: ConvStage, config: _Config, typed: Typed) -> str:
        """Those of the kernel's `Config` in C++."""

    def reads(self, stage: ConvStage, typed: Typed) -> list[Read]:
        plain = Read(stage.node.source.name), Read(stage.node.weights.name)
        operands = _im2col_reads(stage, typed) if self.implicit_gemm else plain
        return [*operands, *(Read(load.name) for load in stage.loads)]

    def emit(self, stage: ConvStage, config: _Config, context: Context) -> Emitted:
        function = conv_function(context.typed, stage)
        members = self.members(stage, config, context.typed)
        members += f"\n  using Output = {ELEMENTS[stage.stores[0].type.dtype]};"
        unit = self.cuda.unit(context.comment, function, members)
        return Emitted("conv", self._launch(stage, context.typed, function), unit)

    def _launch(self, conv: ConvStage, typed: Typed, function: Epilogue) -> LaunchArguments:
        stage, (inputs, weights, *_) = conv.node, self.reads(conv, typed)
        x, w, y = typed.types[inputs.tensor].shape, typed.types[weights.tensor].shape, conv.shape
        last = list(channels_last_order(len(y)))
        operands: list[Operand] = [
            {"name": inputs.tensor, "view": in_five(x), "unit": 4 if has_unit_stride(typed, conv) else None},
            {"name": weights.tensor, "view": [*w[:2], conv.taps]},
        ]
        if self.implicit_gemm:
            rows = [product_of((conv.groups, x[0], *x[2:])), product_of((conv.taps, y[1]))]
            operands = [
                {
                    "name": read.stored,
                    "order": list(read.layout.order) if read.layout else last,
                    "view": [1, count, -1],
                    "form": "pixels",
                }
                for read, count in zip((inputs, weights), rows, strict=True)
            ]
        for load in conv.loads:
            order = last if offset_of(typed, conv, load) == "last" else None
            operands.append({"name": load.name, "order": order, "view": [-1], "form": "dense"})

        result: Result = {
            "name": stage.name,
            "dtype": ir.DTYPES[conv.stores[0].type.dtype].torch,
            "shape": list(y),
            "view": in_five(y),
            "aligned": False,
            "memory": last if conv.stores[0].type.channels_last else None,
        }
        return {
            "derive": derived_sizes(conv),
            "results": [result],
            "operands": operands,
            "sizes": [
                x[0],
                conv.groups,
                *(["ceil_div", shape[1], conv.groups] for shape in (x, y)),
                *in_five(x)[2:],
                *in_five(y)[2:],
            ],
            "constants": [
                int(stage.transposed),
                len(conv.axes),
                len(conv.loads),
                *(n for axis in conv.all_axes for n in axis[:5]),
            ],
            "scalars": [encode_scalar(scalar) for scalar in function.scalars],
            "max_size": MAX_EXTENT,
        }
