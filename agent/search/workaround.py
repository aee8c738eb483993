"""Where the planner's own program fails a check, finds another that passes.

A program that misses the tolerance is first tried with its decays in f64. Otherwise the ops at fault are left
to PyTorch. That search starts with every op left, and takes back as many as the check allows, by halves.
"""

import functools
import math
import time
from collections.abc import Set
from typing import NamedTuple

from agent import ladder
from agent.checks.verdict import CHECKS, Failure
from agent.planning import NO_KERNEL_HINT, plan
from agent.search.judges.ucutlass import judge
from agent.workload import Workload
from ucutlass.compiler.lowering import Lowered
from ucutlass.errors import InputError, SetupError, UcutlassError, is_out_of_memory
from ucutlass.language.layouts import VIEWS
from ucutlass.language.printer import format_program
from ucutlass.planner.nodes import Unplannable, function_of
from ucutlass.planner.plan import Plan

MOST_CHECKS = 32
OUR_FAULT = "this is a fault of ucutlass-agent, not of the model"
IN_F64 = "in fp32 the result missed the tolerance, so running sums and their exponentials are computed in f64"


class Workaround(NamedTuple):
    """`left` names the graph's nodes that stay with PyTorch."""

    left: list[str]
    note: str
    decays_in_f64: bool = False

    @property
    def helps(self) -> bool:
        return bool(self.left) or self.decays_in_f64


class PatchedWorkload(Workload):
    """The same workload, with a plan that has the workaround."""

    def __init__(self, workload: Workload, workaround: Workaround) -> None:
        planned = ("plan", "regions", "repeats")
        vars(self).update({name: value for name, value in vars(workload).items() if name not in planned})
        self.original, self.workaround = workload, workaround

    def plan_without(self, kept: Set[str], decays_in_f64: bool = False) -> Plan:
        own = self.workaround
        planned = self.original.plan_without({*kept, *own.left}, decays_in_f64 or own.decays_in_f64)
        return planned._replace(warnings=(*planned.warnings, own.note))


def is_machine_fault(error: Exception) -> bool:
    """Such a fault is never logged against a program, so that a resumed run tries again."""
    return isinstance(error, SetupError | OSError) or is_out_of_memory(error)


def failure_from(error: Exception, stage: str) -> Failure:
    cause = error.message if isinstance(error, UcutlassError) else f"{type(error).__name__}: {error}"
    return Failure(stage, cause.strip().partition("\n")[0][:300])


def _is_ours(failure: Failure, workload: Workload) -> bool:
    """Whether the planner is at fault. It is not if the user's own precision or tolerance is out of reach."""
    asked = workload.settings
    is_chosen = asked.precision != "auto" or (asked.rtol, asked.atol) != (None, None)
    return not (is_chosen and failure.kind == "tolerance")


def _may_gain_from_f64(failure: Failure, workload: Workload) -> bool:
    if failure.kind != "tolerance" or workload.subproblems:
        return False
    return workload.plan_without(frozenset(), decays_in_f64=True).program != workload.draft


def may_have_workaround(failure: Failure, workload: Workload) -> bool:
    return _is_ours(failure, workload) or _may_gain_from_f64(failure, workload)


def _stages_that_pass(workload: Workload, until: str) -> int | None:
    """Returns the number of stages in the workload's plan, or None if the plan fails a check."""
    try:
        lowered = plan(workload)
        until = until if lowered.configs else min(until, "equivalent", key=CHECKS.index)
        text = format_program(lowered.program)
        if until == "gpu":
            verdict = judge(text, workload, None, {}, ladder.silent)
        else:
            verdict = ladder.check(text, workload, until)
    except Exception as error:  # Whatever went wrong with the first plan may go wrong with this one.
        if is_machine_fault(error):
            raise
        return None
    return len(lowered.configs) if verdict.ok else None


def find_workaround(workload: Workload, failure: Failure, deadline: float = math.inf) -> Workaround:
    """`deadline` is a time on the monotonic clock."""
    failed = f"the planner's program failed at {failure.stage} ({failure.message})"
    until, in_f64 = max(failure.stage, "legal", key=CHECKS.index), Workaround([], IN_F64, True)
    if _may_gain_from_f64(failure, workload) and _stages_that_pass(PatchedWorkload(workload, in_f64), until):
        return in_f64
    if not _is_ours(failure, workload):
        return Workaround([], f"{failed}, and does so with its running sums in f64")
    if workload.subproblems:
        return Workaround([], f"{failed}: {OUR_FAULT}")
    # A view computes nothing, and PyTorch may refuse one on the strides that a stage gives.
    functions = {node.name: function_of(node) for node in workload.graph.graph.nodes}
    ops = [name for name, op in functions.items() if op and op not in VIEWS and "view" not in op]

    @functools.cache
    def stages(left: frozenset[str]) -> int | None:
        return _stages_that_pass(PatchedWorkload(workload, Workaround([*left], "")), until) if left else None

    left, waiting = frozenset(ops), [ops]
    if stages(left) is None:
        return Workaround(
            [],
            f"{failed}, and does so with every op left to PyTorch: either forward does something that a "
            f"trace cannot hold, or {OUR_FAULT}",
        )
    for part in waiting:
        if stages.cache_info().currsize >= MOST_CHECKS or time.monotonic() >= deadline:
            break
        if stages(left.difference(part)) is not None:
            left = left.difference(part)
        elif len(part) > 1:
            waiting += part[: len(part) // 2], part[len(part) // 2 :]
    names = ", ".join(dict.fromkeys(f"aten.{functions[name]}" for name in ops if name in left))
    note = f"{failed}, so {names} stayed with PyTorch: {OUR_FAULT}"
    return Workaround(sorted(left) if stages(left) else [], note)


def plan_with_workaround(workload: Workload) -> tuple[Workload, Lowered]:
    """The plan, and the workload that it is for: a patched one if planning itself fails."""
    try:
        return workload, plan(workload)
    except Exception as error:
        if isinstance(error, InputError | Unplannable) or is_machine_fault(error):
            raise
        workaround = find_workaround(workload, failure_from(error, "legal"))
    if not workaround.left:
        raise Unplannable(workaround.note, NO_KERNEL_HINT)
    patched = PatchedWorkload(workload, workaround)
    return patched, plan(patched)
