"""The gap between a program's estimated time and the bound, divided among its statements."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from sol.cost import StageCost
from sol.predict import Figures, Prediction, figures, predict
from ucutlass.compiler.lowering import Lowered
from ucutlass.gpus import Gpu
from ucutlass.language import ir


@dataclass(frozen=True)
class StageGap:
    """A statement and its launches, including the copies that pack its operands.

    `sol_ms` is its share of the bound: by FLOPs if the problem is compute bound, otherwise by DRAM bytes.
    """

    statement: ir.Statement
    launches: tuple[StageCost, ...]
    sol_ms: float

    @property
    def total(self) -> Figures:
        return figures(self.launches)

    @property
    def longest(self) -> StageCost:
        return max(self.launches, key=lambda launch: launch.seconds)

    @property
    def excess_ms(self) -> float:
        return max(0.0, self.total.estimate_ms - self.sol_ms)

    @property
    def label(self) -> str:
        own = next(launch for launch in self.launches if launch.kind != "copy")
        return f"{own.name} ({own.kind})"


@dataclass(frozen=True)
class Gap:
    """`stages` are in program order. Views, and stages that read only weights, cost nothing in a call.

    `wholes` gives the concatenation that holds each tensor which is stored in a slice.
    """

    prediction: Prediction
    sol_ms: float
    stages: tuple[StageGap, ...]
    estimate_ms: float
    wholes: Mapping[str, str] = field(default_factory=dict)

    @property
    def ratio(self) -> float | None:
        return self.estimate_ms / self.sol_ms if self.sol_ms else None

    @property
    def worst(self) -> StageGap | None:
        """The stage that holds most of the gap, if there is a gap."""
        stages = self.stages if self.estimate_ms > self.sol_ms else ()
        return max(stages, key=lambda stage: stage.excess_ms, default=None)

    def share(self, stage: StageGap) -> float:
        return stage.excess_ms and stage.excess_ms / sum(each.excess_ms for each in self.stages)

    def describe_worst(self) -> str:
        if not (worst := self.worst):
            return ""
        return (
            f"{worst.label} holds {self.share(worst):.0%} of the gap: an estimated "
            f"{worst.total.estimate_ms:.3g} ms, limited by {worst.longest.limit}"
        )

    def to_json(self) -> dict[str, object]:
        return {
            "estimate_ms": self.estimate_ms,
            "sol_ms": self.sol_ms,
            "gap": self.ratio,
            "dram_bytes": self.prediction.total.dram_bytes,
            "bottleneck": self.worst and self.worst.statement.results[0].name,
        }


def find_gap(lowered: Lowered, gpu: Gpu, sol_ms: float, compute_bound: bool) -> Gap:
    prediction, statements = predict(lowered, gpu), lowered.program.statements
    launches = defaultdict[str, list[StageCost]](list)
    for cost in prediction.stages:
        launches[cost.serves].append(cost)

    def work(total: Figures) -> float:
        return total.flops if compute_bound else total.dram_bytes

    ms_per_unit = sol_ms / (work(prediction.total) or 1)
    stages = tuple(
        StageGap(statement, tuple(own), ms_per_unit * work(figures(own)))
        for statement in statements
        if (own := launches[statement.results[0].name])
    )
    return Gap(prediction, sol_ms, stages, prediction.total.estimate_ms, lowered.wholes)
