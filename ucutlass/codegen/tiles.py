"""What the tensor-core templates of every architecture share: a pipelined tile, and promotion."""

from collections.abc import Iterator
from dataclasses import dataclass

from ucutlass.codegen.cost import LOAD_LATENCY_S, largest
from ucutlass.codegen.rules import MAX_EXTENT, Rule
from ucutlass.gpus import Gpu
from ucutlass.language import ir
from ucutlass.language.precisions import BLOCK_FORMATS, PRECISIONS, Precision

MMA_K_BYTES = 32
DEFAULT_PROMOTION = 512
# In fp8 the tensor cores keep only 14 bits of the sum (DeepSeek-V3 report, section 3.3.2).
FP8_PROMOTION = 128
MMA_SYNC = {
    "f32": "cute::SM80_16x8x8_F32TF32TF32F32_TN",
    "f16": "cute::SM80_16x8x16_F32F16F16F32_TN",
    "bf16": "cute::SM80_16x8x16_F32BF16BF16F32_TN",
    "i8": "cute::SM80_16x8x32_S32S8S8S32_TN",
}
# Each MMA instruction truncates its products and the sum. On values of one sign and on Hopper, these counts
# of instructions keep the bias under 1e-5 in bf16x3, under a third of fp32's tolerance in tf32, and well
# under the rounding of a half type. Integer sums are exact.
STEPS_WITHOUT_PROMOTION = {
    "bf16x3": 384,
    "tf32": 512,
    "fp16": 1024,
    "bf16": 4096,
    "fp8": 8,
    "int8": MAX_EXTENT,
    **dict.fromkeys(BLOCK_FORMATS, 4096),
}
# Up to these counts, on any card, options that leave no room for promotion are legal, and go without it.
# The model of rounding then counts the larger bias.
MOST_STEPS_WITHOUT_PROMOTION = STEPS_WITHOUT_PROMOTION | {"tf32": 2048, "fp16": 4096, "bf16": 16384}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def given(value: int | None, default: int) -> int:
    return default if value is None else value


def mma_k(precision: str) -> int:
    """The elements of K in one MMA instruction."""
    return MMA_K_BYTES // ir.DTYPES[PRECISIONS[precision].element].size


def mma_steps(precision: str, k: int) -> int:
    """The MMA instructions that add to one sum of `k` products."""
    return ceil_div(k, mma_k(precision)) * PRECISIONS[precision].products


def promotion_interval(precision: str, k_per_tile: int) -> int:
    """The usual one, for a sum that is promoted."""
    return round_up(FP8_PROMOTION if precision == "fp8" else DEFAULT_PROMOTION, max(1, k_per_tile))


def mma_sync_share(gpu: Gpu) -> float:
    """A B200's peak is that of tcgen05. Its mma.sync is assumed to do as much in a cycle as Hopper's."""
    return 0.31 if gpu.arch == "sm_100a" else 1


def tensor_rate(gpu: Gpu, precision: str, on_tcgen05: bool = False) -> float:
    """One SM's FLOP/s. A tensor core takes operands at one rate in bytes, whatever their type.

    A GeForce card's sums in fp32 run at half its peak, but not in the block-scaled modes.
    """
    peak = gpu.peaks["fp16" if precision in BLOCK_FORMATS else "bf16"]
    rate = peak * mma_k(precision) / mma_k("bf16") * gpu.rates.tensor_share / gpu.sms
    return rate if on_tcgen05 else rate * mma_sync_share(gpu)


def sms_for_clusters(sms: int, blocks: int) -> int:
    """Larger clusters than 2 do not fill a GPC, whose SMs number 16 or 18. A slice may have fewer than 33."""
    return sms if blocks <= 2 else sms // 33 * 30 or sms


def swizzled_ks(precision: str) -> list[int]:
    """The values of tile k that make one swizzled row of 128, 64 or 32 bytes.

    A k-tile has whole words of block scales.
    """
    least = 4 if precision == "mxfp8" else PRECISIONS[precision].parts
    return [steps * mma_k(precision) for steps in (4, 2, 1) if steps >= least]


def with_scales(precision: str) -> float:
    """How many times larger an operand is together with its block scales."""
    return 1 + 1 / BLOCK_FORMATS[precision].stored_group if precision in BLOCK_FORMATS else 1


@dataclass(frozen=True)
class TileConfig:
    """Each field is the option of the same name."""

    precision: str
    tile: tuple[int, int, int]
    stages: int
    promotion: int

    @property
    def options(self) -> ir.Options:
        return ir.Options(**vars(self))

    @property
    def mode(self) -> Precision:
        return PRECISIONS[self.precision]

    @property
    def element_bytes(self) -> int:
        return ir.DTYPES[self.mode.element].size

    @property
    def k_per_tile(self) -> int:
        """The elements of the problem's K in one k-tile. In bf16x3, tile k counts both halves of each."""
        return self.tile[2] // self.mode.parts

    @property
    def line_bytes(self) -> int:
        """Those of one row in a k-tile, with its block scales."""
        return int(self.tile[2] * self.element_bytes * with_scales(self.precision))

    @property
    def stage_bytes(self) -> int:
        return (self.tile[0] + self.tile[1]) * self.line_bytes

    @property
    def tile_text(self) -> str:
        return "x".join(map(str, self.tile))

    def promotion_rule(self) -> Rule:
        if self.precision == "int8":
            return Rule(
                "promotion", not self.promotion, "sums of integers are exact", "remove with_promotion"
            )
        return Rule(
            "promotion tile",
            self.promotion % max(1, self.k_per_tile) == 0 and self.promotion <= MAX_EXTENT,
            f"promotion every {self.promotion} elements is not a whole number of k-tiles "
            f"of {self.k_per_tile}",
            f"use a multiple of {self.k_per_tile}, or 0 for none",
        )

    def k_tile_time(
        self,
        gpu: Gpu,
        slowdown: float,
        rows: tuple[int, int],
        busy_sms: int,
        cluster: tuple[int, int] = (1, 1),
    ) -> tuple[float, str]:
        """One k-tile takes as long as the slowest of the tensor cores, L2, and the latency of a load.

        `rows` are those of both operands. A tile loads none beyond them, and a cluster shares its loads.
        """
        (m, n, _), rates = self.tile, gpu.rates
        peak = tensor_rate(gpu, self.precision)
        a, b = (
            size / ceil_div(size, side) * self.line_bytes for size, side in zip(rows, (m, n), strict=True)
        )
        from_l2 = (a / cluster[1] + b / cluster[0]) * busy_sms / gpu.sms
        times = {
            "tensor cores": 2 * m * n * self.k_per_tile * self.mode.products / peak * slowdown,
            "L2": max(from_l2 / rates.l2_bytes, (a + b) / rates.sm_bytes) / (gpu.clock_ghz * 1e9),
            "load latency": LOAD_LATENCY_S / (self.stages - 1),
        }
        # Overlap is never perfect, so of two compute-bound configurations the one that loads less wins.
        return max(times.values()) + 0.05 * times["L2"], largest(times)

    def mainloop_paths(self) -> Iterator[tuple[str, int]]:
        """Each path through the mainloop, with the count of k-tiles beyond which it is taken."""
        yield "the reuse of a pipeline buffer", self.stages
        if interval := self.promotion // self.k_per_tile:
            yield "a promotion", interval + 1
            yield "a second promotion", 2 * interval + 1
