"""A problem with its settings, and what is derived from them once: graphs, shrunken copies, the bound."""

import copy
from collections.abc import Mapping, Set
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from agent.settings import Hardware, Settings
from agent.workload.hardware import find_hardware
from agent.workload.subproblems import Subproblem, alone, chained, cut
from kernelbench_tasks.constructor import constructor_source
from kernelbench_tasks.evaluation.compare import Tolerance, kernelbench_tolerance
from kernelbench_tasks.evaluation.draws import sample_values
from kernelbench_tasks.evaluation.trials import refuses_signed_inputs
from kernelbench_tasks.problem import SEED, Problem, named_inputs
from kernelbench_tasks.shrinking.shrink import shrink
from kernelbench_tasks.trace import trace
from sol.bound import Bound, bound_of_work
from sol.work import Work, count_work
from ucutlass.errors import InputError, UcutlassError
from ucutlass.language import ir
from ucutlass.language.types import infer_types
from ucutlass.planner.plan import Plan, plan_graph
from ucutlass.transforms.regions import Region, bodies_in, cut_at, repeats, split


class Workload:
    def __init__(
        self, problem: Problem, settings: Settings | None = None, hardware: Hardware | None = None
    ) -> None:
        self.problem = problem
        self.settings = settings or Settings()
        self.hardware = hardware or find_hardware(self.settings.gpu)
        # The accuracy of each program so far: choosing a precision and checking it both ask for that.
        self.judged: dict[tuple[str, bool], Any] = {}

    @cached_property
    def graph(self) -> ExportedProgram:
        return trace(self.problem)

    @cached_property
    def small(self) -> Problem:
        return shrink(self.problem)

    @cached_property
    def subproblems(self) -> list[tuple[Subproblem, "Workload"]]:
        """Empty, unless the model cannot be shrunk as a whole. Equal subproblems share one workload."""
        graph = self.graph
        try:
            self.small  # noqa: B018
        except InputError:
            if not (parts := cut(self.problem, graph)):
                raise
            own = {part.problem: Workload(part.problem, self.settings, self.hardware) for part in parts}
            return [(part, own[part.problem]) for part in parts]
        return []

    @cached_property
    def _chain(self) -> tuple[Plan, list[int]]:
        parts, workloads = zip(*self.subproblems, strict=True)
        return chained(self.graph, parts, [own.plan for own in workloads])

    def split(self, program: ir.Program) -> list[tuple[Region, ir.Program, "Workload"]]:
        """Splits a program into one for each distinct subproblem, and gives each its region and workload."""
        if not (bodies := bodies_in(program, self.regions)) or program.returns != self.draft.returns:
            hint = "start from the program that `plan` prints, and keep the names of its results"
            raise UcutlassError("the model is checked region by region, and this program has others", hint)
        found: dict[object, tuple[Region, ir.Program, Workload]] = {}
        for index, (subproblem, own) in enumerate(self.subproblems):
            part = replace(alone(index, subproblem, own.draft, bodies[index]), target=program.target)
            found.setdefault((own, part), (self.regions[index], part, own))
        return list(found.values())

    @cached_property
    def plan(self) -> Plan:
        return self._chain[0] if self.subproblems else self.plan_without(frozenset())

    def plan_without(self, kept: Set[str], decays_in_f64: bool = False) -> Plan:
        """Plans the graph, and leaves the nodes that `kept` names to PyTorch."""
        return plan_graph(self.graph, trace(self.small), kept, decays_in_f64)

    @cached_property
    def regions(self) -> list[Region]:
        """The regions of the planner's program. A short program has only one."""
        typed = infer_types(self.draft)
        return cut_at(typed, self._chain[1]) if self.subproblems else split(typed)

    @cached_property
    def repeats(self) -> list[list[Region]]:
        return repeats(self.regions)

    @property
    def draft(self) -> ir.Program:
        """The planner's program, before any option is chosen."""
        return self.plan.program

    def is_planned(self, program: ir.Program) -> bool:
        """Whether the program differs from the planner's only in its precision and its tuning options."""

        def bare(statement: ir.Statement) -> ir.Statement:
            if not isinstance(statement, ir.Stage):
                return statement
            return replace(statement, options=ir.Options(output=statement.options.output))

        return [*map(bare, program.statements)] == [*map(bare, self.draft.statements)]

    def rewrites_in(self, program: ir.Program) -> tuple[str, ...]:
        return self.plan.rewrites if self.is_planned(program) else ()

    def shrunken_to(self, small: Problem) -> "Workload":
        """The same workload and plan, checked on another shrunken problem."""
        other = copy.copy(self)
        other.plan, other.small, other.judged = self.plan, small, {}
        return other

    @cached_property
    def tolerance(self) -> Tolerance:
        tensors = [*self.problem.inputs("meta"), *self.problem.model("meta").parameters()]
        default = kernelbench_tolerance(
            [leaf.dtype for leaf in tree_leaves(tensors) if isinstance(leaf, Tensor)]
        )
        pairs = zip(
            (self.settings.rtol, self.settings.atol),
            self.problem.tolerance or (default, default),
            strict=True,
        )
        return Tolerance(*(own if asked is None else asked for asked, own in pairs))

    def own_names(self, program: ir.Program) -> dict[str, str]:
        """Maps each of a program's inputs and params to the name that it has in the problem."""
        inputs = [item.name for item in program.inputs if isinstance(item, ir.Tensor)]
        names = named_inputs(self.problem.model("meta"), self.problem.inputs("meta"))
        return dict(zip(inputs, names, strict=True)) | {p.name: p.attribute for p in program.params}

    @cached_property
    def bounded(self) -> bool:
        """Whether the model refuses signed inputs, so that it can be tried only on values like its own."""
        return not self.subproblems and refuses_signed_inputs(self.small)

    @cached_property
    def sampled_values(self) -> Mapping[str, Tensor]:
        return sample_values(self.problem, SEED + self.settings.seed)

    @cached_property
    def constructor(self) -> str:
        return constructor_source(self.problem)

    @cached_property
    def _work(self) -> Work:
        return count_work(self.graph)

    def bound(self, precision: str | None) -> Bound:
        return bound_of_work(self._work, self.hardware.gpu, precision or "auto")
