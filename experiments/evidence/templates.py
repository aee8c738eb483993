"""One program for each kernel template, and its results on the GPU beside the emulator's.

python -m experiments.evidence.templates small|full launches them all on the GPU, for a tool to watch.
"""

import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import ucutlass
from experiments.workers import time_limit
from kernelbench_tasks.evaluation.compare import relative_error
from ucutlass.compiler.kernel import Kernel
from ucutlass.compiler.lowering import Lowered, lower
from ucutlass.compiler.targets import for_gpu
from ucutlass.gpus import Gpu, find_gpu
from ucutlass.language import ir
from ucutlass.language.precisions import BLOCK_FORMATS, PRECISIONS

# The emulator's approximate instructions err as much as the hardware's, but not on the same arguments.
APPROXIMATE = 2e-6


@dataclass(frozen=True)
class Template:
    """`small` replaces some of the program's sizes. `exact`: the emulator must give the GPU's very bits."""

    name: str
    text: str
    small: dict[str, int] = field(hash=False)
    exact: bool = True
    card: str | None = None

    def lowered(self, gpu: Gpu) -> Lowered:
        program = ucutlass.parse(f"ucutlass 1 {self.text} return y")
        return lower(for_gpu(program, find_gpu(self.card) if self.card else gpu))

    def inputs(self, gpu: Gpu, small: bool) -> list[Tensor]:
        """Drawn on the CPU, so that both sides get the same values."""
        program, generator = self.lowered(gpu).program, torch.Generator().manual_seed(0)
        sizes: dict[Any, Any] = dict(program.dims) | (self.small if small else {})

        def draw(type: ir.TensorType) -> Tensor:
            values = torch.randn([sizes.get(dim, dim) for dim in type.shape], generator=generator)
            dtype = getattr(torch, ir.DTYPES[type.dtype].torch)
            return (4096 * values).int().byte().view(dtype) if type.dtype == ir.PAIRS else values.to(dtype)

        return [draw(tensor.type) for tensor in program.tensors]


def _gemm(dtype: str, options: str, m: int = 4096, n: int = 4096, k: int = 4096) -> str:
    return f"input a: {dtype}[M={m}, K={k}] input b: {dtype}[N={n}, K] y = gemm(a, b.T){options}"


