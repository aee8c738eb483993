"""Models that dequantise their operands, as libraries spell it, become one GEMM on the narrow codes."""

import pytest

from agent import ladder
from agent.planning import plan
from agent.settings import Settings
from agent.workload import Workload
from kernelbench_tasks.problem import load_problem
from ucutlass.language.kinds.gemm import GemmStage
from ucutlass.language.printer import format_program

BYTES = "w = torch.randint(256, (n, k // 2), dtype=torch.uint8)"
INT8 = "w = torch.randint(-127, 128, (n, k), dtype=torch.int8)"
FP8 = "w = torch.randn(n, k).to(torch.float8_e4m3fn)"
GROUPS = "s = torch.rand(n, k // 128, 1) / 256"
BLOCKS = "s = torch.rand(n // 128, k // 128) / 64"
GROUPED = "F.linear(x, ({}).flatten(1))"
NIBBLES = "torch.stack(({}), -1).view(len(self.w), -1, 128).to(x.dtype)"
QUANTISED_X = """blocks = x.unflatten(1, (-1, 128)).float()
xs = blocks.abs().amax(-1, keepdim=True) / 448
xq = (blocks / xs).to(torch.float8_e4m3fn)
"""

# The buffers, the forward, and how B is then read: its bits, constant zero, tables and group.
WEIGHTS = {
    "low nibble first": (
        [BYTES, GROUPS],
        GROUPED.format(f"({NIBBLES.format('self.w & 15, self.w >> 4')} - 8) * self.s"),
        (4, 8, "scale", 128),
    ),
    "high nibble first, with an offset": (
        [BYTES, GROUPS, "b = torch.randn(n, k // 128, 1) / 64"],
        GROUPED.format(f"self.s * {NIBBLES.format('self.w // 16, self.w % 16')} + self.b"),
        (4, 0, "scale offset", 128),
    ),
    "signed nibbles": (
        [BYTES.replace("uint8)", "uint8).to(torch.int8)"), GROUPS],
        GROUPED.format(f"{NIBBLES.format('self.w << 4 >> 4, self.w >> 4')} / (1 + self.s)"),
        (4, 0, "scale", 128),
    ),
    "halves of a row, with zero points": (
        [BYTES, "s = torch.rand(n, k // 64) / 256", "z = torch.randint(16, (n, k // 64), dtype=torch.uint8)"],
        """q = torch.cat((self.w & 15, self.w >> 4), 1).to(x.dtype)
        return x @ ((q - self.z.repeat_interleave(64, 1)) * self.s.repeat_interleave(64, 1)).T""",
        (4, 0, "scale zero", 64),
    ),
    "eight codes to a word, along K": (
        [
            "w = torch.randint(2**31, (k // 8, n), dtype=torch.int32)",
            "z = torch.randint(15, (k // 128, 1, n), dtype=torch.int32)",
            "s = torch.rand(k // 128, 1, n) / 256",
        ],
        """shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)[:, None]
        q = ((self.w[:, None] >> shifts) & 15).reshape(-1, 128, self.w.shape[1])
        return x @ (self.s * (q - (self.z + 1))).flatten(0, 1)""",
        (4, 0, "scale zero", 128),
    ),
    "groups as rows, with a fractional zero": (
        ["w = torch.randint(256, (n, k), dtype=torch.uint8)", "s = torch.rand(n * k // 32, 1) / 4096"],
        "F.linear(x, ((self.w.view(-1, 32).float() - 127.5) * self.s).to(x.dtype).view(self.w.shape))",
        (8, 0, "scale zero", 32),
    ),
    "a scale for each channel, before": (
        [INT8, "s = torch.rand(n, 1) / 4096"],
        "F.linear(x, self.w.to(x.dtype) * self.s, self.fc.bias)",
        (8, 0, "", 0),
    ),
    "a zero for each channel, and a number": (
        [INT8, "z = torch.randn(n, 1)"],
        "F.linear(x, (self.z - self.w) / 1024)",
        (8, 0, "scale offset", 0),
    ),
    "torch's own op": (
        [INT8, "s = torch.rand(n) / 4096"],
        "torch._weight_int8pack_mm(x, self.w, self.s)",
        (8, 0, "", 0),
    ),
    "fp8 with one scale": ([FP8, "s = torch.rand(())"], "x @ (self.w.to(x.dtype) * self.s).T", (8, 0, "", 0)),
    "fp8 in square blocks": (
        [FP8, BLOCKS],
        """blocks = self.w.view(len(self.s), 128, -1, 128).to(x.dtype) * self.s[:, None, :, None]
        return F.linear(x, blocks.view(self.w.shape))""",
        (8, 0, "scale", 128),
    ),
    "gate and up": (
        [BYTES, GROUPS, BYTES.replace("w =", "w2 ="), GROUPS.replace("s =", "s2 =")],
        """def project(w, s):
            q = torch.stack((w & 15, w >> 4), -1).view(len(w), -1, 128)
            return F.linear(x, ((q.to(x.dtype) - 8) * s).flatten(1))
        return F.silu(project(self.w, self.s)) * project(self.w2, self.s2)""",
        (4, 8, "scale", 128),
    ),
    "gate and up, for each channel": (
        [INT8, "s = torch.rand(n, 1) / 4096", INT8.replace("w =", "w2 ="), "s2 = torch.rand(n, 1) / 4096"],
        "F.silu(F.linear(x, self.w * self.s)) * F.linear(x, self.w2 * self.s2)",
        (8, 0, "", 0),
    ),
}

