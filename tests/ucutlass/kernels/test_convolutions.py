"""The im2col and direct kernels against torch.nn.functional in float64.

Geometry is a run-time argument of the tensor-core kernel, so two builds serve all its cases.
"""

import math
import random
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import ucutlass
from ucutlass.compiler.lowering import lower

pytestmark = pytest.mark.kernel

PHASED = ".with_precision(tf32).with_algorithm(im2col).with_tile(256, 64, 32).with_schedule(cooperative)"
PINGPONG = ".with_precision(bf16x3).with_algorithm(im2col).with_tile(128, 32, 32).with_schedule(pingpong)"
DIRECT = ".with_algorithm(direct)"
LIMITS = {PHASED: 6e-4, PINGPONG: 1e-5, DIRECT: 1e-6}

IN_TF32 = f"""ucutlass 1
input x: f32[B=8, C=64, H=32, W=32] channels_last
param w: f32[N=64, C, 3, 3]
param b: f32[N, 1, 1]
y: f32[B, N, H, W] channels_last = conv(x, w).padding(1){PHASED} >> gelu(it + b)
return y"""
IN_BF16X3 = IN_TF32.replace(PHASED, PINGPONG)


class Case(NamedTuple):
    lengths: tuple
    window: tuple
    stride: tuple
    padding: tuple
    dilation: tuple
    extra: tuple
    inputs: int
    outputs: int
    groups: int = 1
    transposed: bool = False


def draw_case(seed, options):
    rng = random.Random(seed)
    count, transposed = 1 + seed % 3, seed % 2 == 1

    def each(low, high):
        return tuple(rng.randint(low, high) for _ in range(count))

    stride = each(1, 1 if transposed and options == PINGPONG else 3)
    extra = tuple(rng.randrange(step) if transposed else rng.randint(0, 1) for step in stride)
    channels = rng.choice([1, 3, 8, 13, 40]), rng.choice([1, 5, 16, 37, 70])
    return Case(
        each(8, 13),
        each(1, 4),
        stride,
        each(0, 2),
        each(1, 2),
        extra,
        *channels,
        rng.choice([1, 1, 2, 3]),
        transposed,
    )


def tensors_of(case):
    torch.manual_seed(0)
    inputs, outputs = case.inputs * case.groups, case.outputs * case.groups
    x = torch.randn(2, inputs, *case.lengths)
    w = torch.randn(*((inputs, case.outputs) if case.transposed else (outputs, case.inputs)), *case.window)
    geometry = {
        "stride": case.stride,
        "padding": case.padding,
        "dilation": case.dilation,
        "groups": case.groups,
    }
    if case.transposed:
        function = getattr(F, f"conv_transpose{len(case.lengths)}d")
        return x, w, function(x.double(), w.double(), output_padding=case.extra, **geometry)
    longer = F.pad(x.double(), [edge for more in reversed(case.extra) for edge in (0, more)])
    return x, w, getattr(F, f"conv{len(case.lengths)}d")(longer, w.double(), **geometry)


def program_of(case, options, x, w, y, steps="", more="", layout=""):
    def listed(numbers):
        return ", ".join(map(str, numbers))

    geometry = "".join(
        f".{name}({listed(getattr(case, name))})" for name in ("stride", "padding", "dilation", "extra")
    )
    return f"""ucutlass 1
input x: f32[B=2, {listed(x.shape[1:])}]
param w: f32[{listed(w.shape)}]
{more}
y: f32[B, {listed(y.shape[1:])}] {layout} = conv{"_transpose" * case.transposed}(x, w){geometry}
  .groups({case.groups}){options} {steps}
return y"""


def error(result, exact):
    assert result.shape == exact.shape
    return ((result.cpu().double() - exact).norm() / exact.norm()).item()


def check(case, options, device):
    """With a bias and a residual, which is channels-last in half the cases, as is the result in half."""
    x, w, y = tensors_of(case)
    bias, residual = torch.randn(y.shape[1], *(1,) * len(case.lengths)), torch.randn(y.shape)
    layouts = ["channels_last" * (sum(numbers) % 2) for numbers in (case.lengths, case.window)]
    more = f"param b: f32{list(bias.shape)} input r: f32[B, {str(list(y.shape[1:]))[1:]} {layouts[0]}"
    text = program_of(case, options, x, w, y, ">> relu(it + b) + r", more, layouts[1])
    exact = torch.relu(y + bias) + residual
    assert error(ucutlass.interpret(text, x, residual, params={"w": w, "b": bias}), exact) < 1e-12
    result = ucutlass.compile(text)(
        x.to(device), residual.to(device), params={"w": w.to(device), "b": bias.to(device)}
    )
    assert error(result, exact) < LIMITS[options]
    assert (result.movedim(1, -1) if layouts[1] else result).is_contiguous()


