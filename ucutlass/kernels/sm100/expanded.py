"""Quantised weights for many rows on a B200. They are expanded first, so that tcgen05.mma can take them."""

from ucutlass.codegen.expanded_gemm import ExpandedGemm
from ucutlass.language.kinds.gemm import GemmStage


class Sm100Expanded(ExpandedGemm):
    def accepts(self, stage: GemmStage) -> bool:
        return stage.expands
