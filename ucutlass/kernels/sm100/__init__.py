"""Templates for a B200, on tcgen05 and TMA."""

from ucutlass.kernels.sm100.attention import Sm100Attention
from ucutlass.kernels.sm100.block_scaled import Sm100BlockScaled
from ucutlass.kernels.sm100.conv import Sm100Conv
from ucutlass.kernels.sm100.expanded import Sm100Expanded
from ucutlass.kernels.sm100.gemm import Sm100Gemm
from ucutlass.kernels.sm100.swapped import Sm100Swapped

_GEMMS = (Sm100BlockScaled(), Sm100Swapped(), Sm100Expanded([Sm100Gemm()]), Sm100Gemm())
TEMPLATES = (*_GEMMS, Sm100Conv(), Sm100Attention())