@pytest.mark.parametrize(
    ("options", "seed"),
    [
        *((PHASED, seed) for seed in range(6)),
        *(pytest.param(PINGPONG, seed, marks=pytest.mark.wide) for seed in (6, 7)),
        (DIRECT, 9),
        (DIRECT, 10),
        (DIRECT, 11),
    ],
)
def test_any_geometry_matches_torch(device, options, seed):
    check(draw_case(seed, options), options, device)


@pytest.mark.gpu
@pytest.mark.parametrize("options", LIMITS)
@pytest.mark.parametrize("seed", range(12, 24))
def test_further_geometries_match_torch(device, options, seed):
    check(draw_case(seed, options), options, device)


def test_a_phase_that_no_tap_reaches_gets_its_epilogue(device):
    check(Case((7, 9), (3, 3), (5, 2), (1, 1), (2, 2), (0, 1), 8, 5, transposed=True), PHASED, device)


@pytest.mark.hopper
def test_what_im2col_cannot_address_takes_the_direct_kernel(device):
    case = Case((40, 5, 30), (2, 1, 2), (1, 1, 9), (17, 0, 0), (33, 1, 1), (0, 0, 0), 16, 16)
    x, w, y = tensors_of(case)
    text = program_of(case, DIRECT, x, w, y)
    assert lower(ucutlass.parse(program_of(case, "", x, w, y))).precision == "fp32"
    assert error(ucutlass.compile(text)(x.to(device), params={"w": w.to(device)}), y) < 1e-6
    with pytest.raises(ucutlass.ProgramError, match=r"(?s)im2col TMA cannot do.*fp32") as refusal:
        ucutlass.compile(program_of(case, PHASED, x, w, y))
    assert refusal.value.span.line == 6


def test_an_infinity_stays_in_its_own_group(device):
    case = draw_case(0, PHASED)._replace(groups=2, inputs=5)
    x, w, y = tensors_of(case)
    x[:, 5:] = math.inf
    result = ucutlass.compile(program_of(case, PHASED, x, w, y))(x.to(device), params={"w": w.to(device)})
    assert error(result[:, : case.outputs], y[:, : case.outputs]) < LIMITS[PHASED]


def launches_and_error(text, x):
    emulator = ucutlass.Emulator()
    kernel, params = (
        ucutlass.compile(text, emulator=emulator),
        {"w": torch.randn(24, 16, 3, 3), "b": torch.randn(24, 1, 1)},
    )
    kernel(x, params=params)
    before = emulator.counts.launches
    result = kernel(x, params=params)
    exact = F.gelu(F.conv2d(x.double(), params["w"].double(), padding=1) + params["b"])
    return emulator.counts.launches - before, error(result, exact) < LIMITS[PHASED]


@pytest.mark.wide
def test_channels_last_is_one_launch_and_channels_first_two():
    x = torch.randn(3, 16, 9, 11)
    last, for_first = x.to(memory_format=torch.channels_last), IN_TF32.replace(" channels_last", "")
    assert launches_and_error(IN_TF32, last) == (1, True)
    assert launches_and_error(for_first, x) == (2, True)
    assert launches_and_error(for_first, last) == (1, True)
    assert launches_and_error(IN_TF32, x)[1]


def test_a_strided_transposed_convolution_multiplies_no_inserted_zeros():
    case = Case((16, 16), (3, 3), (2, 2), (1, 1), (1, 1), (1, 1), 32, 64, transposed=True)
    x, w, y = tensors_of(case)
    emulator = ucutlass.Emulator()
    result = ucutlass.compile(program_of(case, PHASED, x, w, y), emulator=emulator)(x, params={"w": w})
    assert error(result, y) < LIMITS[PHASED]
    assert emulator.counts.wgmma_multiply_adds == x.numel() * 9 * 64


@pytest.mark.parametrize(
    "text", [IN_TF32, pytest.param(IN_BF16X3, marks=pytest.mark.wide)], ids=["tf32", "bf16x3"]
)
def test_kernels_neither_spill_nor_serialise_wgmma(text):
    assert not any(kernel.spill_bytes or kernel.serialized for kernel in ucutlass.compile(text).resources)


@pytest.mark.parametrize(
    ("shape", "words"),
    [((2, 8, 9, 9), "x has shape"), ((2, 16, 9), "x has shape"), ((2, 16, 0, 9), "H|sizes")],
)
def test_an_input_that_does_not_fit_is_refused(device, shape, words):
    params = {
        "w": torch.randn(24, 16, 5, 3, device=device)[:, :, :3],
        "b": torch.randn(24, 1, 1, device=device),
    }
    text = IN_TF32.replace(
        "H, W] channels_last = conv(x, w).padding(1)", "P=30, Q=30] channels_last = conv(x, w)"
    )
    with pytest.raises(ucutlass.InputError, match=words):
        ucutlass.compile(text)(torch.randn(shape, device=device), params=params)