# The buffers, the forward, and the precision and the group of the product.
PRODUCTS = {
    "integers, kept": ([INT8], "torch._int_mm((x * 16).to(torch.int8), self.w.T)", "int8", 0),
    "integers, corrected as integers": (
        [INT8, "sums = torch.randint(999, (n,), dtype=torch.int32)"],
        "(torch._int_mm((x * 16).to(torch.int8), self.w.T) // 2 - 3 * self.sums) / 4096",
        "int8",
        0,
    ),
    "integers as floats": (
        [INT8, "s = torch.rand(n, 1) / 4096"],
        "F.linear((x * 16).round().to(torch.int8).float() / 16, self.w * self.s.float())",
        "int8",
        0,
    ),
    "fp8 blocks": (
        [FP8, BLOCKS],
        QUANTISED_X
        + "return torch._scaled_mm(xq.flatten(1), self.w.T, xs[..., 0], self.s.T.float(), out_dtype=x.dtype)",
        "fp8",
        128,
    ),
    "fp8 blocks as halves": (
        [FP8, BLOCKS],
        QUANTISED_X
        + """scales = self.s.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return F.linear((xq.float() * xs).flatten(1).to(x.dtype), self.w.to(x.dtype) * scales)""",
        "fp8",
        128,
    ),
}


@pytest.fixture
def planned(write_problem):
    """Gives the plan and its only GEMM, once it has been found to compute what the model does."""

    def planned(buffers, forward, rows=16, **options):
        lines = (
            f"self.register_buffer({name!r}, {value})" for name, value in (b.split(" = ") for b in buffers)
        )
        # `dtype` would widen the buffers of fp8 too.
        halves = "self._apply(lambda each: each.bfloat16() if each.dtype == torch.float32 else each)"
        init = "\n".join(["k, n = in_features, out_features", *lines, halves])
        forward = forward.replace("\n        ", "\n") if "return" in forward else f"return {forward}"
        options = {"inputs": "torch.randn(M, K).bfloat16()"} | options
        path = write_problem(forward, init, sizes=(rows, 1024, 1536), **options)
        workload = Workload(load_problem(path), Settings("h100-sxm"))
        lowered = plan(workload)
        assert ladder.check(format_program(lowered.program), workload, until="equivalent").failure is None
        (gemm,) = lowered.typed.of_kind(GemmStage).values()
        return lowered, gemm

    return planned


