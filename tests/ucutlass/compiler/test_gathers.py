"""GEMMs that read their rows through an index."""

import pytest
import torch
import torch.nn.functional as F

import ucutlass
from experiments.random_modules import agreed_plan
from ucutlass.compiler.lowering import lower
from ucutlass.compiler.targets import for_gpu
from ucutlass.gpus import find_gpu
from ucutlass.language.parser import parse
from ucutlass.language.printer import format_program
from ucutlass.transforms.options import with_configs

PICKED = """ucutlass 1
input i: i64[M={m}, 1]
input x: {dtype}[V=50000, K=1024]
param w: {dtype}[N={n}, K]
rows = map(x) >> x[where(lt(i, 0), i + to_i64(V), i), :]
y = gemm(rows, w.T){options} >> relu(it)
return y{more}"""

EXPERTS = """ucutlass 1
input order: i32[M=8192, 1]
input x: bf16[T=4096, K=2048]
input ends: i32[G=8]
param w: bf16[G, N=1024, K]
rows = map(x) >> x[order // 2, :]
y = gemm(rows, w.T, ends)
return y"""

EMBEDDED = """ucutlass 1
input tokens: i64[B=4, T=8, 1]
param table: f32[V=50000, K=1024]
param w: f32[N=1024, K]
rows = map(table) >> table[tokens, :]
y = gemm(rows, w.T).with_precision({precision})
return y"""


def picked(m=32, n=1024, dtype="bf16", options="", more=""):
    return PICKED.format(**locals())


def lowered_for(text, gpu="h100-sxm"):
    return lower(for_gpu(parse(text), find_gpu(gpu)))


WIDE = pytest.mark.wide


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("gpu", "planned", "options"),
    [
        ("h100-sxm", 8, ""),
        pytest.param("h100-sxm", 4096, ".with_schedule(swapped).with_tile(256, 64, 64)", marks=WIDE),
        pytest.param("h100-sxm", 64, ".with_schedule(swapped).with_tile(32, 64, 256)", marks=WIDE),
        pytest.param("a100-sxm", 4096, "", marks=WIDE),
        pytest.param("b200", 32, "", marks=WIDE),
    ],
)
def test_a_gemm_reads_the_rows_that_an_index_picks_and_no_others(gpu, planned, options):
    emulator = ucutlass.Emulator(gpu=gpu)
    kernel = ucutlass.compile(picked(planned, options=options), emulator=emulator)
    assert [each.spill_bytes for each in kernel.resources] == [0]
    x, w = torch.randn(1000, 200).bfloat16(), torch.randn(37, 200).bfloat16()
    for count in (1, 21, 21, 301):
        i, emulator.counts = torch.randint(-1000, 1000, (count, 1)), type(emulator.counts)()
        y, moved = kernel(i, x, params={"w": w}), emulator.counts.bytes_by_tensor
        torch.testing.assert_close(y, (x[i[:, 0]] @ w.T).relu(), rtol=2e-2, atol=2e-2)
        assert (emulator.counts.launches, emulator.counts.global_bytes_written) == (1, y.nbytes)
        # The other GEMM fills its last tile with the last row.
        assert moved["x"] == count * 400 or (gpu == "a100-sxm" and moved["x"] < (count + 256) * 400)
    for wrong in (1000, -1001, 2**40):
        i[-1] = wrong
        with pytest.raises(IndexError, match="index out of range in x"):
            kernel(i, x, params={"w": w})


@WIDE
@pytest.mark.kernel
def test_the_estimate_counts_the_bytes_that_a_gathering_gemm_moves():
    text, emulator = picked(24, 256).replace("50000", "99"), ucutlass.Emulator()
    x, w, i = torch.randn(99, 1024).bfloat16(), torch.randn(256, 1024).bfloat16(), torch.randint(99, (24, 1))
    ucutlass.compile(text, emulator=emulator)(i, x, params={"w": w})
    (only,), counts = lowered_for(text).scheduled, emulator.counts
    assert only.cost(find_gpu("h100-sxm")).l2_bytes == counts.global_bytes_read + counts.global_bytes_written


@WIDE
@pytest.mark.kernel
def test_a_grouped_gemm_gathers_its_tokens():
    emulator, order = ucutlass.Emulator(gpu="a100-sxm"), torch.randperm(202, dtype=torch.int32)
    x, w = torch.randn(101, 72).bfloat16(), torch.randn(4, 40, 72).bfloat16()
    ends = torch.tensor([30, 30, 171, 202], dtype=torch.int32)
    y = ucutlass.compile(EXPERTS, emulator=emulator)(order[:, None], x, ends, params={"w": w})
    groups = x[order // 2].tensor_split(ends[:-1].tolist())
    expected = torch.cat([rows @ each.T for rows, each in zip(groups, w, strict=True)])
    torch.testing.assert_close(y, expected, rtol=2e-2, atol=2e-2)
    assert (emulator.counts.launches, emulator.counts.global_bytes_written) == (1, y.nbytes)


@WIDE
@pytest.mark.kernel
@pytest.mark.parametrize(("precision", "launches"), [("tf32", 1), ("bf16x3", 2)])
def test_rows_that_must_be_packed_are_gathered_by_the_map_that_packs_them(precision, launches):
    emulator, tokens = ucutlass.Emulator(), torch.randint(50, (3, 7))
    params = {"table": torch.randn(50, 80), "w": torch.randn(33, 80)}
    kernel = ucutlass.compile(EMBEDDED.format(precision=precision), emulator=emulator)
    kernel(tokens[..., None], params=params)
    emulator.counts = type(emulator.counts)()
    y = kernel(tokens[..., None], params=params)
    torch.testing.assert_close(y, F.embedding(tokens, params["table"]) @ params["w"].T, rtol=0, atol=3e-2)
    assert emulator.counts.launches == launches and "rows" not in emulator.counts.bytes_by_tensor
    assert emulator.counts.global_bytes_written == y.nbytes + (launches - 1) * 21 * 80 * 4


@pytest.mark.parametrize(
    ("text", "gpu", "gathers"),
    [
        (picked(32), "h100-sxm", True),
        (picked(16384, 128), "h100-sxm", True),
        (picked(16384, 16384), "h100-sxm", False),
        (picked(16384, 16384), "a100-sxm", False),
        (picked(16384, 128, options=".with_tile(128, 128, 64)"), "h100-sxm", False),
        (picked(more=", rows"), "h100-sxm", False),
        (picked().replace("y =", "done = map(i) >> x[i, 0] := 0.0\ny ="), "h100-sxm", False),
        (EXPERTS, "a100-sxm", True),
    ],
    ids=[
        "few rows",
        "few columns",
        "TMA is faster",
        "many tiles would wait for the indices",
        "the options ask for TMA",
        "the rows are returned",
        "the table is overwritten",
        "experts",
    ],
)
def test_rows_are_gathered_where_that_is_right_and_estimated_to_be_faster(text, gpu, gathers):
    lowered = lowered_for(text, gpu)
    tuned = lower(with_configs(lowered.program, lowered.configs))
    assert ("rows" in lowered.absorbed, tuned.plan) == (gathers, lowered.plan)


@pytest.mark.parametrize("rows", ["x[i]", "x.index_select(0, i)", "F.embedding(i, x)", "x[i // 2]"])
def test_the_planner_writes_gathers_that_need_no_launch(rows):
    program = agreed_plan(f"{rows} @ weight(N, K).T", torch.bfloat16, x="MK", i="int64 B").program
    aligned = type(program)(**vars(program) | {"dims": tuple((d, 8 * n) for d, n in program.dims)})
    assert lower(aligned).launches == 1, format_program(program)
