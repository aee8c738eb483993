"""Quantised products of many rows on a B200, against PyTorch in float64."""

import pytest
import torch

import ucutlass
from ucutlass.compiler.lowering import headers, lower
from ucutlass.compiler.targets import for_gpu
from ucutlass.gpus import GPUS
from ucutlass.language.printer import format_program
from ucutlass.reference.interpreter import simulate
from ucutlass.transforms.options import with_configs

pytestmark = pytest.mark.kernel

INT4 = """ucutlass 1 input x: {dtype}[M=4096, K=4096] param w: {codes}[N=14336, H=2048] param s: bf16[N, G=32]
param z: bf16[N, G] y = gemm(x, dequantize(w, scale=s, zero={zero}, group=128, bits=4).T){options}
.with_output(f32) return y"""
E4M3 = """ucutlass 1 input x: f16[B=2, M=4096, K=4096] input w: e4m3[B, K, N=4096] input o: f32[B, 1, N]
y = gemm(x, dequantize(w, offset=o)).with_output(f32) return y"""
SCALED = """ucutlass 1 input x: e4m3[B=2, M=4096, K=4096] input xs: f32[B, M, G={groups}]
input w: e4m3[{batch}N=14336, K] input s: f32[{batch}N, G] input b: f32[N]
y: f32[B, M, N] = gemm(dequantize(x, scale=xs, group={group}), dequantize(w, scale=s, group={group}).T)
{options} >> it + b return y"""


def int4(dtype="bf16", codes="u8", zero="8", options=""):
    return INT4.format(dtype=dtype, codes=codes, zero=zero, options=options)


def scaled(group=128, batch="", options=""):
    return SCALED.format(group=group, groups=4096 // group, batch=batch, options=options)


def lowered(text):
    return lower(for_gpu(ucutlass.parse(text), GPUS["b200"]))


def on_tcgen05(text):
    kernel = ucutlass.compile(lowered(text).program, emulator=ucutlass.Emulator(gpu="b200"))
    assert "sm100_gemm.cuh" in lowered(text).sources[lowered(text).stages["y"].kernel]
    assert not any(each.spill_bytes or each.stack_bytes for each in kernel.resources)
    return kernel


def error(result, exact):
    return ((result.double() - exact).norm() / exact.norm()).item()


def spread(table, group, k):
    return table.double().repeat_interleave(group, -1)[..., :k]


@pytest.mark.parametrize(
    ("dtype", "codes", "zero"),
    [
        ("bf16", "u8", "8"),
        pytest.param("bf16", "i8", "z", marks=pytest.mark.wide),
        pytest.param("f32", "i8", "z", marks=pytest.mark.wide),
    ],
)
def test_weights_of_four_bits_are_expanded_once(dtype, codes, zero):
    kernel, wide = on_tcgen05(int4(dtype, codes, zero)), {"bf16": torch.bfloat16, "f32": torch.float32}[dtype]
    for m, n, k in (131, 70, 1000), (3, 9, 6):
        torch.manual_seed(k)
        x, (s, z) = torch.randn(m, k).to(wide), torch.randn(2, n, -(-k // 128)).bfloat16()
        w = torch.randint(256, (n, k // 2)).to(torch.uint8 if codes == "u8" else torch.int8)
        values = torch.stack((w << 4 >> 4, w >> 4), -1).flatten(1).double()
        values = values - 8 if zero == "8" else (values - spread(z, 128, k)).to(wide)
        exact = x.double() @ (values * spread(s, 128, k)).to(wide).double().T
        assert error(kernel(x, params={"w": w, "s": s, "z": z}), exact) < 2e-5
    assert kernel.launches == 1 + (dtype == "f32")


@pytest.mark.wide
def test_weights_in_fp8_that_are_not_k_major_take_an_offset_for_each_matrix():
    torch.manual_seed(0)
    x, w, o = (
        torch.randn(2, 70, 203).half(),
        torch.randn(2, 203, 41).to(torch.float8_e4m3fn),
        torch.randn(2, 1, 41),
    )
    assert error(on_tcgen05(E4M3)(x, w, o), x.double() @ (w.double() + o).half().double()) < 2e-5


def scaled_call(text, group=128, batch=()):
    torch.manual_seed(0)
    (m, n, k), narrow = (131, 137, 1100), torch.float8_e4m3fn
    x, w, b = torch.randn(2, m, k).to(narrow), torch.randn(*batch, n, k).to(narrow), torch.randn(n)
    xs, s = torch.randn(2, m, -(-k // group)), torch.randn(*batch, n, -(-k // group))
    exact = (x.double() * spread(xs, group, k)) @ (w.double() * spread(s, group, k)).mT + b
    return on_tcgen05(text)(x, xs, w, s, b), exact, [x, xs, w, s, b]


@pytest.mark.parametrize(
    ("group", "batch", "options"),
    [(128, (), ""), pytest.param(256, (2,), ".with_tile(64, 96, 128).with_split(3)", marks=pytest.mark.wide)],
)
def test_sums_in_fp8_are_scaled_for_each_group(group, batch, options):
    text = scaled(group, "B, " * len(batch), options)
    result, exact, inputs = scaled_call(text, group, batch)
    assert error(result, exact) < 1e-6
    assert error(simulate(lowered(text), inputs, {})[0], exact) < 1e-6


@pytest.mark.wide
def test_a_planted_swap_of_two_rows_scales_is_caught(monkeypatch):
    name = "sm100_sum_scales.cuh"
    planted = {name: headers()[name].replace("rows[i / 2 % 2]", "rows[i % 2]")}
    monkeypatch.setattr("ucutlass.compiler.kernel.headers", lambda: headers() | planted)
    assert error(*scaled_call(scaled())[:2]) > 0.5


@pytest.mark.parametrize("text", [int4(), scaled(), int4(options=".with_schedule(swapped)")], ids=range(3))
def test_the_chosen_options_choose_the_same_kernel_again(text):
    first = lowered(text)
    again = lowered(format_program(with_configs(first.program, first.configs)))
    assert again.configs["y"].options == first.configs["y"].options
    assert ("swapped_gemm.cuh" in again.sources[again.stages["y"].kernel]) == ("swapped" in text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (".with_tile(128, 256, 128)", "no registers for the scales"),
        (".with_promotion(256)", "every 128 elements"),
    ],
)
def test_options_that_scaled_sums_cannot_have_are_refused(options, message):
    with pytest.raises(ucutlass.ProgramError, match=message):
        lowered(scaled(options=options))
