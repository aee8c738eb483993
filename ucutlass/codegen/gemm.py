"""What every template of the gemm stage shares: the layouts of its operands, and its launch."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeVar

from ucutlass.codegen.encoding import encode_scalar, product_of, split_length
from ucutlass.codegen.gemm_results import (
    derived_sizes,
    finish_of,
    partial_stores,
    result_stores,
    with_wanted_layout,
)
from ucutlass.codegen.layouts import ROW_ALIGNMENT, PackedLayout
from ucutlass.codegen.rules import MAX_EXTENT
from ucutlass.codegen.scalar_function import epilogue_function
from ucutlass.codegen.source import CudaTemplate
from ucutlass.codegen.strips import strip_function
from ucutlass.codegen.template import Config, Context, Emitted, Read, Template, TestSize
from ucutlass.codegen.tiles import TileConfig
from ucutlass.language import ir
from ucutlass.language.kinds.gemm import GemmStage
from ucutlass.language.kinds.gemm_epilogue import Load, is_finished_later, spans_tiles
from ucutlass.language.layouts import reshaped
from ucutlass.language.precisions import PRECISIONS
from ucutlass.language.stages import Typed
from ucutlass.language.terms import Shape, reachable
from ucutlass.runtime.plan import Expression, LaunchArguments, Layout, Operand

TRIANGLES = {"": "kFull", "triu": "kUpper", "tril": "kLower"}


class Matrices(NamedTuple):
    """A tensor as [batch, rows, columns]. If `transposed`, its last two axes change places for that."""

    name: str
    batch: Shape
    rows: Shape
    columns: Shape
    transposed: bool = False
    layout: PackedLayout | None = None
    # Whether the kernel needs the elements of a row side by side, whatever the form is.
    is_unit: bool = False

    def is_aligned(self, typed: Typed) -> bool:
        """Whether its rows are contiguous and aligned as they lie."""
        type, strides = typed.types[self.name], typed.strides[self.name]
        extents = typed.program.extents(type.shape)
        if self.transposed:
            extents, strides = (*extents[:-2], *extents[:-3:-1]), (*strides[:-2], *strides[:-3:-1])
        wanted = [math.prod(typed.program.extents(part)) for part in (self.batch, self.rows, self.columns)]
        merged = reshaped(extents, strides, wanted)
        if merged is None or (merged[2] != 1 and wanted[2] > 1):
            return False
        # A single row has no pitch of its own, and is given its length.
        pitches = [pitch if size > 1 else wanted[2] for size, pitch in zip(wanted[:2], merged, strict=False)]
        return all(pitch and pitch * ir.DTYPES[type.dtype].size % ROW_ALIGNMENT == 0 for pitch in pitches)

    def aligned(self, typed: Typed, element: str) -> "Matrices":
        """In aligned rows of this type: as it lies, or packed."""
        is_ready = typed.types[self.name].dtype == element and self.is_aligned(typed)
        return self._replace(layout=None if is_ready else PackedLayout(element, transposed=self.transposed))

    def operand(self, form: Layout) -> Operand:
        columns = product_of(self.columns)
        columns = split_length(columns) if self.layout and self.layout.split else columns
        view = [product_of(self.batch), product_of(self.rows), columns]
        name = Read(self.name, self.layout).stored
        operand: Operand = {"name": name, "swapped": self.transposed, "view": view, "form": form}
        return {**operand, "unit": 2} if self.is_unit else operand


class Layouts(NamedTuple):
    """Whether the kernel sees each operand `k_major`, and how it stores its first result.

    That is as `element`, in high and low halves if `split`, and in rows that may be `aligned`.
    """

    k_major: list[bool]
    element: str
    split: bool
    aligned: bool


class GemmKernel(NamedTuple):
    """The `members` of its `Config` in C++, the `form` of its results, and further `sizes` and `headers`.

    The kernel is told the length of a row as it is stored, unless it names its own `k`.
    """

    members: str
    form: Layout = "any"
    sizes: tuple[int, ...] = ()
    headers: tuple[str, ...] = ()
    k: ir.Dim | None = None


def gemm_flops(gemm: GemmStage) -> int:
    """With those of the epilogue."""
    return gemm.flops + gemm.batches * gemm.m * gemm.n * gemm.epilogue_flops


def sizes_along_k(gemm: GemmStage) -> list[list[Expression]]:
    """Checks the lengths of packed codes and of their tables. Only a table's last group may be short."""
    rules: list[list[Expression]] = [[dim, ["ceil_div", gemm.k_dim, each]] for dim, each in gemm.divisors]
    return rules + [[gemm.k_dim, ["mul", each.stored_k, 2]] for each in gemm.codes if each and each.bits == 4]


