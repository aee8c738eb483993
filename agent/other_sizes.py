"""Finds the programs with which one exported model serves a problem's other sizes too."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor
from torch.utils._pytree import tree_leaves

from agent import ladder
from agent.export import OTHER_MODULE, Other
from agent.planning import plan
from agent.workload import Workload
from kernelbench_tasks.problem import Problem, load_problem, parse_overrides
from ucutlass.compiler.lowering import Lowered
from ucutlass.errors import InputError, SetupError, UcutlassError
from ucutlass.language.printer import format_program

MAX_SIZES = 256


def _variants(
    problem: Problem, settings: Sequence[str]
) -> Iterator[tuple[str, dict[str, object], int | None]]:
    """Each workload of a definition, with each combination of the values that --set gives a name."""
    values: dict[str, dict[str, object]] = {}
    for name, value in (item for setting in settings for item in parse_overrides([setting]).items()):
        values.setdefault(name, {})[repr(value)] = value
    workloads: Sequence[int | None] = [None]
    if problem.workload is not None:
        from kernelbench_tasks.loading.definitions import read_cases

        workloads = range(len(read_cases(problem.path)))
    combinations = itertools.product(*(each.values() for each in values.values()))
    for chosen, workload in ((chosen, workload) for chosen in combinations for workload in workloads):
        overrides = dict(zip(values, chosen, strict=True))
        if (workload, repr(overrides)) != (problem.workload, repr(dict(problem.overrides))):
            words = [f"--workload {workload}"] * (workload is not None)
            words += (f"--set {name}={value!r}" for name, value in overrides.items())
            yield " ".join(words), overrides, workload


def _seen_in_a_call(problem: Problem) -> str:
    """All that a model can choose a plan by."""
    given = tree_leaves([problem.inputs("meta"), problem.model("meta").state_dict()])
    return repr([(each.shape, each.dtype) if isinstance(each, Tensor) else each for each in given])


def _passing(given: Lowered, is_planned: bool, workload: Workload) -> Lowered:
    """The user's own program is kept where it fits. The planner's is made anew for these sizes."""
    if not is_planned and (kept := ladder.check(format_program(given.program), workload, "equivalent")).ok:
        assert kept.lowered
        return kept.lowered
    verdict = ladder.check(format_program(plan(workload).program), workload, "equivalent")
    if verdict.failure or not verdict.lowered:
        raise UcutlassError(verdict.failure.message if verdict.failure else "it has no program")
    return verdict.lowered


def other_sizes(
    lowered: Lowered, workload: Workload, settings: Sequence[str]
) -> tuple[list[Other], list[str]]:
    """The programs that have passed `equivalent`, and a warning for each size that has none."""
    problem, found, warnings = workload.problem, [], []
    variants = list(itertools.islice(_variants(problem, settings), MAX_SIZES))
    if len(variants) == MAX_SIZES:
        raise InputError(
            f"a model serves {MAX_SIZES} sets of sizes at most", "give fewer values or workloads"
        )
    # Of the variants that a call cannot tell apart, the one nearest to the program's own values is kept.
    last = dict(problem.overrides)
    variants.sort(key=lambda variant: sum(value != last[name] for name, value in variant[1].items()))
    taken = {_seen_in_a_call(problem): last} if variants else {}
    for label, overrides, number in variants:
        try:
            loaded = load_problem(
                problem.path,
                dtype=problem.dtype,
                evaluation=problem.evaluation,
                overrides=overrides,
                workload=number,
            )
            if taken.setdefault(_seen_in_a_call(loaded), overrides) != overrides:
                raise UcutlassError(OTHER_MODULE)
            own = Workload(
                replace(loaded, time_limit_s=problem.time_limit_s), workload.settings, workload.hardware
            )
            found.append(Other(label, _passing(lowered, workload.is_planned(lowered.program), own), own))
        except SetupError:
            raise
        except UcutlassError as error:
            warnings.append(f"there are no kernels for {label}: {error.message}")
    return found, warnings
