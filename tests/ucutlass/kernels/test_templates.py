"""Every template of every target against the interpreter, at sizes that take all the paths that it names."""

import pytest

import ucutlass
from agent import ladder
from agent.settings import Settings
from ucutlass.compiler.lowering import lower
from ucutlass.compiler.targets import TARGETS, for_gpu
from ucutlass.gpus import GPUS

GEMM = (
    "input x: f32[M=1024, K=8192] param w: f32[N=8192, K] param b: f32[N] y = gemm(x, w.T){} >> gelu(it + b)"
)
FEW_ROWS = """input x: {0}[M=16, K={2}] param w: {0}[N={1}, K] param b: bf16[N]
    y: f32[M, N] = gemm(x, w.T) >> gelu(it + b)"""
CONV = """input x: f32[B=8, C=256, H=32, W=32] channels_last param w: f32[N=256, C, 3, 3]
    param b: f32[N, 1, 1]
    y: f32[B, N, H, W] channels_last = conv(x, w).padding(1){} >> gelu(it + b)"""
IMAGES = "input x: f32[B=32, C=64, H=112, W=112]"
ATTENTION = """input q: bf16[B=2, H=8, T=4096, E=64] input k: bf16[B, G=2, S=4096, E]
    input v: bf16[B, G, S, E] y = attention(q, k, v) >> softmax(it / sqrt(E))"""
BLOCKS = """input x: {0}[M=2048, K=4096] input xs: {1}[M, G={2}] param w: {0}[N=4096, K] param ws: {1}[N, G]
    y: f32[M, N] = gemm(dequantize(x, scale=xs, group={3}), dequantize(w, scale=ws, group={3}).T)"""
EXAMPLES = {
    "Sm100BlockScaled": ("b200", BLOCKS.format("e2m1x2", "e4m3", 512, 16)),
    "Sm120BlockScaled": ("rtx-5090", BLOCKS.format("e4m3", "e8m0", 128, 32)),
    "ExpandedGemm": ("a100-sxm", BLOCKS.format("e2m1x2", "e4m3", 512, 16)),
    "Sm90Swapped": ("h100-sxm", FEW_ROWS.format("bf16", 64, 51200)),
    "Sm80Swapped": ("a100-sxm", FEW_ROWS.format("e4m3", 512, 4096)),
    "Sm100Swapped": ("b200", FEW_ROWS.format("bf16", 512, 4096)),
    "Sm100Expanded": ("b200", "input x: bf16[M=2048, K=4096] param w: i8[N=4096, K] y = gemm(x, w.T)"),
    "Sm100Gemm": ("b200", GEMM.format("")),
    "Sm100Conv": ("b200", CONV.format(".with_precision(tf32).with_algorithm(im2col)")),
    "Sm90Gemm": ("h100-sxm", GEMM.format("")),
    "Sm90Conv": (
        "h100-sxm",
        CONV.format(".with_precision(tf32).with_tile(256, 64, 32).with_schedule(cooperative)"),
    ),
    "Sm80Gemm": ("a100-sxm", GEMM.format("")),
    "Sm80Conv": ("l40s", CONV.format(".with_precision(tf32).with_algorithm(im2col)")),
    "SimtGemm": ("h100-sxm", GEMM.format(".with_precision(fp32)")),
    "DirectConv": ("h100-sxm", CONV.format(".with_algorithm(direct)").replace("=256", "=32")),
    "BoxConv": ("h100-sxm", CONV.format(".with_precision(tf32).with_algorithm(box)").replace("=256", "=72")),
    "Sm90Attention": ("h100-sxm", ATTENTION),
    "Sm100Attention": ("b200", ATTENTION),
    "WarpAttention": ("a100-sxm", ATTENTION),
    "MapTemplate": ("h100-sxm", "input x: f32[M=8192, N=4096] y = map(x) >> softmax(it)"),
    "SortTemplate": ("h100-sxm", "input x: f32[M=64, N=4096] y, order = sort(x)"),
    "RecurrentTemplate": (
        "h100-sxm",
        """input gates: f32[T=512, B=10, D=2, 3, H=256] input hidden: f32[D, B, H] param w: f32[D, 3, H, H]
        y = gru(gates, w, hidden)""",
    ),
    "PoolTemplate": (
        "h100-sxm",
        f"{IMAGES} y: f32[B, C, P=56, Q=56] = map(x).window(3, 3).stride(2).padding(1) >> amax(it)",
    ),
}
TEMPLATES = sorted({type(template).__name__ for target in TARGETS for template in target.templates})
# The others take ten seconds each to build, and other files test their kernels too.
QUICK = {"BoxConv", "MapTemplate", "Sm90Conv", "Sm90Gemm", "Sm90Swapped"}


def test_every_template_has_an_example():
    assert sorted(EXAMPLES) == TEMPLATES


@pytest.mark.kernel
@pytest.mark.parametrize(
    "template", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.wide) for name in TEMPLATES]
)
def test_a_template_agrees_with_the_interpreter_on_all_its_paths(template):
    gpu, statements = EXAMPLES[template]
    text = f"ucutlass 1 {statements} return y"
    assert type(lower(for_gpu(ucutlass.parse(text), GPUS[gpu])).stages["y"].template).__name__ == template
    verdict = ladder.check(text, until="emulate", settings=Settings(gpu))
    assert (verdict.failure, verdict.verified) == (None, "emulator")
    assert not [warning for warning in verdict.warnings if "did not reach" in warning]
