"""Models that multiply MXFP8 or NVFP4 operands, as libraries spell it, become one block-scaled GEMM."""

import pytest

from agent import ladder
from agent.planning import plan
from agent.settings import Settings
from agent.workload import Workload
from kernelbench_tasks.problem import load_problem
from ucutlass.gpus import GPUS
from ucutlass.language.kinds.gemm import GemmStage
from ucutlass.language.printer import format_program

pytestmark = pytest.mark.wide
FP8 = "torch.randn({}, K).to(torch.float8_e4m3fn)"
BYTES = "torch.randint(256, ({}, K // 2), dtype=torch.uint8)"
PAIRS = f"{BYTES}.view(torch.float4_e2m1fn_x2)"
POWERS = "(torch.rand({}, K // 32) / 4 + 0.05).to(torch.float8_e8m0fnu)"
EXPONENTS = "torch.randint(122, 126, ({}, K // 32), dtype=torch.uint8)"
SCALES = "(torch.rand({}, K // 16) / 8).to(torch.float8_e4m3fn)"
E2M1 = "0, 0.5, 1, 1.5, 2, 3, 4, 6"
TABLE = f"table = torch.tensor([{E2M1}, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], device=x.device)\n"
LINEAR = "\nreturn F.relu(F.linear(value(x, xs), value(self.w, self.ws))).bfloat16()"
MX = "def value(q, s): return (q.float().unflatten(1, (-1, 32)) * s.float()[..., None]).flatten(1).bfloat16()"
SWIZZLE = """def swizzled(s):
    atoms = s.view(len(s) // 128, 128, -1, 4).permute(0, 2, 1, 3)
    return atoms.reshape(-1, 4, 32, 4).transpose(1, 2).flatten()
"""
SCALED_MM = "return torch._scaled_mm(x, self.w.T, {}, out_dtype=torch.bfloat16) * 2"

# The codes, the scales, the forward, and then the mode and the launches of a call.
MODELS = {
    "mxfp8": (FP8, POWERS, MX + LINEAR, "mxfp8", 2),
    "mxfp8 with exponents in bytes": (
        FP8,
        EXPONENTS,
        "def value(q, s): return q.float() * torch.exp2(s.float() - 127).repeat_interleave(32, 1)" + LINEAR,
        "mxfp8",
        2,
    ),
    "mxfp8 with bytes that are viewed": (
        FP8,
        EXPONENTS,
        MX.replace("s.float", "s.view(torch.float8_e8m0fnu).float") + LINEAR,
        "mxfp8",
        2,
    ),
    "mxfp8 that is quantised in forward": (
        FP8,
        POWERS,
        f"""{MX}
blocks = x.float().tanh().unflatten(1, (-1, 32))
xs = (blocks.abs().amax(-1) / 256).to(torch.float8_e8m0fnu)
x = (blocks / xs.float()[..., None]).flatten(1).to(torch.float8_e4m3fn){LINEAR}""",
        "mxfp8",
        3,
    ),
    "nvfp4 by a table": (
        BYTES,
        SCALES,
        TABLE
        + """def value(q, s):
    codes = torch.stack((q & 15, q >> 4), -1).flatten(1).long()
    return (table[codes].unflatten(1, (-1, 16)) * (s.float() / 3)[..., None]).flatten(1)"""
        + LINEAR,
        "nvfp4",
        3,
    ),
    "mxfp8 with a factor that has the axes of the blocks": (
        FP8,
        POWERS,
        MX.replace("[..., None]", "[..., None].mul(self.factor)") + LINEAR,
        "mxfp8",
        2,
    ),
    "nvfp4 by sizes and signs": (
        BYTES,
        SCALES,
        f"""def value(q, s):
    sizes = torch.tensor([{E2M1}], device=x.device)
    def half(c): return sizes[(c & 7).long()] * torch.where(c >= 8, -1.0, 1.0)
    halves = torch.stack((half(q & 15), half(q >> 4)), -1)
    return halves.flatten(1) * s.float().repeat_interleave(16, 1){LINEAR}""",
        "nvfp4",
        3,
    ),
    "_scaled_mm in nvfp4": (
        PAIRS,
        SCALES,
        SWIZZLE + SCALED_MM.format("swizzled(xs), swizzled(self.ws)"),
        "nvfp4",
        2,
    ),
    "_scaled_mm in mxfp8, on swizzled scales": (
        FP8,
        f"{POWERS}.flatten()",
        SCALED_MM.format("xs, self.ws"),
        "mxfp8",
        3,
    ),
}


@pytest.fixture
def checked(write_problem):
    """Gives the plan for a B200 and its only GEMM, once it has passed the checks."""

    def checked(codes, scales, forward, until="equivalent"):
        buffers = (
            f"self.register_buffer({name!r}, {x.format('N')})" for name, x in (("w", codes), ("ws", scales))
        )
        init = "\n".join([*buffers, "self.register_buffer('factor', torch.full((1, 1, 1), 0.75))"])
        inputs = f"{codes.format('M')}, {scales.format('M')}"
        path = write_problem(forward, init, sizes=(4096, 8192, 3072), inputs=inputs, arguments="x, xs")
        workload = Workload(load_problem(path), Settings("b200"))
        lowered = plan(workload)
        assert ladder.check(format_program(lowered.program), workload, until=until).failure is None
        (gemm,) = lowered.typed.of_kind(GemmStage).values()
        return lowered, gemm, workload

    return checked


@pytest.mark.parametrize("name", MODELS)
def test_two_block_scaled_operands_are_multiplied_as_they_are(checked, name):
    *model, precision, launches = MODELS[name]
    lowered, gemm, workload = checked(*model)
    assert (gemm.precision, lowered.launches, lowered.typed.torch_ops) == (precision, launches, ())
    # These products are bound by the tensor cores, which take 4 bits at twice the rate of 8.
    peak = GPUS["b200"].peaks["fp16"] * (4 if precision == "nvfp4" else 2)
    assert workload.bound(precision).sol_ms == pytest.approx(2e3 * 4096 * 3072 * 8192 / peak, rel=0.01)


@pytest.mark.parametrize(
    "name", ["mxfp8 that is quantised in forward", "nvfp4 by a table", "_scaled_mm in nvfp4"]
)
def test_the_planned_kernels_compute_the_model(checked, name):
    checked(*MODELS[name][:3], until="emulate")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("nvfp4 by a table", "1.5, 2, 3", "1.5, 2, 2.5"), ("mxfp8 with exponents in bytes", "127", "126.5")],
    ids=["another table", "other powers"],
)
def test_what_only_resembles_a_format_is_not_taken_for_it(checked, name, old, new):
    codes, scales, forward, *_ = MODELS[name]
    assert not checked(codes, scales, forward.replace(old, new))[1].blocks
