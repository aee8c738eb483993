"""The trials that kernels get on the emulator, and what is required of their results."""

import math
from collections.abc import Sequence

from torch import Tensor

from agent.checks import sizing
from agent.checks.verdict import Verdict
from kernelbench_tasks.evaluation import compare, references
from kernelbench_tasks.evaluation.full_size import WrongResult
from kernelbench_tasks.evaluation.references import Distance
from kernelbench_tasks.evaluation.trials import (
    Trial,
    Updated,
    varied,
)
from ucutlass.compiler.lowering import Lowered
from ucutlass.language import ir

# A worker's time grows with its launches, each of which has a limit of its own in the emulator.
TIME_LIMIT_S, TIME_PER_LAUNCH_S = 300, 10
MOST_NAMED = 3


def time_limit(lowered: Lowered) -> float:
    return TIME_LIMIT_S + TIME_PER_LAUNCH_S * (lowered.launches - 1)


def trials_from(own: Trial, lowered: Lowered, seed: int) -> list[Trial]:
    """The last trial's values exceed the largest constant, which may be a clamp, but still fit in fp16."""
    steps = tuple(step.value for stage in lowered.program.stages for step in stage.steps)
    constants = [abs(n.value) for n in ir.walk(steps) if isinstance(n, ir.Number) and math.isfinite(n.value)]
    scale = min(max(16, 4 * max(constants, default=0)), 1000)
    return [own, varied(own, seed), varied(own, seed + 1, scale, 1)]


def updated_by(lowered: Lowered) -> Updated:
    """The attributes and inputs that the kernels overwrite. They are judged like results."""
    typed = lowered.typed
    names = {typed.roots.get(name, name) for stage in typed.stages.values() for name in stage.updates}
    inputs = (number for number, item in enumerate(typed.program.inputs) if item.name in names)
    return [*(param.attribute for param in typed.program.params if param.name in names), *inputs]


def require_passing(trial: Trial, distances: Sequence[Distance]) -> Distance:
    found = references.worst(distances)
    if not found.passes:
        raise WrongResult(
            f"on {trial.name} the kernel's relative error is {found.error:.2g} against {found.reference}; "
            f"its precision explains {found.expected:.2g}"
        )
    return found


def require_same_types(results: Sequence[Tensor], predicted: Sequence[Tensor]) -> None:
    if mismatch := compare.describe_mismatch(results, predicted):
        raise WrongResult(f"the kernel {mismatch}")


def with_missed_paths(verdict: Verdict, left: Sequence[sizing.Path]) -> Verdict:
    if not (names := list(dict.fromkeys(f"{path.name} in {path.stage}" for path in left))):
        return verdict
    more = f", and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
    return verdict.warn(f"the emulator's sizes did not reach {', '.join(names[:MOST_NAMED])}{more}")
