"""The B200's attention, on the emulator. `pytest --card b200` runs test_attention.py on it too."""

import math
import re
import shutil

import pytest
import torch

import ucutlass
from ucutlass.compiler.lowering import headers, lower
from ucutlass.compiler.targets import for_gpu
from ucutlass.emulator import EmulationError
from ucutlass.gpus import GPUS
from ucutlass.language import ir
from ucutlass.language.printer import format_program
from ucutlass.reference.interpreter import simulate
from ucutlass.runtime import executor
from ucutlass.runtime.toolchain import build_all
from ucutlass.tuning.tuner import candidates

B200 = GPUS["b200"]
KEY, QUERY = "position(it, -1)", "position(it, -2)"
# The steps, and the weights that they give from the scores, the bias, and each key's distance past its query.
STEPS = {
    "causal": (
        f"softmax(where(le({KEY}, {QUERY}), it / 8, -inf))",
        lambda s, bias, past: (s / 8).masked_fill(past > 0, -math.inf).softmax(-1),
    ),
    "window": (
        f"softmax(where(le(abs({KEY} - {QUERY}), 150), 5 * tanh(it / 20), -inf))",
        lambda s, bias, past: (5 * (s / 20).tanh()).masked_fill(past.abs() > 150, -math.inf).softmax(-1),
    ),
    "bias": ("softmax(it / 8 + bias)", lambda s, bias, past: (s / 8 + bias).softmax(-1)),
    "relu": ("tril(relu(it))", lambda s, bias, past: s.relu().tril()),
}
LIMITS = {"bf16": 3e-3, "f16": 4e-4, "f32": 2e-5}


def lowered(dtype="bf16", e=64, v=64, steps="causal", options="", queries=4096):
    text = f"""ucutlass 1 input q: {dtype}[B=4, H=16, T={queries}, E={e}] input k: {dtype}[B, G=8, S=4096, E]
input v: {dtype}[B, G, S, V={v}] input bias: f32[T, S]
y: f32[B, H, T, V] = attention(q, k, v){options} >> {STEPS[steps][0]} return y"""
    return lower(for_gpu(ucutlass.parse(text), B200))


def emulated(program):
    return ucutlass.compile(program.program, emulator=ucutlass.Emulator(gpu="b200"))


def error(kernel, dtype="bf16", steps="causal", t=200, s=430, e=64, v=64):
    """Two heads of queries share one of keys."""
    torch.manual_seed(0)
    shapes = ((1, 2, t, e), (1, 1, s, e), (1, 1, s, v))
    q, k, values = (torch.randn(shape).to(getattr(torch, ir.DTYPES[dtype].torch)) for shape in shapes)
    bias, past = torch.randn(t, s), torch.arange(s) - torch.arange(t)[:, None]
    exact = STEPS[steps][1](q.double() @ k.double().mT, bias, past) @ values.double()
    return ((kernel(q, k, values, bias) - exact).norm() / exact.norm()).item()


def test_it_runs_on_tcgen05_and_tma_without_a_spill_and_agrees_with_pytorch():
    program = lowered()
    (folder,) = build_all(list(program.builds.values()), headers())
    ptx, kernel = (folder / "kernel.ptx").read_text(), emulated(program)
    assert "tcgen05.mma" in ptx and "cp.async.bulk.tensor" in ptx and "mma.sync" not in ptx
    assert [(each.spill_bytes, each.stack_bytes) for each in kernel.resources] == [(0, 0)]
    assert error(kernel, t=430) < LIMITS["bf16"] and error(kernel, t=5, s=3, e=8, v=3) < LIMITS["bf16"]


@pytest.mark.wide
@pytest.mark.parametrize(
    ("dtype", "e", "v", "steps", "options"),
    [
        ("bf16", 256, 256, "causal", ""),
        ("bf16", 192, 128, "causal", ""),
        ("bf16", 128, 128, "bias", ""),
        ("f16", 16, 16, "window", ""),
        ("f16", 96, 96, "relu", ".with_tile(256, 96, 96).with_split(2)"),
        ("f16", 64, 160, "window", ".with_tile(128, 128, 64).with_stages(3).with_split(3)"),
        ("f32", 64, 64, "causal", ""),
        ("f32", 128, 128, "causal", ""),
        ("f32", 256, 128, "causal", ""),
        ("f32", 32, 96, "relu", ".with_tile(256, 32, 32).with_split(5)"),
    ],
)
def test_tiles_of_every_form_agree_with_pytorch(dtype, e, v, steps, options):
    program = lowered(dtype, e, v, steps, options)
    kernel = emulated(program)
    assert program.configs["y"].on_tcgen05 and not any(each.spill_bytes for each in kernel.resources)
    assert error(kernel, dtype, steps, 430, 430, e, v) < LIMITS[dtype]
    assert error(kernel, dtype, steps, 5, 3, 8, 3) < LIMITS[dtype]


