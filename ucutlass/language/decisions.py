"""Finds the values that feed a decision: a comparison, a rounding, a cast to an integer or a ranking.

One wrong bit in such a value can flip the decision, so it is computed as eager PyTorch computes it.
The search stops at a matrix product, whose sums no two kernels round alike.
"""

import math
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from typing import Any

from ucutlass.language import ir
from ucutlass.language.ops import COMPARISONS
from ucutlass.language.reductions import FUNCTIONS
from ucutlass.language.stages import TypedStage
from ucutlass.language.terms import Term, reachable

# The aten ops that give floats, but are discontinuous in their operands.
_STEPPED = frozenset(
    {"floor", "ceil", "round", "trunc", "frac", "sign", "sgn", "heaviside", "floor_divide", "remainder"}
    | {"fmod", "histc", "fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine", *COMPARISONS}
)


def aten_decides(op: str, result_dtypes: Iterable[str]) -> bool:
    """For an op left to PyTorch, by its name and overload."""
    function, _, overload = op.partition(".")
    is_stepped = function.removesuffix("_") in _STEPPED or overload.endswith("_mode")
    return is_stepped or any(dtype in (*ir.INTEGER_DTYPES, "e4m3", "e8m0") for dtype in result_dtypes)


def deciding(op: str, args: Sequence[Any], numbers: Iterable[float]) -> Sequence[Any]:
    """The arguments that a function of the language decides on. `numbers` are its constant ones.

    A test for an infinity or for NaN does not depend on a last bit.
    """
    if op in COMPARISONS and (args[0] is args[1] or any(map(math.isinf, numbers))):
        return ()
    return args[: FUNCTIONS[op].decides] if op in FUNCTIONS else ()


def _mark(roots: Sequence[Term], decisive: Iterable[Term], exact: set[Term]) -> set[str]:
    """Adds one stage's terms to `exact`, and gives the tensors that they read."""
    seeds = list(decisive)
    for term in reachable(roots):
        numbers = (x.scalar.value for x in term.args if x.op == "scalar" and isinstance(x.scalar, ir.Number))
        seeds += deciding(term.op, term.args, numbers)
    # A comparison has said itself whether its operands matter.
    found = reachable(seeds, lambda term: term.op in COMPARISONS)
    exact.update(found)
    return {term.name for term in found if term.reads}


def with_exact_terms(
    statements: Sequence[ir.Statement], stages: dict[str, TypedStage]
) -> dict[str, TypedStage]:
    """Marks the terms that feed a decision, which a later stage or an op left to PyTorch may take."""
    exact: set[Term] = set()
    tensors: set[str] = set()
    for statement in reversed(statements):
        if isinstance(statement, ir.TorchOp):
            dtypes = {result.name: result.type.dtype for result in statement.results}
            if tensors.intersection(dtypes) or aten_decides(statement.op, dtypes.values()):
                tensors |= ir.names_read(statement.arguments)
            continue
        roots, results = stages[statement.name].roots, stages[statement.name].values
        tensors |= {of for name, of in stages[statement.name].aliases.items() if name in tensors}
        tensors |= _mark(roots, (results[name] for name in results.keys() & tensors), exact)
    if not exact:
        return stages
    return {name: each.with_terms(_marked(each.roots, exact)) for name, each in stages.items()}


def _marked(roots: Iterable[Term], exact: Set[Term]) -> dict[Term, Term]:
    """For each term that the roots need, its copy that says whether it is exact."""
    done: dict[Term, Term] = {}
    for term in reachable(roots):
        done[term] = replace(term, args=tuple(done[arg] for arg in term.args), exact=term in exact)
    return done
