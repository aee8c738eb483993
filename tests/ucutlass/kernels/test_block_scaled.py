"""MXFP8 and NVFP4 products on the emulator, against PyTorch on the dequantised values."""

import itertools
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import ucutlass
from ucutlass.codegen.block_scales import ScalePacker
from ucutlass.compiler.lowering import headers, lower
from ucutlass.compiler.targets import for_gpu
from ucutlass.gpus import GPUS
from ucutlass.language.printer import format_program
from ucutlass.reference.interpreter import simulate
from ucutlass.runtime.toolchain import build_all
from ucutlass.tuning.tuner import candidates

wide = pytest.mark.wide
# The types of the codes and of the scales, the group, and the values in a stored element.
FORMATS = {"mxfp8": ("e4m3", "e8m0", 32, 1), "nvfp4": ("e2m1x2", "e4m3", 16, 2)}


def product(format, rest=" >> it", m=4096, n=4096, k=4096):
    codes, scales, group, packed = FORMATS[format]
    return f"""ucutlass 1 input x: {codes}[M={m}, K={k // packed}] input xs: {scales}[M, G={-(-k // group)}]
    param w: {codes}[N={n}, K] param ws: {scales}[N, G] param b: f32[N]
y = gemm(dequantize(x, scale=xs, group={group}), dequantize(w, scale=ws, group={group}).T){rest}
    return y"""


def lowered(text, gpu):
    return lower(for_gpu(ucutlass.parse(text), GPUS[gpu]))


def emulated(text, gpu):
    return ucutlass.compile(lowered(text, gpu).program, emulator=ucutlass.Emulator(gpu=gpu))


