"""What a card sustains in practice: the constants of the cost model.

`python -m experiments.fit_cost` fits them. Those here come from the bf16 GEMM times of NVIDIA's
aiconfigurator (Apache-2.0), which were measured on vendors' kernels. Their errors are on held-out shapes.
"""

from collections.abc import Collection
from typing import NamedTuple


class Rates(NamedTuple):
    """Shares are of the datasheet's figure. Bytes are for one SM in one cycle of the datasheet's clock.

    `error` is the median relative error of an estimate, against the times that `source` names.
    """

    launch_us: float
    dram_share: float
    tensor_share: float
    # What L2 gives when all SMs ask at once, and the most that one SM can take in.
    l2_bytes: float
    sm_bytes: float
    error: float
    source: str


FITTED = {
    "h100-sxm": Rates(2.25, 0.838, 0.987, 47, 64, 0.068, "vendors' bf16 GEMMs on h100-sxm"),
    "h200": Rates(2.23, 0.801, 0.971, 47, 64, 0.074, "vendors' bf16 GEMMs on h200"),
    "a100-sxm": Rates(2.78, 0.709, 0.912, 45.2, 64, 0.085, "vendors' bf16 GEMMs on a100-sxm"),
    "l40s": Rates(1.08, 0.815, 0.799, 17.1, 64, 0.141, "vendors' bf16 GEMMs on l40s"),
    "b200": Rates(1.36, 0.739, 0.831, 62.3, 64, 0.089, "vendors' bf16 GEMMs on b200"),
    "rtx-pro-6000": Rates(1.32, 0.95, 1, 21.2, 64, 0.095, "vendors' bf16 GEMMs on rtx-pro-6000"),
}


class AttentionRates(NamedTuple):
    """A call takes `launch_us` beyond its blocks, and a block `block_us` beyond its tiles.

    Of a tile's products and its steps, the longer hides all but `exposed_share` of the shorter.
    """

    launch_us: float
    block_us: float
    tensor_share: float
    exposed_share: float
    dram_share: float
    error: float


# `python -m experiments.fit_attention` fits these, to the same project's times of vendors' attention kernels.
FITTED_ATTENTION = {
    "h100-sxm": AttentionRates(5.26, 5.31, 0.791, 0.312, 0.783, 0.128),
    "h200": AttentionRates(5.15, 5.23, 0.676, 0.0887, 0.819, 0.131),
    "a100-sxm": AttentionRates(8.22, 6.87, 0.623, 0.02, 0.673, 0.121),
    "l40s": AttentionRates(0.5, 6.4, 0.6, 1, 0.781, 0.184),
    "b200": AttentionRates(0.512, 7.9, 1, 0.41, 0.696, 0.158),
    "rtx-pro-6000": AttentionRates(0.503, 6.98, 0.751, 0.975, 0.846, 0.163),
}


# The first compute capability of each generation, the latest first, and the card that stands for it.
_GENERATIONS = {120: "rtx-pro-6000", 100: "b200", 90: "h100-sxm", 81: "l40s", 0: "a100-sxm"}


def nearest_fitted(name: str, capability: int, fitted: Collection[str]) -> str:
    """A card that was not fitted takes the rates of one of its generation, or else of an earlier one."""
    earlier = (card for first, card in _GENERATIONS.items() if capability >= first)
    return next(card for card in (name, *earlier) if card in fitted)


def rates_for(name: str, capability: int) -> Rates:
    return FITTED[nearest_fitted(name, capability, FITTED)]


def attention_rates_for(name: str, capability: int) -> AttentionRates:
    return FITTED_ATTENTION[nearest_fitted(name, capability, FITTED_ATTENTION)]
