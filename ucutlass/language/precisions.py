"""The precision modes of a GEMM or a convolution, with all that is known of each."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Precision:
    """Operands of the types that it `accepts` become `element`, cut into `parts`, for `products` multiplies.

    A part has `mantissa` bits after its leading one, and an fp32 operand loses `lost_bits` in all. `unit` is
    the entry of `Gpu.peaks` at whose rate the multiplies run. PyTorch rounds alike under its float32 matmul
    precision `torch_matmul`, and under autocast to `autocast` if that is set.
    """

    element: str
    accepts: tuple[str, ...]
    unit: str
    mantissa: int
    lost_bits: int
    parts: int = 1
    products: int = 1
    torch_matmul: str = "highest"
    autocast: str | None = None

    @property
    def on_tensor_cores(self) -> bool:
        return self.unit != "fp32"

    @property
    def matches_fp32(self) -> bool:
        """Whether it stands in for true fp32, so that PyTorch is compared with TF32 off in cuDNN too."""
        return self.parts == 2 or not self.on_tensor_cores


# From the most exact to the least.
PRECISIONS = {
    "fp32": Precision("f32", ("f32",), "fp32", mantissa=23, lost_bits=0),
    "bf16x3": Precision("bf16", ("f32",), "bf16", mantissa=7, lost_bits=7, parts=2, products=3),
    "tf32": Precision("f32", ("f32",), "tf32", mantissa=10, lost_bits=13, torch_matmul="high"),
    "fp16": Precision("f16", ("f32", "f16"), "fp16", mantissa=10, lost_bits=13, autocast="float16"),
    "bf16": Precision("bf16", ("f32", "bf16"), "bf16", mantissa=7, lost_bits=16, autocast="bfloat16"),
    "fp8": Precision("e4m3", ("e4m3",), "fp8", mantissa=3, lost_bits=20),
    "int8": Precision("i8", ("i8",), "int8", mantissa=7, lost_bits=0),
    "mxfp8": Precision("e4m3", (), "fp8", mantissa=3, lost_bits=20),
    "nvfp4": Precision("e2m1x2", (), "fp4", mantissa=5, lost_bits=22),
}


class BlockFormat(NamedTuple):
    """Each `group` values along K share a scale of the type `scale`. A stored element has `packed` values."""

    scale: str
    group: int
    packed: int

    @property
    def stored_group(self) -> int:
        return self.group // self.packed


# The modes whose operands come with block scales. A mantissa above is that of a value times its scale.
BLOCK_FORMATS = {"mxfp8": BlockFormat("e8m0", 32, 1), "nvfp4": BlockFormat("e4m3", 16, 2)}
# The mode of a stage that names none, by the type of its operands.
NATIVE_PRECISION = {"f32": "bf16x3", "f16": "fp16", "bf16": "bf16", "e4m3": "fp8", "i8": "int8"}
# Those that a user may choose for an fp32 problem, and those of them that autocast has.
FP32_MODES = tuple(name for name, mode in PRECISIONS.items() if "f32" in mode.accepts)
HALF_MODES = tuple(name for name, mode in PRECISIONS.items() if mode.autocast)


def least_exact(modes: Iterable[str | None]) -> str | None:
    return max(filter(None, modes), key=list(PRECISIONS).index, default=None)
