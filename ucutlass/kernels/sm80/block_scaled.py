"""sm_80's GEMM with the mma.sync of sm_120a, which takes block scales. See sm120_scales.cuh."""

from ucutlass.codegen.block_scales import BlockScaledTemplate
from ucutlass.codegen.source import CudaTemplate
from ucutlass.kernels.sm80.gemm import Sm80Gemm
from ucutlass.kernels.sm80.mainloop import Sm80Config


class Sm120BlockScaled(BlockScaledTemplate[Sm80Config], Sm80Gemm):
    cuda, run = CudaTemplate("sm120_scales.cuh", "Sm80Gemm<Config, Sm120Scales<Config>>"), 8