def operand(format, *shape):
    """Codes, their scales, and the values that they stand for."""
    (*lines, k), group = shape, FORMATS[format][2]
    powers = torch.randn(*lines, -(-k // group)).exp2()
    if format == "mxfp8":
        codes, scales = torch.randn(shape).to(torch.float8_e4m3fn), powers.to(torch.float8_e8m0fnu)
        values = codes.double()
    else:
        sign, exponent, mantissa = (torch.randint(count, shape) for count in (2, 4, 2))
        values = (1 - 2 * sign) * torch.where(exponent > 0, (2 + mantissa) * 2.0**exponent / 4, mantissa / 2)
        nibbles = (8 * sign + 2 * exponent + mantissa).byte()
        codes = (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).view(torch.float4_e2m1fn_x2)
        scales = powers.to(torch.float8_e4m3fn)
    return codes, scales, values * scales.double().repeat_interleave(group, -1)[..., :k]


def run(kernel, format, rows, n, k):
    """The kernel's result, the exact product, and the bias."""
    torch.manual_seed(n + k)
    (x, xs, a), (w, ws, b), bias = operand(format, *rows, k), operand(format, n, k), torch.randn(n)
    return kernel(x, xs, params={"w": w, "ws": ws, "b": bias}).double(), a @ b.T, bias


def assert_close(result, exact):
    torch.testing.assert_close(result, exact, rtol=0, atol=1e-5 * max(1, exact.abs().max().item()))


FUSED = ".with_output(f32) >> gelu(it + b)"
PAIR = ".with_tile(128, 224, 128).with_cluster(2, 1).with_stages(2).with_split(1)"
CASES = [
    ("b200", "nvfp4", PAIR),
    pytest.param("rtx-5090", "mxfp8", "", marks=wide),
    pytest.param("b200", "mxfp8", PAIR, marks=wide),
    pytest.param("b200", "mxfp8", ".with_tile(128, 96, 128).with_cluster(2, 1).with_split(3)", marks=wide),
    pytest.param(
        "b200", "mxfp8", ".with_tile(128, 160, 128).with_cluster(1, 1).with_promotion(256)", marks=wide
    ),
    pytest.param("b200", "nvfp4", ".with_tile(128, 32, 128).with_cluster(1, 1).with_split(2)", marks=wide),
    pytest.param("rtx-5090", "nvfp4", "", marks=wide),
    pytest.param("rtx-5090", "nvfp4", ".with_tile(128, 32, 32).with_promotion(64)", marks=wide),
    pytest.param("rtx-5090", "nvfp4", ".with_tile(64, 64, 128)", marks=wide),
    *(pytest.param(gpu, format, "", marks=wide) for gpu in ("h100-sxm", "a100-sxm") for format in FORMATS),
]


@pytest.mark.parametrize(("gpu", "format", "options"), CASES)
def test_a_product_of_ragged_sizes_agrees_with_pytorch(gpu, format, options):
    kernel = emulated(product(format, options + FUSED), gpu)
    for m, n, k in ((300, 250, 790), (1, 1, 2), (129, 33, 64)):
        result, exact, bias = run(kernel, format, (m,), n, k)
        assert_close(result, F.gelu(exact + bias))
    assert all((each.spill_bytes, each.stack_bytes) == (0, 0) for each in kernel.resources)


@pytest.mark.parametrize(("gpu", "format", "options"), [CASES[0], CASES[-5]])
def test_scales_that_are_packed_in_another_order_give_a_wrong_result(gpu, format, options, monkeypatch):
    launch = ScalePacker.launch

    def with_half_the_run(packer, stage):
        label, arguments, unit = launch(packer, stage)
        return label, {**arguments, "constants": [packer.height, packer.run // 2]}, unit

    monkeypatch.setattr(ScalePacker, "launch", with_half_the_run)
    result, exact, bias = run(emulated(product(format, options + FUSED), gpu), format, (70,), 40, 64)
    with pytest.raises(AssertionError):
        assert_close(result, F.gelu(exact + bias))


def test_the_tensor_cores_get_no_scale_with_a_sign():
    """The emulator would ignore it, but the PTX manual allows none."""
    packed = []

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            packed.extend([result] * (getattr(result, "dtype", None) == torch.int32))
            return result

    kernel = emulated(product("nvfp4", PAIR + FUSED), "b200")
    x, xs, a = operand("nvfp4", 8, 64)
    negative = (-xs.float()).to(xs.dtype)
    with Allocations():
        y = kernel(x, negative, params={"w": x, "ws": negative, "b": torch.zeros(8)})
    assert_close(y.double(), F.gelu(a @ a.T))
    assert packed and all(each.any() and each.view(torch.int8).min() == 0 for each in packed)


@wide
@pytest.mark.parametrize("gpu", ["b200", "rtx-5090", "a100-sxm"])
def test_batches_of_operands_that_are_not_k_major_are_reduced_in_the_epilogue(gpu):
    kernel = emulated(
        """ucutlass 1 input x: e2m1x2[B=4, K=1024, M=512] input xs: e4m3[B, G=128, M]
        input w: e2m1x2[B, K, N=2048] input ws: e4m3[B, G, N]
        y: f32[B, M, 1] = gemm(dequantize(x, scale=xs, group=16).T, dequantize(w, scale=ws, group=16))
            >> logsumexp(it / 64) return y""",
        gpu,
    )
    torch.manual_seed(0)
    (*of_x, a), (*of_w, b) = operand("nvfp4", 3, 140, 300), operand("nvfp4", 3, 270, 300)
    # The sign of a scale is ignored.
    of_w[1] = (-of_w[1].float()).to(torch.float8_e4m3fn)
    stored = (each.view(torch.uint8).mT.contiguous().view(each.dtype) for each in (*of_x, *of_w))
    assert_close(kernel(*stored).double(), (a @ b.mT / 64).logsumexp(-1, keepdim=True))


@wide
@pytest.mark.parametrize("gpu", ["b200", "rtx-5090"])
@pytest.mark.parametrize("format", FORMATS)
def test_the_tensor_cores_apply_the_scales_and_the_estimate_counts_the_bytes(gpu, format):
    text = product(format, ".with_tile(128, 128, 128).with_output(f32)", 512, 256, 1024)
    program, emulator = lowered(text, gpu), ucutlass.Emulator(gpu=gpu)
    gemm = program.stages["y"]
    (folder,) = build_all([program.builds[gemm.kernel]], headers())
    ptx = (folder / "kernel.ptx").read_text()
    assert re.search(rf"{'tcgen05.mma' if gpu == 'b200' else 'mma.sync'}\S*\.block_scale", ptx)
    assert gpu != "b200" or ("tcgen05.cp" in ptx and "cp.async.bulk.tensor" in ptx)
    run(ucutlass.compile(program.program, emulator=emulator), format, (512,), 256, 1024)
    counts, estimated = emulator.counts, sum(each.cost(GPUS[gpu]).l2_bytes for each in program.scheduled)
    # sm_80's estimate leaves out the results.
    moved = counts.global_bytes_read + counts.global_bytes_written
    assert estimated + (gpu != "b200") * 512 * 256 * 4 == pytest.approx(moved, rel=1e-3)


@wide
@pytest.mark.parametrize("format", FORMATS)
def test_the_simulation_predicts_the_bias_of_a_long_sum(format):
    text = product(format, PAIR + FUSED.replace("gelu(it + b)", "it + b"))
    torch.manual_seed(0)
    (x, xs, a), (w, ws, b) = operand(format, 16, 16384), operand(format, 16, 16384)
    signless = 0x7F if format == "mxfp8" else 0x77
    x, w = ((each.view(torch.uint8) & signless).view(each.dtype) for each in (x, w))
    params, exact = {"w": w, "ws": ws, "b": torch.zeros(16)}, a.abs() @ b.abs().T
    results = (
        emulated(text, "b200")(x, xs, params=params),
        simulate(lowered(text, "b200"), [x, xs], params)[0],
    )
    found, predicted = ((each / exact - 1).mean().item() for each in results)
    assert found == pytest.approx(predicted, rel=0.5) and found < -1e-6


@pytest.mark.parametrize("format", FORMATS)
def test_the_interpreter_multiplies_the_dequantised_values(format):
    (x, xs, a), (w, ws, b) = operand(format, 5, 70), operand(format, 3, 70)
    params = {"w": w, "ws": ws, "b": torch.zeros(3)}
    torch.testing.assert_close(ucutlass.interpret(product(format), x, xs, params=params), a @ b.T)


@pytest.mark.parametrize(("gpu", "speedups"), [("b200", (1.5, 2.6)), ("rtx-5090", (2.5, 5))])
def test_the_estimate_follows_the_cards_rates(gpu, speedups):
    halves = "ucutlass 1 input x: bf16[M=8192, K=8192] param w: bf16[N=8192, K] y = gemm(x, w.T) return y"
    texts = (halves, *(product(format, "", 8192, 8192, 8192) for format in FORMATS))
    wide_s, *narrow = (lowered(text, gpu).stages["y"].cost(GPUS[gpu]).seconds for text in texts)
    for seconds, least, times in zip(narrow, speedups, (2, 4), strict=True):
        assert 2 * 8192**3 / (times * GPUS[gpu].peaks["fp16"]) < seconds < wide_s / least


@pytest.mark.parametrize("gpu", ["b200", "rtx-5090", "h100-sxm", "a100-sxm"])
def test_only_a_is_prepared_in_each_call_and_a_tuned_program_is_read_back(gpu):
    program = lowered(product("nvfp4", m=512), gpu)
    assert [each.is_constant for each in program.scheduled] == [True, False, False]
    for tuned in itertools.islice(candidates(program, GPUS[gpu]), 3):
        options = lowered(format_program(tuned), gpu).configs["y"].options
        assert replace(options, output=None) == tuned.stages[0].options


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("xs, group=16", "xs, group=32", "a scale for each 16 values"),
        ("xs, group=16", "xs, group=16, zero=1", "a scale for each 16 values"),
        ("dequantize(x, scale=xs, group=16)", "x", "write dequantize.codes, scale=s, group=16."),
        ("x: e2m1x2", "x: bf16", "both operands are e2m1x2"),
        ("ws: e4m3", "ws: f32", "give it the type e4m3"),
        ("G=256", "G=128", "does not fit"),
        (" >> it", ".with_precision(bf16)", "bf16 cannot multiply operands in nvfp4"),
        (" >> it", " >> it + x", "no step can read"),
        (" >> it", ".with_tile(128, 256, 128)", "an n of at most 224"),
        (" >> it", ".with_tile(64, 64, 128)", "an m of 128"),
        (" >> it", ".with_tile(128, 100, 64)", "at most 224 that is a multiple of 32, and a k of 128"),
        (" >> it", ".with_schedule(swapped)", "cannot be swapped"),
    ],
)
def test_a_mistake_is_a_located_error(old, new, words):
    with pytest.raises(ucutlass.ProgramError, match=words) as refusal:
        lowered(product("nvfp4").replace(old, new), "b200")
    assert refusal.value.span.line == 3


PICKED = """ucutlass 1 input table: e4m3[V=50000, K=1024] input i: i64[M=4096, 1] input xs: e8m0[M, G=32]
param w: e4m3[N=256, K] param ws: e8m0[N, G]
x: e4m3[M, K] = map(table) >> table[i, :]
y = gemm(dequantize(x, scale=xs, group=32), dequantize(w, scale=ws, group=32).T).with_output(f32)
return y"""


@pytest.mark.parametrize("gpu", ["b200", "rtx-5090", "h100-sxm", "a100-sxm"])
def test_codes_that_an_index_picks_are_stored_first(gpu):
    assert not lowered(PICKED, gpu).absorbed


@wide
def test_codes_that_an_index_picks_get_their_own_scales():
    (table, scales, a), (w, ws, b) = operand("mxfp8", 50, 160), operand("mxfp8", 40, 160)
    i = torch.randint(50, (70,))
    y = emulated(PICKED, "rtx-5090")(table, i[:, None], scales[i], params={"w": w, "ws": ws})
    assert_close(y.double(), a[i] @ b.T)