@pytest.mark.wide
@pytest.mark.parametrize(
    ("pattern", "planted"),
    [(r"tcgen05\.wait::st[^;]*;", ""), (r"fence\.proxy\.async[^;]*;", "")],
    ids=["weights that are not awaited", "queries that are not fenced"],
)
def test_a_race_that_is_planted_in_the_kernel_is_reported(pattern, planted, tmp_path, monkeypatch):
    (folder,) = build_all(list(lowered().builds.values()), headers())
    faulty = shutil.copytree(folder, tmp_path / "faulty", ignore=shutil.ignore_patterns("emulated-*"))
    for machine in folder.parent.glob("emulator-*.o"):
        shutil.copy(machine, tmp_path)
    ptx = faulty / "kernel.ptx"
    ptx.write_text(re.sub(pattern, planted, ptx.read_text()))
    monkeypatch.setattr(executor, "build_all", lambda *_: [faulty])
    with pytest.raises(EmulationError) as caught:
        error(emulated(lowered()))
    assert caught.value.kind == "race"


@pytest.mark.wide
def test_long_sums_have_the_bias_that_the_simulation_predicts():
    """The operands are small integers over powers of two, so only the sums are rounded."""
    text = """ucutlass 1 input q: f16[T=4096, E=16] input k: f16[S=8192, E] input v: f16[S, V=32]
        y: f32[T, V] = attention(q, k, v).with_tile(128, 128, 16).with_split(1) return y"""
    program = lower(for_gpu(ucutlass.parse(text), B200))
    torch.manual_seed(0)
    inputs = [
        torch.randint(12, (8, 16)).half(),
        torch.randint(12, (8192, 16)).half(),
        torch.rand(8192, 32).half(),
    ]
    q, k, v = (x.double() for x in inputs)
    found, predicted = (
        (result / (q @ k.T @ v) - 1).mean().item()
        for result in (emulated(program)(*inputs), simulate(program, inputs, {})[0])
    )
    assert found == pytest.approx(predicted, rel=0.1) and found < -1e-6


@pytest.mark.parametrize(
    ("changes", "is_native"),
    [
        ({"queries": 17}, True),
        ({"dtype": "f32", "e": 256, "v": 128, "steps": "bias"}, True),
        ({"queries": 16}, False),
        ({"dtype": "f32", "v": 144}, False),
        ({"dtype": "f32", "options": ".with_precision(fp32)"}, False),
        ({"options": ".with_tile(64, 64, 64)"}, False),
        ({"options": ".with_tile(128, 16, 64)"}, False),
    ],
    ids=str,
)
def test_what_it_does_not_take_runs_on_mma_sync(changes, is_native):
    template = lowered(**changes).stages["y"].template
    assert type(template).__name__ == ("Sm100Attention" if is_native else "WarpAttention")


def test_every_candidate_can_be_spelled_out_and_read_back():
    programs = list(candidates(lowered(), B200))
    assert {program.stages[0].options.tile[0] for program in programs} == {128, 256}
    for program in programs:
        assert lower(for_gpu(ucutlass.parse(format_program(program)), B200)).configs["y"].options == (
            program.stages[0].options
        )


@pytest.mark.parametrize(
    ("changes", "options", "message", "hint"),
    [
        ({}, ".with_tile(192, 128, 64)", "no tile of 192 rows", "128 or 256 rows"),
        ({}, ".with_tile(128, 48, 64)", "48 keys", "32, 64, 96 or 128 keys"),
        ({"v": 160}, ".with_tile(256, 128, 64)", "576 columns of tensor memory", "128 rows, or fewer keys$"),
        ({"v": 256}, ".with_tile(256, 32, 64)", "576 columns of tensor memory", "128 rows$"),
        ({"steps": "bias"}, ".with_tile(128, 128, 64)", "registers", "fewer keys"),
        ({"dtype": "f32", "v": 128}, ".with_tile(256, 32, 64)", "registers", "128 rows"),
        ({}, ".with_stages(7).with_tile(256, 128, 64)", "shared memory", "2 to 6 stages"),
        ({}, ".with_split(0)", "0 blocks", "1 to 256"),
    ],
)
def test_an_option_that_does_not_fit_is_a_located_error(changes, options, message, hint):
    with pytest.raises(ucutlass.ProgramError, match=message) as refusal:
        lowered(**changes, options=options)
    assert re.search(hint, refusal.value.hint)
    assert (refusal.value.span.line, refusal.value.span.column) == (3, 40)
