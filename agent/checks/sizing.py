"""Finds sizes that are cheap to emulate, at which kernels still take the code paths of a full-size run."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from agent.checks.uniform import MOST_ELEMENTS, all_sizes, given_dims
from ucutlass.codegen.tiles import round_up
from ucutlass.compiler.lowering import Lowered
from ucutlass.language.precisions import PRECISIONS
from ucutlass.language.stages import Sizes, volume
from ucutlass.language.terms import Shape

# In multiply-adds of an emulated tensor core, for one call.
MOST_COST = 4 * 10**9
SMALLEST = 24
FEW = 2
# Each try runs the program on the meta device, so a program with more dimensions moves equal ones together.
MOST_SINGLE_DIMS = 16
MOST_MISFITS = 4
MOST_GIVEN_UP = 8
# What an element costs the emulator and the references, and what a multiply-add on the CUDA cores costs,
# both in multiply-adds of a tensor core.
ELEMENT_COST, CUDA_CORE_COST = 200, 8


class Path(NamedTuple):
    """A code path. `stage` takes it if the product of the dimensions in `extent` is above `beyond`."""

    kernel: str
    stage: str
    name: str
    extent: Shape
    beyond: int

    @property
    def in_kernel(self) -> tuple[str, str]:
        """The same for all the stages that share a kernel."""
        return self.kernel, self.name

    def is_taken(self, sizes: Sizes) -> bool:
        return volume(self.extent, sizes) > self.beyond


def paths_of(lowered: Lowered, full: Sizes) -> list[Path]:
    """The paths that a run at the `full` sizes takes. Stages that share a kernel each list their own."""
    paths = (
        Path(each.kernel, each.stage.name, *size)
        for each in lowered.scheduled
        for size in each.template.test_sizes(each.stage, each.config)
    )
    return [path for path in paths if path.is_taken(full)]


def missed(paths: Sequence[Path], sizes: Sizes, of_region: Sequence[Path] | None = None) -> list[Path]:
    """The paths that a run at these sizes misses. It is enough if one of a kernel's stages takes a path.

    If only a region runs, `of_region` are its paths, in its own dimensions.
    """
    taken = {path.in_kernel for path in (paths if of_region is None else of_region) if path.is_taken(sizes)}
    return [path for path in paths if path.in_kernel not in taken]


def cost(lowered: Lowered, sizes: Sizes) -> int:
    """The cost of emulating one call, in multiply-adds of a tensor core. A tile is computed whole."""
    total = 0
    for each in lowered.scheduled:
        (count, m, n, k), mode = each.stage.as_gemm(sizes), PRECISIONS[each.stage.precision or "fp32"]
        height, width, _ = each.config.options.tile or (1, 1, 1)
        multiply_adds = round_up(m, height) * round_up(n, width) * k
        unit_cost = mode.products if mode.on_tensor_cores else CUDA_CORE_COST
        total += count * (multiply_adds * unit_cost + ELEMENT_COST * m * n)
    return total


class _Descent:
    """Starts at the full sizes, and lowers them as long as they fit the program and take the paths."""

    def __init__(self, lowered: Lowered, paths: Sequence[Path]) -> None:
        self.lowered, self.paths, self.full = lowered, paths, dict(lowered.program.dims)
        self.sizes = {dim: self.full[dim] for dim in given_dims(lowered)}
        program = lowered.program
        self.of_weights = [dim for dim in self.sizes if any(dim in p.type.shape for p in program.params)]
        inner = {dim for t in program.tensors for dim in t.type.shape[min(1, len(t.type.shape) - 1) :]}
        # A batch decides no alignment.
        self.batches = self.sizes.keys() - inner - set(self.of_weights)

    def _ragged(self, dims: Sequence[str]) -> Iterator[int]:
        """Yields rising sizes with a partial tile. They keep the remainder by 8, which decides alignment."""
        if self.batches.issuperset(dims):
            yield from (FEW, 2 * FEW + 1, 4 * FEW + 1)
        size = SMALLEST
        while size < self.sizes[dims[0]]:
            size += (self.full[dims[0]] - size) % 8
            size += 8 * (size % 32 == 0)
            yield size
            size += max(8, size // 16)

    def _take(self, changes: Iterator[dict[str, int]], most_misfits: int) -> bool:
        """Applies the first change that lowers the sizes, fits the program and loses no path."""
        for change in changes:
            sizes = self.sizes | change
            known = [p for p in self.paths if all(d in sizes or isinstance(d, int) for d in p.extent)]
            others = {p.in_kernel for p in set(self.paths).difference(known)}
            lost = (p for p in missed(known, sizes) if p.in_kernel not in others)
            if any(size >= self.sizes[dim] for dim, size in change.items()) or any(lost):
                continue
            if (fitting := all_sizes(self.lowered, sizes)) is None:
                if (most_misfits := most_misfits - 1) == 0:
                    break
            elif not missed(self.paths, fitting):
                self.sizes = sizes
                return True
        return False

    def _divide(self, dims: Sequence[str]) -> None:
        """Divides the sizes by one factor, which keeps ratios such as that of a projection to its heads."""
        divisors = (
            divisor
            for divisor in (512, 256, 128, 64, 32, 16, 12, 9, 8, 6, 4, 3, 2)
            if all(self.sizes[dim] % (8 * divisor) == 0 for dim in dims)
        )
        self._take(({dim: self.sizes[dim] // n for dim in dims} for n in divisors), -1)

    def _lower(self, dims: Sequence[str]) -> None:
        if not self._take((dict.fromkeys(dims, size) for size in self._ragged(dims)), MOST_MISFITS):
            self._divide(dims)

    def run(self) -> dict[str, int]:
        for dim in (dim for dim in self.sizes if dim in self.batches):
            self._lower([dim])
        for value in sorted(set(self.sizes.values()), reverse=True):
            if equal := [dim for dim, size in self.sizes.items() if size == value]:
                self._lower(equal)
        for dim in list(self.sizes) if len(self.sizes) <= MOST_SINGLE_DIMS else ():
            self._lower([dim])
        if tied := [dim for dim in self.of_weights if self.sizes[dim] == self.full[dim] > 8 * SMALLEST]:
            self._divide(tied)
        return all_sizes(self.lowered, self.sizes) or {}


def is_affordable(lowered: Lowered, sizes: Sizes) -> bool:
    largest = max(volume(tensor.type.shape, sizes) for tensor in lowered.program.tensors)
    return largest <= MOST_ELEMENTS and cost(lowered, sizes) <= MOST_COST


def _subsets(lowered: Lowered, paths: Sequence[Path]) -> Iterator[Sequence[Path]]:
    """Yields all paths, those that need wide weights, the rest, and then all but the most demanding."""
    of_weights = {dim for param in lowered.program.params for dim in param.type.shape}
    wide = [path for path in paths if of_weights.issuperset(path.extent)]
    yield paths
    yield from filter(None, (wide, [path for path in paths if path not in wide]))
    for most in sorted({path.beyond for path in paths}, reverse=True)[:MOST_GIVEN_UP]:
        yield [path for path in paths if path.beyond < most]


def sizes_for(lowered: Lowered, paths: Sequence[Path]) -> dict[str, int]:
    """Returns sizes that take as many of the paths as one affordable call can, or nothing if none fit."""
    found = (_Descent(lowered, some).run() for some in _subsets(lowered, paths))
    return next((sizes for sizes in found if not sizes or is_affordable(lowered, sizes)), {})
