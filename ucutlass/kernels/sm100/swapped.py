"""The swapped GEMM on a B200, where it runs on mma.sync."""

import math

from ucutlass.codegen.swapped.choice import FEW_ROWS
from ucutlass.codegen.swapped.template import SwappedGemm
from ucutlass.kernels.sm100.choice import default_config, is_legal
from ucutlass.kernels.sm100.config import problem_of
from ucutlass.kernels.sm100.cost import gemm_cost
from ucutlass.kernels.sm100.mainloop import TYPICAL
from ucutlass.language import ir
from ucutlass.language.kinds.gemm import GemmStage


class Sm100Swapped(SwappedGemm):
    typical, other_transposes = TYPICAL, True

    def accepts(self, stage: GemmStage) -> bool:
        """A quantised product of many rows is bound by the tensor cores, and so is left to tcgen05.mma."""
        is_left = any(stage.codes) and stage.m > FEW_ROWS and stage.node.options.schedule != "swapped"
        return not is_left and super().accepts(stage)

    def other_seconds(self, stage: GemmStage) -> float:
        problem, card = problem_of(stage), ir.Target(TYPICAL.arch, TYPICAL.shared_bytes, TYPICAL.sms)
        config = default_config(problem, stage.node.options, card)
        return (
            gemm_cost("", problem, config, TYPICAL).seconds if is_legal(problem, config, card) else math.inf
        )