def matrices_of_b(gemm: GemmStage) -> int:
    """Those that it reads for each matrix of A. A group without rows is skipped."""
    return min(gemm.group_count, gemm.m)


def share_beside_triangles(
    triangles: tuple[str, str, str], sizes: tuple[int, int, int], side: int, reach: int
) -> float:
    """The share of k-tiles outside the zero halves. A tile's longer `side` becomes a cluster's `reach`."""
    (a, b, result), (m, n, k) = triangles, sizes
    if not (count := bool(a) + bool(b)):
        # The clusters on the diagonal are computed whole.
        return min(1, 1 / 2 + reach / min(m, n) + abs(m - n) / max(m, n)) if result else 1
    # Two like triangles overlap in a sixth of the cube, and two unlike ones in a third.
    share = 1 / 2 if count == 1 else 1 / 6 if a == b else 1 / 3
    return min(1, share + count * side / (2 * k))


def tile_sizes(gemm: GemmStage, height: int, width: int) -> Iterator[TestSize]:
    yield TestSize("a second matrix", gemm.batch, 1)
    yield TestSize("a second tile of rows", gemm.rows, height)
    yield TestSize("a second tile of columns", (gemm.columns,), width)


def mainloop_sizes(gemm: GemmStage, config: TileConfig) -> Iterator[TestSize]:
    yield from tile_sizes(gemm, *config.tile[:2])
    for path, count in (("a second k-tile", 1), *config.mainloop_paths()):
        yield TestSize(path, (gemm.k_dim,), count * config.k_per_tile)


_Config = TypeVar("_Config", bound=Config)


