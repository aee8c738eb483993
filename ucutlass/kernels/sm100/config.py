"""A configuration of a B200's GEMM, and what a stage must keep to for it to compile and launch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ucutlass.codegen.epilogue_cost import epilogue_instructions, loaded_bytes, stored_bytes
from ucutlass.codegen.gemm import gemm_flops, matrices_of_b
from ucutlass.codegen.rules import MAX_EXTENT, Rule
from ucutlass.codegen.strips import SPAN, crowds_registers
from ucutlass.codegen.tiles import ceil_div, swizzled_ks
from ucutlass.kernels.sm100.mainloop import MainloopConfig, hopper_rules, mainloop_rules
from ucutlass.language import ir
from ucutlass.language.kinds.gemm import GemmStage
from ucutlass.language.kinds.gemm_codes import SCALED_GROUP

MAX_SPLIT, WIDEST_SCALED = 256, 128
OWN_OPTIONS = "with_tile, with_cluster, with_stages, with_split and with_promotion"


class Problem(NamedTuple):
    """All of a stage that decides the configuration and the estimate.

    Each of the `batches` multiplies `groups` matrices of B. The epilogue takes `instructions` for each
    element, and `loaded` and `stored` are its bytes for one matrix. The sums of each k-tile are multiplied by
    the scales of `scaled_sides` operands.
    """

    precision: str
    batches: int
    m: int
    n: int
    k: int
    flops: int
    groups: int
    shares_b: bool
    triangles: tuple[str, str, str]
    window: int
    is_crowded: bool
    instructions: float
    loaded: int
    stored: int
    scaled_sides: int


def problem_of(gemm: GemmStage) -> Problem:
    return Problem(
        *(gemm.precision, gemm.batches, gemm.m, gemm.n, gemm.stored_k, gemm_flops(gemm), matrices_of_b(gemm)),
        *(gemm.shares_b, gemm.triangles, gemm.window, crowds_registers(gemm), epilogue_instructions(gemm)),
        loaded=loaded_bytes(gemm),
        stored=stored_bytes(gemm, max(128, gemm.window)),
        scaled_sides=sum(map(bool, gemm.codes)),
    )


@dataclass(frozen=True)
class Sm100Config(MainloopConfig):
    """K has `split` parts."""

    split: int

    def strip(self, window: int) -> int:
        """The columns of one warp's epilogue. Narrow strips spread the parts of K over many warps."""
        return max(SPAN, window) if self.split > 1 else self.tile[1]

    def tile_counts(self, problem: Problem) -> tuple[int, int]:
        """Each group starts a new row of tiles, and leaves half of one empty on average."""
        down = max(problem.groups, ceil_div(problem.m, max(1, self.rows)) + problem.groups // 2)
        return down, ceil_div(problem.n, max(1, self.tile[1]))

    def k_tiles(self, problem: Problem) -> int:
        return ceil_div(problem.k, max(1, self.k_per_tile))


def option_rules(options: ir.Options) -> Iterator[Rule]:
    hint = f"remove it: a gemm on sm_100a has {OWN_OPTIONS}"
    yield Rule("schedule", options.schedule != "swapped", "a grouped GEMM cannot be swapped", hint)
    yield from hopper_rules(options, hint)


def config_rules(problem: Problem, config: Sm100Config, card: ir.Target) -> Iterator[Rule]:
    n = config.tile[1]
    yield Rule(
        "",
        problem.flops > 0 and max(problem.m, problem.n, 2 * problem.k, problem.batches) <= MAX_EXTENT,
        f"a {problem.m}x{problem.n}x{problem.k} GEMM is empty, or too large for 32-bit extents",
        "keep M and N from 1 to 2^31, and K from 1 to 2^30",
    )
    yield from mainloop_rules(config, swizzled_ks(config.precision)[:1], card)
    yield Rule(
        "tile window",
        n % problem.window == 0,
        f"tile n is {n}, which holds no whole number of windows of {problem.window} columns",
        f"use a multiple of {problem.window}",
    )
    yield Rule(
        "tile",
        not problem.scaled_sides or n <= WIDEST_SCALED,
        f"tile n is {n}, which leaves no registers for the scales of its columns",
        f"use at most {WIDEST_SCALED}",
    )
    yield Rule(
        "promotion",
        not problem.scaled_sides or config.promotion == SCALED_GROUP,
        f"sums with scales are promoted every {SCALED_GROUP} elements, and not every {config.promotion}",
        "remove with_promotion",
    )
    yield Rule(
        "split",
        1 <= config.split <= MAX_SPLIT,
        f"K cannot be split {config.split} ways",
        f"use 1 to {MAX_SPLIT}",
    )
