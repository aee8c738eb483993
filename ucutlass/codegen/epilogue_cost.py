"""The instructions and the traffic of a GEMM's epilogue."""

import math

from ucutlass.codegen.gemm_results import STRIP_ROWS, partial_stores, result_stores
from ucutlass.codegen.strips import columns_per_value
from ucutlass.codegen.tiles import ceil_div
from ucutlass.language import ir
from ucutlass.language.kinds.gemm import GemmStage
from ucutlass.language.reductions import REDUCTIONS, STATES
from ucutlass.language.terms import Term, flops_of

# The instructions that an SM issues in a cycle, counted for each lane.
LANES = 128
# For one value: its conversion and its way to memory, and a load with its test and its conversion.
STORE, LOAD = 4, 3
# An SM shuffles 32 values in a cycle.
SHUFFLE = LANES // 32


def _share(gemm: GemmStage, term: Term) -> float:
    """A lane's values of the term for each of its sums. The lanes that share a window all compute it."""
    width = columns_per_value(gemm, term)
    return width and min(4, max(1, width // 2)) / width


def _merges(gemm: GemmStage, term: Term) -> float:
    """What it costs to join the lanes' states. Those of whole rows are joined only once in a tile."""
    state = "Sum" if term.op == "var" and gemm.window > 1 else REDUCTIONS[term.op].state
    step = SHUFFLE * STATES[state] / 4 + flops_of([term])
    if term in gemm.reductions:
        # A lane merges 7 states for the 16 sums of a span, and selects three times for each word of one.
        return 7 * (step + 3 * STATES[state] / 4) / 16 if gemm.axis == -2 else 0
    lanes = min(4, gemm.window // 2)
    return math.log2(lanes) * step * lanes / gemm.window


def _term_instructions(gemm: GemmStage, term: Term) -> float:
    if term.op == "load":
        is_row = not any(dim != 1 for dim in term.shape[:-1][-len(gemm.rows) :])
        return LOAD * _share(gemm, term) / (2 if is_row else 1)
    if not term.reduction:
        return flops_of([term]) * _share(gemm, term)
    is_register = term.op == "take" and gemm.window > 1
    return (0 if is_register else flops_of([term]) * _share(gemm, term.args[0])) + _merges(gemm, term)


def epilogue_instructions(gemm: GemmStage) -> float:
    """For each element of the product."""
    if gemm.is_plain:
        return gemm.epilogue_flops + STORE
    stores = sum(_share(gemm, store.term) for store in result_stores(gemm))
    # Windows of two leave a lane every fourth value, and a shuffle and two selections gather them.
    gathering = (SHUFFLE + 2) * stores * (gemm.window == 2)
    return sum(_term_instructions(gemm, term) for term in gemm.tile_terms) + STORE * stores + gathering


def loaded_bytes(gemm: GemmStage) -> int:
    """For one matrix of the batch, with each element read once."""
    total = 0
    for load in gemm.loads:
        rows = gemm.m if load.broadcast in ("column", "tensor") else 1
        columns = gemm.n // (1 if load.columns == gemm.columns else gemm.window)
        total += rows * (columns if load.broadcast in ("row", "tensor") else 1) * ir.DTYPES[load.dtype].size
    return total


def stored_bytes(gemm: GemmStage, columns: int) -> int:
    """For one matrix of the batch, by a kernel that reduces strips of this many columns."""
    parts = gemm.m * ceil_div(gemm.n, columns) if gemm.axis == -1 else gemm.n * ceil_div(gemm.m, STRIP_ROWS)
    results = (
        gemm.m * gemm.n // columns_per_value(gemm, store.term) * ir.DTYPES[store.type.dtype].size
        for store in result_stores(gemm)
    )
    return sum(results) + 4 * parts * len(partial_stores(gemm))