def _block_scaled(precision: str) -> Template:
    codes, format = PRECISIONS[precision].element, BLOCK_FORMATS[precision]
    group = f"group={format.group}"
    text = f"""input a: {codes}[M=4096, K=4096] input s: {format.scale}[M, G={4096 // format.stored_group}]
        input b: {codes}[N=4096, K] input t: {format.scale}[N, G] y: f32[M, N]
        = gemm(dequantize(a, scale=s, {group}), dequantize(b, scale=t, {group}).T)"""
    return Template(
        f"GEMM, {precision}", text, {"M": 264, "N": 272, "K": 1248, "G": 1248 // format.stored_group}
    )


def _conv(channels: int, options: str) -> str:
    return f"""input x: f32[B=32, C={channels}, H=56, W=56] input w: f32[N={4 * channels}, C, 3, 3]
        y: f32[B, N, H, W] = conv(x, w).padding(1){options}"""


def _attention(dtype: str, queries: int, steps: str) -> str:
    return f"""input q: {dtype}[B=4, H=16, T={queries}, E=128] input k: {dtype}[B, G=4, S=4096, E]
        input v: {dtype}[B, G, S, E] y = attention(q, k, v){steps}"""


# After a softmax, the GPU and the emulator would round some weights to different half values.
_RELU_ATTENTION = _attention("bf16", 4096, " >> tril(relu(it), 200)")
_DECODING = _attention("f32", 1, ".with_precision(fp32) >> softmax(it / sqrt(E))")
_RECURRENT = """input gates: f32[T=512, B=10, D=2, 1, H=256] input hidden: f32[D, B, H]
    input w: f32[D, 1, H, H] y = rnn_relu(gates, w, hidden)"""
_SEPARABLE = """input x: f32[B=32, C=144, H=56, W=56] input d: f32[C, 1, 3, 3]
    input w: f32[N=24, C, 1, 1] y: f32[B, N, H, W] = conv(x, w).padding(1).with_precision(tf32)
    >> depthwise(it, d) >> relu(it) >> convolve(it)"""
_HEADS = {"B": 1, "H": 4, "G": 2, "S": 600}
_ROWS = "input x: f32[M=8192, N=4096]"
_PRODUCT, _IMAGES = {"M": 264, "N": 272, "K": 1232}, {"B": 2, "H": 13, "W": 11}
_TF32 = ".with_precision(tf32).with_algorithm"
PORTABLE = (
    Template("map", f"{_ROWS} y = map(x) >> softmax(it)", {"M": 9}, exact=False),
    Template("map, columns", f"{_ROWS} y = map(x).along(0) >> sum(it)", {"M": 700, "N": 44}),
    Template("map, scan", f"{_ROWS} y = map(x) >> cumsum(it)", {"M": 9}),
    Template("map, subscripts", f"{_ROWS} y = map(x) >> x[:, (position(x, 1) + N // 2) % N]", {"M": 9}),
    Template("sort", f"{_ROWS} y, order = sort(x)", {"M": 3}),
    Template("recurrent", _RECURRENT, {"T": 5, "B": 3}),
    Template(
        "pool",
        """input x: f32[B=32, C=64, H=112, W=112]
        y: f32[B, C, P=56, Q=56] = map(x).window(3, 3).stride(2).padding(1) >> amax(it)""",
        {"B": 2, "C": 3},
    ),
    Template("fp32 GEMM", _gemm("f32", ".with_precision(fp32)", 2048, 2048, 2048), _PRODUCT | {"K": 100}),
    Template("direct convolution", _conv(4, ".with_algorithm(direct)"), _IMAGES),
    Template("sm_80 box convolution", _conv(32, f"{_TF32}(box)"), _IMAGES, card="l40s"),
    Template("sm_80 GEMM", _gemm("f32", ".with_precision(bf16x3)"), _PRODUCT, card="l40s"),
    Template(
        "sm_80 GEMM, few rows",
        _gemm("bf16", ".with_schedule(swapped)", 16),
        _PRODUCT | {"M": 13},
        card="l40s",
    ),
    Template("sm_80 convolution", _conv(32, f"{_TF32}(im2col)"), _IMAGES, card="l40s"),
    Template("attention, mma.sync", _RELU_ATTENTION, _HEADS | {"T": 300}, card="l40s"),
    Template("attention, split softmax", _DECODING, _HEADS, exact=False),
)
_F32 = ".with_output(f32)"
HOPPER = (
    # No public kernel moves a wgmma descriptor by single entries, so these two need a GPU most.
    Template("box convolution", _conv(32, f"{_TF32}(box)"), _IMAGES),
    Template("box convolution, two taps a step", _conv(3, f"{_TF32}(box)"), _IMAGES),
    Template("box convolution, depthwise prologue", _SEPARABLE, _IMAGES | {"W": 12}),
    Template("GEMM, cooperative", _gemm("f32", ".with_precision(bf16x3).with_tile(128, 256, 64)"), _PRODUCT),
    Template(
        "GEMM, pingpong", _gemm("bf16", f".with_tile(128, 128, 64).with_schedule(pingpong){_F32}"), _PRODUCT
    ),
    Template(
        "GEMM, stream-K",
        _gemm("f32", ".with_precision(tf32).with_scheduler(stream_k)", 256, 256, 65536),
        _PRODUCT | {"K": 4200},
    ),
    Template("GEMM, few rows", _gemm("bf16", ".with_schedule(swapped)", 16), _PRODUCT | {"M": 13}),
    Template("GEMM, fp8", _gemm("e4m3", _F32), _PRODUCT),
    Template("im2col convolution", _conv(32, f"{_TF32}(im2col)"), _IMAGES),
    Template("attention", _RELU_ATTENTION, _HEADS | {"T": 300}),
)
BLOCK_SCALED = tuple(map(_block_scaled, BLOCK_FORMATS))
B200 = (
    Template("GEMM, a pair", _gemm("f32", ".with_precision(bf16x3).with_cluster(2, 1)"), _PRODUCT),
    Template("GEMM, one block", _gemm("bf16", f".with_cluster(1, 1){_F32}"), _PRODUCT),
    Template("GEMM, 64 rows", _gemm("f16", f".with_tile(64, 128, 64){_F32}"), _PRODUCT),
    Template("GEMM, parts of K", _gemm("f32", ".with_precision(tf32)", 256, 256, 65536), _PRODUCT),
    # No recording of a card tells how tcgen05.mma adds in fp8.
    Template("GEMM, fp8", _gemm("e4m3", _F32), _PRODUCT),
    Template("GEMM, expanded weights", _gemm("bf16", _F32).replace("b: bf16", "b: e4m3"), _PRODUCT),
    Template("im2col convolution", _conv(32, f"{_TF32}(im2col)"), _IMAGES),
    Template("attention", _RELU_ATTENTION, _HEADS | {"T": 300}),
)


def templates_for(gpu: Gpu) -> tuple[Template, ...]:
    own = {"sm_90a": HOPPER, "sm_100a": B200 + BLOCK_SCALED, "sm_120a": BLOCK_SCALED}
    return own.get(gpu.arch, ()) + PORTABLE


@time_limit(120)
def beside_emulator(template: Template, gpu: Gpu, on_gpu: bool) -> dict[str, Any]:
    """Without a GPU, an emulator that runs the threads in another order takes its place."""
    program, inputs = template.lowered(gpu).program, template.inputs(gpu, small=True)
    emulated = Kernel(program, ucutlass.Emulator(gpu.sms, gpu=gpu))(*inputs)
    if on_gpu:
        result = Kernel(program)(*(tensor.cuda() for tensor in inputs)).cpu()
    else:
        result = Kernel(program, ucutlass.Emulator(gpu.sms, seed=1, gpu=gpu))(*inputs)
    same, difference = int((result == emulated).sum()), relative_error([result], [emulated])
    agrees = same == result.numel() if template.exact else difference < APPROXIMATE
    return {
        "agrees": agrees,
        "elements": result.numel(),
        "identical": same,
        "relative_difference": difference,
    }


def launch_all(gpu: Gpu, small: bool) -> None:
    """A profiler sees each template's second call, and nothing else."""
    for template in templates_for(gpu):
        kernel = Kernel(template.lowered(gpu).program)
        inputs = [tensor.cuda() for tensor in template.inputs(gpu, small)]
        kernel(*inputs)
        torch.cuda.synchronize()
        if not small:
            torch.cuda.profiler.start()
            kernel(*inputs)
            torch.cuda.synchronize()
            torch.cuda.profiler.stop()
        print(f"launched: {template.name}", flush=True)


if __name__ == "__main__":
    from agent.workload.hardware import find_hardware

    launch_all(find_hardware(None).gpu, small=sys.argv[1] == "small")