class GemmTemplate(Template[GemmStage, _Config]):
    """`loads` says how the kernel reads its operands: by any strides, from aligned K-major rows, or by TMA.

    TMA also reads a 16-bit operand that is not K-major, and an epilogue's whole tensors. A kernel that
    `gathers` finds A's rows through cuda/gather.cuh.
    """

    kind, stores_slices, gathers = "gemm", True, False
    cuda: CudaTemplate
    loads: Literal["strided", "aligned", "tma"]

    @abstractmethod
    def instantiate(self, gemm: GemmStage, config: _Config, layouts: Layouts) -> GemmKernel: ...

    @abstractmethod
    def strip_columns(self, gemm: GemmStage, config: _Config) -> int:
        """The columns of the product that one warp holds; see cuda/strips.cuh."""

    def works_on_strips(self, gemm: GemmStage) -> bool:
        """Otherwise the epilogue is a function of one element, and the kernel loads and stores."""
        return True

    def _operand(self, gemm: GemmStage, typed: Typed, side: int) -> tuple[Matrices, bool]:
        """The operand, and whether the kernel sees it K-major."""
        operand, mode = (gemm.node.a, gemm.node.b)[side], PRECISIONS[gemm.precision]
        shape, rows = typed.types[operand.name].shape, (gemm.columns,) if side else gemm.rows
        batch, k_last = shape[: len(shape) - len(rows) - 1], operand.transposed == bool(side)
        if (codes := gemm.codes[side]) and gemm.expands:
            narrow = Matrices(operand.name, batch, rows, (codes.stored_k,), not k_last)
            return narrow.aligned(typed, codes.dtype), True
        k_major = Matrices(operand.name, batch, rows, (gemm.k_dim,), not k_last)
        mn_major = Matrices(operand.name, batch, (gemm.k_dim,), rows, k_last)
        if self.loads == "strided":
            return (mn_major if side else k_major), gemm.k_major[side]
        if mode.element == gemm.dtype and mode.parts == 1:
            if k_major.is_aligned(typed):
                return k_major, True
            can_transpose = ir.DTYPES[gemm.dtype].size == 2 and len(rows) == 1 and not gemm.k_major[side]
            if can_transpose and self.loads == "tma" and mn_major.is_aligned(typed):
                return mn_major, False
        return k_major._replace(layout=PackedLayout(mode.element, mode.parts == 2, not k_last)), True

    def _tables(self, gemm: GemmStage, typed: Typed, side: int) -> Iterator[tuple[Matrices, Layout]]:
        """A's scales by any strides, and B's tables in aligned rows along N."""
        operand, codes = self._operand(gemm, typed, side)[0], gemm.codes[side]
        for _, name in codes.tables if codes else ():
            assert codes
            if side:
                table = Matrices(name, operand.batch, (codes.groups,), operand.rows, not operand.transposed)
                yield table.aligned(typed, codes.table_dtype), "tma"
            else:
                table = Matrices(name, operand.batch, operand.rows, (codes.groups,), operand.transposed)
                yield table if typed.types[name].dtype == "f32" else table.aligned(typed, "f32"), "any"

    def _load(self, gemm: GemmStage, typed: Typed, load: Load) -> tuple[Matrices, Layout]:
        """A tensor of the epilogue, and the form that it must have."""
        rows = gemm.rows * (load.broadcast in ("column", "tensor"))
        columns = (load.columns,) * (load.broadcast in ("row", "tensor"))
        matrices = Matrices(load.name, gemm.batch * load.batched, rows, columns)
        if self.works_on_strips(gemm):
            return matrices._replace(is_unit=bool(columns) and typed.strides[load.name][-1] == 1), "any"
        if load.broadcast != "tensor":
            return (matrices._replace(is_unit=True), "any") if columns else (matrices, "dense")
        return matrices._replace(
            layout=None if matrices.is_aligned(typed) else PackedLayout(load.dtype)
        ), "tma"

    def _matrices(self, gemm: GemmStage, typed: Typed) -> list[tuple[Matrices, Layout]]:
        form: Layout = "any" if self.loads == "strided" else "tma"
        operands = [(self._operand(gemm, typed, side)[0], form) for side in (0, 1)]
        tables = (table for side in (0, 1) for table in self._tables(gemm, typed, side))
        return [*operands, *tables, *(self._load(gemm, typed, load) for load in gemm.loads)]

    def reads(self, stage: GemmStage, typed: Typed) -> list[Read]:
        after = reachable(filter(is_finished_later, stage.values.values()), spans_tiles)
        plain = [*(term.name for term in after if term.op == "load"), *stage.offsets]
        return [
            *(Read(each.name, each.layout) for each, _ in self._matrices(stage, typed)),
            *map(Read, plain),
        ]

    def can_gather(self, stage: GemmStage, typed: Typed, name: str) -> bool:
        (a, _), *_ = self._matrices(stage, typed)
        is_as_it_lies = a.name == name and not (a.layout or a.transposed or stage.codes[0])
        return (
            self.gathers and is_as_it_lies and [r.tensor for r in self.reads(stage, typed)].count(name) == 1
        )

    def emit(self, stage: GemmStage, config: _Config, context: Context) -> Emitted:
        typed, columns, on_strips = (
            context.typed,
            self.strip_columns(stage, config),
            self.works_on_strips(stage),
        )
        stores = [with_wanted_layout(each, stage, context, columns) for each in result_stores(stage)]
        first, *_ = stores = stores + partial_stores(stage)
        aligned = bool(first.layout) or stage.n * ir.DTYPES[first.element].size % ROW_ALIGNMENT == 0
        aligned &= first.name not in context.unaligned
        k_major = [self._operand(stage, typed, side)[1] for side in (0, 1)]
        kernel = self.instantiate(stage, config, Layouts(k_major, first.element, first.is_split, aligned))
        if on_strips:
            contiguous = [load.name for load in stage.loads if self._load(stage, typed, load)[0].is_unit]
            function = strip_function(stage, columns, stores, contiguous)
        else:
            function = epilogue_function(stage.body, stage.tile_terms)

        operands = [matrices.operand(form) for matrices, form in self._matrices(stage, typed)]
        k = split_length(stage.k_dim) if PRECISIONS[stage.precision].parts == 2 else stage.k_dim
        matrices = product_of(stage.batch)
        for name in stage.offsets:
            matrices = typed.types[name].shape[0]
            operands.append({"name": name, "view": [matrices], "form": "dense"})
        launch: LaunchArguments = {
            "derive": [*sizes_along_k(stage), *derived_sizes(stage, columns)],
            "results": [store.result(stage, kernel.form) for store in stores],
            "operands": operands,
            "sizes": [product_of(stage.rows), stage.columns, kernel.k or k, matrices, *kernel.sizes],
            "constants": [len(stores), len(stage.loads)],
            "scalars": [encode_scalar(scalar) for scalar in function.scalars],
            "max_size": MAX_EXTENT,
        }
        members = kernel.members
        if context.gather:
            a = self._operand(stage, typed, 0)[0]
            launch, function_of_rows = context.gather.added_to(launch, a.batch, a.rows, typed)
            members += f"\n\n{function_of_rows}"
        unit = self.cuda.unit(context.comment, function, members, kernel.headers + function.headers)
        return Emitted("gemm", launch, unit, finish_of(stage, columns))
