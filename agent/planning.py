"""Finds the fastest precision that meets the tolerance, and with it the planner's program and the bound."""

import contextlib

from agent.checks.accuracy import judge_accuracy
from agent.checks.verdict import Failure, FailureKind, Verdict
from agent.workload import Workload
from sol.bound import Bound, after_algebra
from ucutlass.compiler.lowering import Lowered, lower
from ucutlass.compiler.targets import for_gpu
from ucutlass.errors import InputError, ProgramError, UcutlassError
from ucutlass.language import ir
from ucutlass.language.precisions import HALF_MODES, PRECISIONS, least_exact
from ucutlass.language.printer import format_program
from ucutlass.transforms.options import with_precision

NO_KERNEL_HINT = "`sol` gives its bound, and `audit` checks a kernel from elsewhere"
# Caches the least exact precision that is allowed, by the problem, its settings and the GPU.
_allowed: dict[object, str] = {}


def _in_precision(program: ir.Program, for_fp32: str) -> ir.Program:
    chosen = with_precision(program, for_fp32, "f32")
    for mode in HALF_MODES:
        chosen = with_precision(chosen, mode, PRECISIONS[mode].element)
    return chosen


def should_replan(planned_in: str | None, asked: str, failure: FailureKind | None) -> bool:
    """Whether a failure calls for a plan without tf32.

    The GPU's reference may be more exact than was simulated, since cuDNN is free not to use TF32. The
    emulator may be unable to afford sums that are long enough for tf32's errors to average out.
    """
    return (planned_in, asked, failure) == ("tf32", "auto", "tolerance")


def no_stage_verdict(planned: Lowered) -> Verdict:
    """The verdict on a plan that leaves everything to PyTorch."""
    message = f"forward has nothing that a stage can do; it calls {', '.join(planned.typed.torch_ops)}"
    failure = Failure("legal", message, NO_KERNEL_HINT)
    return Verdict(format_program(planned.program), "parse", failure, lowered=planned)


def plan(workload: Workload, tf32: bool = True) -> Lowered:
    """Returns the planner's program, and compiles nothing. `auto` tries tf32, then bf16x3, then fp32.

    It does not choose tf32 on the evidence of a sample whose results are all zero.
    """
    draft, asked = for_gpu(workload.draft, workload.hardware.gpu), workload.settings.precision
    if asked != "auto":
        try:
            return lower(with_precision(draft, asked))
        except ProgramError as error:
            raise InputError(f"--precision {asked}: {error.message}", "use --precision auto") from None
    fast, exact = lower(_in_precision(draft, "tf32")), lower(_in_precision(draft, "bf16x3"))
    if fast.program == exact.program:
        return exact
    accuracy = judge_accuracy(fast, workload)
    # The sample is small, so a mode that only just passes on it may fail at full size.
    if tf32 and accuracy.tolerance_used * accuracy.growth <= 0.8 and not accuracy.vacuous:
        return fast
    # The error of bf16x3 is about 30 times smaller, so it is checked only if tf32 missed by a wide margin.
    # That does not hold where a result is quantised, which magnifies small errors the most.
    is_quantised = any(term.op == "to_e4m3" for stage in exact.typed.stages.values() for term in stage.terms)
    is_near = accuracy.tolerance_used < 20 and not is_quantised
    if is_near or judge_accuracy(exact, workload).tolerance_used <= 1:
        return exact
    with contextlib.suppress(ProgramError):
        return lower(_in_precision(draft, "fp32"))
    return exact


def steering_bound(workload: Workload, planned: Lowered | None = None) -> Bound:
    """The bound that steers and stops a search: at --precision, or else the fastest that is accurate."""
    fastest = after_algebra(workload.bound(workload.settings.precision))
    if workload.settings.precision != "auto" or fastest.precision != "tf32":
        return fastest
    # Finding the precision takes a trial on sampled values, which is skipped where it would change nothing.
    exact = after_algebra(workload.bound("fp32"))
    if exact.sol_ms == fastest.sol_ms or not fastest.work.matrix_flops:
        return fastest
    if (key := (workload.problem.digest, workload.settings, workload.hardware.gpu)) not in _allowed:
        _allowed[key] = _least_exact_allowed(workload, planned)
    # A GeForce card's CUDA cores are faster than its bf16x3.
    return min(after_algebra(workload.bound(_allowed[key])), exact, key=lambda bound: bound.sol_ms)


def _least_exact_allowed(workload: Workload, planned: Lowered | None) -> str:
    """Takes the planner's choice. If it has no matmul to try, returns the mode with the lowest bound."""
    try:
        typed = (planned or plan(workload)).typed
    except UcutlassError:
        return "tf32"
    # A convolution on the CUDA cores is in fp32 for its shape, and not for the tolerance.
    chosen = (stage for stage in typed.multiplying if stage.can_set_precision or stage.precision != "fp32")
    return least_exact(stage.precision for stage in chosen) or "tf32"
