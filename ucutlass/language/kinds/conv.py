"""The conv stage: a convolution, or a transposed one, with a fused prologue and epilogue."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from ucutlass.errors import ProgramError
from ucutlass.language import ir
from ucutlass.language.kinds.conv_depthwise import depthwise_weights, is_depthwise_step
from ucutlass.language.kinds.conv_geometry import Conv, SpatialAxis, beyond_im2col, pool_window, spatial_axes
from ucutlass.language.kinds.conv_steps import (
    conv_form,
    is_along,
    is_product,
    joins_boxes,
    named_shapes,
    typed_stores,
)
from ucutlass.language.kinds.map import Output
from ucutlass.language.precisions import NATIVE_PRECISION, PRECISIONS
from ucutlass.language.scope import Scope, axes_of
from ucutlass.language.stages import GemmShape, Kind, Sizes, TypedStage, volume
from ucutlass.language.terms import MAX_TENSORS, Shape, Term, reachable, show

# Under this many products for a result, a kernel on the CUDA cores keeps up with memory.
DIRECT_PRODUCTS = 128
# The floats of weights that the direct kernel keeps in shared memory, and so the most taps in fp32.
DIRECT_WEIGHTS = 8192
# The options that only one algorithm has.
OWN_OPTIONS = {"box": ("box", "channels", "split"), "im2col": ("tile", "cluster", "schedule", "stages")}


@dataclass(frozen=True)
class ConvStage(TypedStage):
    """`inputs` and `outputs` count one group's channels, and `lengths` are the convolution's own.

    `source` is the shape of its input, `shape` its own, and `pooled` that after a pool over `window`. If its
    prologue starts with a depthwise convolution, that has the stage's geometry, as `depthwise_axes`.
    """

    node: Conv
    precision: str
    axes: tuple[SpatialAxis, ...]
    groups: int
    batch: int
    inputs: int
    outputs: int
    lengths: tuple[int, ...]
    source: Shape
    weights: Shape
    shape: Shape
    pooled: Shape
    window: tuple[int, ...]
    stores: tuple[Output, ...]
    depthwise_axes: tuple[SpatialAxis, ...] = ()
    # Its sums are short, and PyTorch's own error, to which a kernel's is compared, grows with them too.
    reduced_dims = ()
    derives_sizes = True

    @property
    def all_axes(self) -> tuple[SpatialAxis, ...]:
        """The axes D, H and W, where a missing one has size 1."""
        return (SpatialAxis(transposed=self.node.transposed),) * (3 - len(self.axes)) + self.axes

    @property
    def sliding_axes(self) -> tuple[SpatialAxis, ...]:
        """Those that lead from the input's lengths to the convolution's."""
        return self.depthwise_axes or self.axes

    @property
    def depthwise_taps(self) -> int:
        return math.prod(axis.size for axis in self.depthwise_axes) if self.depthwise_axes else 0

    @property
    def depthwise(self) -> Term | None:
        """The prologue's depthwise convolution. Its operands are the input and its weights."""
        return next(filter(is_depthwise_step, self.terms), None)

    @property
    def channels(self) -> ir.Dim:
        """The input's axis of channels, of all groups."""
        return self.source[1]

    @property
    def taps(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def phases(self) -> int:
        return math.prod(axis.phases for axis in self.axes)

    @property
    def taps_per_phase(self) -> int:
        return -(-self.taps // self.phases)

    @property
    def positions(self) -> int:
        """The output positions of one phase, in all images."""
        return self.batch * math.prod(-(-n // s.phases) for n, s in zip(self.lengths, self.axes, strict=True))

    @cached_property
    def epilogue(self) -> list[Term]:
        """The terms from the convolution on."""
        return reachable(self.values.values(), is_product)

    @property
    def product(self) -> Term:
        """The convolution. Its operand, if it has one, is the prologue."""
        return next(filter(is_product, self.epilogue))

    @property
    def loads(self) -> list[Term]:
        """Those of the epilogue."""
        return [term for term in self.epilogue if term.op == "load"]

    @property
    def along(self) -> tuple[int, ...]:
        return axes_of(self.node, len(self.shape)) if self.node.geometry.along else ()

    @property
    def reductions(self) -> list[Term]:
        return list(filter(is_along, self.epilogue))

    @cached_property
    def joins_boxes(self) -> bool:
        return joins_boxes(self.epilogue, self.shape, self.along)

    @property
    def is_plain(self) -> bool:
        """Whether it has one result, and only such pointwise steps as every kernel can run."""
        are_readable = len(self.loads) <= MAX_TENSORS and all(
            conv_form(x.shape, self.shape) for x in self.loads
        )
        return are_readable and not (self.product.args or self.window or self.along or self.stores[1:])

    @property
    def algorithm(self) -> str | None:
        """The kernel that it names, or that its options or its steps need. None leaves the choice open."""
        options = self.node.options
        implied = (
            name for name, own in OWN_OPTIONS.items() if any(getattr(options, x) is not None for x in own)
        )
        return options.algorithm or next(implied, None if self.is_plain else "box")

    @property
    def values(self) -> dict[str, Term]:
        return {store.name: store.term for store in self.stores}

    def with_terms(self, new: Mapping[Term, Term]) -> Self:
        return replace(self, stores=tuple(each._replace(term=new[each.term]) for each in self.stores))

    def as_gemm(self, sizes: Sizes) -> GemmShape:
        batch, channels, *lengths = (volume([dim], sizes) for dim in self.source)
        axes = zip(self.sliding_axes, lengths, strict=True)
        positions = math.prod(max(axis.count(n), 0) for axis, n in axes)
        n = volume(self.weights[:2], sizes) // max(channels, 1)
        return GemmShape(self.groups, batch * positions, n, channels // self.groups * self.taps_per_phase)

    @property
    def flops(self) -> int:
        """Each weight meets each position of the output, or of the input if transposed."""
        axes = zip(self.axes, self.lengths, strict=True)
        positions = math.prod(axis.span(length) if axis.transposed else length for axis, length in axes)
        each_input = self.outputs * self.taps + self.depthwise_taps
        return 2 * self.batch * positions * self.groups * self.inputs * each_input

    @property
    def can_set_precision(self) -> bool:
        """A convolution whose groups cannot fill the narrowest tile stays on the CUDA cores."""
        fills = self.inputs > 1 and self.outputs >= 8 and not beyond_im2col(self.axes)
        return PRECISIONS[self.precision].on_tensor_cores or (
            fills and self.algorithm != "direct" and not self.node.options.precision
        )


def prefers_direct(axes: tuple[SpatialAxis, ...], inputs: int, outputs: int) -> bool:
    """Whether the CUDA cores suit it better than bf16x3 on the tensor cores, which pad its channels."""
    products = inputs * math.prod(axis.size / axis.phases for axis in axes)
    return bool(beyond_im2col(axes)) or inputs * outputs <= 64 or (inputs < 8 and products <= DIRECT_PRODUCTS)


def _result_sizes(
    scope: Scope, stage: Conv, x: Shape, w: Shape, axes: tuple[SpatialAxis, ...]
) -> tuple[int, ...]:
    """Checks the weights against the input."""
    sizes, groups = scope.program.sizes, stage.groups
    (batch, channels, *lengths), (outer, inner) = sizes(x), sizes(w[:2])
    takes, gives = (outer, inner * groups) if stage.transposed else (inner * groups, outer)
    is_tied = (groups > 1 and not stage.transposed) or x[1] == w[not stage.transposed]
    if groups < 1 or outer % groups or takes != channels or not is_tied:
        layout = "[C, N / groups, ...]" if stage.transposed else "[N, C / groups, ...]"
        message = f"the weights {show(w)} do not fit the input {show(x)} in {groups} group(s)"
        raise ProgramError(message, f"they are {layout}, as in torch, with C by one name", stage.weights.span)
    counts = tuple(axis.count(length) for axis, length in zip(axes, lengths, strict=True))
    if min(counts) < 1:
        raise ProgramError("the window is larger than its input", "use a smaller one, or pad", stage.span)
    return batch, gives, *counts


def _precision(stage: Conv, dtype: str, axes: tuple[SpatialAxis, ...], inputs: int, outputs: int) -> str:
    algorithm = stage.options.algorithm
    is_direct = algorithm == "direct" or (algorithm != "im2col" and prefers_direct(axes, inputs, outputs))
    usual = "fp32" if is_direct else NATIVE_PRECISION[dtype]
    precision = stage.options.precision or usual
    if precision != "fp32" and dtype not in PRECISIONS[precision].accepts:
        message = f"{precision} cannot multiply {dtype} operands"
        raise ProgramError(message, f"use with_precision({usual})", stage.where("precision"))
    return precision


def _check_algorithm(conv: ConvStage) -> None:
    node, algorithm = conv.node, conv.algorithm
    named = ("algorithm", *OWN_OPTIONS["im2col"])
    if algorithm in ("im2col", "direct") and not conv.is_plain:
        message = f"the {algorithm} kernel has one result, and no prologue, pool or reduction"
        hint = (
            "use with_algorithm(box), or do those in a map stage; it reads values for each image and channel"
        )
        raise ProgramError(message, hint, node.where(*named))
    if algorithm in ("im2col", "direct") and (algorithm == "im2col") == (conv.precision == "fp32"):
        message = "the direct kernel runs fp32 on the CUDA cores, and im2col the other precisions"
        raise ProgramError(message, "remove this option, or change the precision", node.where(*named))
    for other, options in OWN_OPTIONS.items():
        for option in (x for x in options if other != algorithm and getattr(node.options, x) is not None):
            hint = f"remove it, or use only the options of with_algorithm({other})"
            raise ProgramError(f"the {algorithm} kernel has no with_{option}", hint, node.where(option))
    if algorithm == "im2col" and (beyond := beyond_im2col(conv.axes)):
        hint = "remove its tuning options, and use with_precision(fp32) or with_algorithm(box)"
        raise ProgramError(f"im2col TMA cannot do {beyond}", hint, node.where("precision", *named))


def type_conv(scope: Scope, stage: Conv) -> ConvStage:
    x, w = scope.load(stage.source).shape, scope.load(stage.weights).shape
    dtype, other = (scope.types[name.name].dtype for name in (stage.source, stage.weights))
    if len(x) != len(w) or not 3 <= len(x) <= 5 or dtype != other or dtype not in ir.KERNEL_DTYPES:
        hint = "give [B, C, ...] with 1 to 3 spatial axes, and weights of the same rank and type"
        raise ProgramError(
            f"cannot convolve {dtype}{show(x)} with {other}{show(w)}", hint, stage.weights.span
        )
    depthwise = depthwise_weights(scope, stage, x, w)
    sliding = spatial_axes(stage, scope.program.sizes((depthwise or w)[2:]))
    axes, before = ((SpatialAxis(),) * len(sliding), sliding) if depthwise else (sliding, ())
    batch, made, *lengths = sizes = _result_sizes(scope, stage, x, w, sliding)
    window = pool_window(stage, len(axes))
    shapes = named_shapes(scope, stage, (x[0], w[stage.transposed]), sizes, window)
    inputs, outputs = scope.program.sizes(x)[1] // stage.groups, made // stage.groups
    precision = _precision(stage, dtype, axes, inputs, outputs)
    counts = (stage.groups, batch, inputs, outputs, tuple(lengths))
    stores = typed_stores(scope, stage, shapes, (*x[:2], *shapes.whole[2:]) if depthwise else x)
    conv = ConvStage(
        stage, dtype, precision, axes, *counts, x, w, shapes.whole, shapes.pooled, window, stores, before
    )
    _check_algorithm(conv)
    return conv


KIND = Kind(
    heads=("conv", "conv_transpose"),
    operands='NAME "," NAME',
    options=("precision", "algorithm", "promotion", *OWN_OPTIONS["box"], *OWN_OPTIONS["im2col"]),
    build=lambda head, results, x, w, **rest: Conv(results, x, w, head != "conv", **rest),
    type=type_conv,
)