@pytest.mark.wide
@pytest.mark.parametrize("name", WEIGHTS)
def test_dequantised_weights_are_one_launch_on_their_codes(planned, name):
    buffers, forward, expected = WEIGHTS[name]
    lowered, gemm = planned(buffers, forward)
    codes = gemm.codes[1]
    assert (codes.bits, codes.zero, " ".join(dict(codes.tables)), codes.group) == expected
    assert (lowered.launches, lowered.typed.torch_ops) == (1, ())


@pytest.mark.wide
@pytest.mark.parametrize("rows", [1, 4096])
@pytest.mark.parametrize("name", ["low nibble first", "signed nibbles"])
def test_nibbles_in_the_kernels_order_are_read_where_they_lie_at_any_number_of_rows(planned, name, rows):
    lowered, gemm = planned(*WEIGHTS[name][:2], rows)
    assert lowered.typed.roots.get(gemm.node.b.name, gemm.node.b.name) == "w" and gemm.codes[1].bits == 4


def test_nibbles_that_are_an_input_are_read_where_they_lie(planned):
    forward = WEIGHTS["low nibble first"][1].replace("self.w", "w")
    inputs = "torch.randn(M, K).bfloat16(), torch.randint(256, (N, K // 2), dtype=torch.uint8)"
    lowered, gemm = planned([GROUPS], forward, inputs=inputs, arguments="x, w")
    assert (gemm.node.b.name, lowered.launches) == ("w", 1)


@pytest.mark.parametrize(
    "weights",
    [
        "self.w.to(x.dtype).tanh()",
        "self.w * self.t",
        "(self.w.view(len(self.w), -1, 8) * self.t.view(-1, 8)[:, :1]).flatten(1)",
        "(self.w.int() * 3).to(x.dtype) / 65536",
    ],
    ids=["not affine", "a scale for each k", "short groups", "more than a byte"],
)
def test_what_the_kernel_cannot_expand_is_computed_first(planned, weights):
    _, gemm = planned([INT8, "t = torch.rand(k) / 4096"], f"F.linear(x, {weights})")
    assert gemm.codes == (None, None)


def test_a_difference_that_wraps_in_its_byte_is_no_zero_point(planned):
    wrapped = "(torch.stack((self.w & 15, self.w >> 4), -1).flatten(1) - 8)"
    _, gemm = planned([BYTES], f"F.linear(x, {wrapped}.to(x.dtype) / 4096)")
    assert (gemm.codes[1].bits, gemm.codes[1].zero) == (8, 0)


@pytest.mark.wide
@pytest.mark.parametrize("name", PRODUCTS)
def test_two_narrow_operands_are_multiplied_as_they_are(planned, name):
    buffers, forward, precision, group = PRODUCTS[name]
    lowered, gemm = planned(buffers, forward, 512)
    assert (gemm.precision, [codes.group if codes else 0 for codes in gemm.codes]) == (precision, [group] * 2)
    assert (lowered.launches, lowered.typed.torch_ops) == (2 + ("corrected" in name), ())


def test_scales_in_square_blocks_that_are_no_weight_are_repeated_by_a_kernel(write_problem):
    forward = """blocks = w.view(len(s), 128, -1, 128).to(x.dtype) * s[:, None, :, None]
return F.linear(x, blocks.view(w.shape))"""
    inputs = "torch.randn(M, K).bfloat16(), torch.randn(N, K).to(torch.float8_e4m3fn), "
    inputs += "torch.rand(N // 128, K // 128).bfloat16() / 64"
    path = write_problem(forward, inputs=inputs, arguments="x, w, s", sizes=(8, 512, 384))
    workload = Workload(load_problem(path))
    lowered = plan(workload)
    text = format_program(lowered.program)
    assert "// 128" in text and lowered.typed.torch_ops == (), text
    assert ladder.check(text, workload, "equivalent").ok
