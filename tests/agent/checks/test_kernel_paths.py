"""The emulator's sizes take every path of the full-size run, and one program serves both."""

import pytest

from agent import ladder
from agent.checks import sizing
from agent.checks.uniform import all_sizes
from agent.ladder import emulate_alone
from agent.planning import plan
from agent.settings import Settings
from agent.workload import Workload
from kernelbench_tasks.problem import load_problem
from ucutlass.compiler.lowering import headers, lower
from ucutlass.compiler.targets import for_gpu
from ucutlass.gpus import find_gpu
from ucutlass.language.parser import parse
from ucutlass.language.printer import format_program

CONV = "input x: f32[B=64, C=1024, H=56, W=56] param w: f32[N=256, C, 1, 1] "
CONV += "y: f32[B, N, P=56, Q=56] = conv(x, w).with_algorithm(im2col)"
GEMM = "input x: f32[M=256, K=65536] param w: f32[N=256, K] y = gemm(x, w.T)"
POOL = "input x: f32[B=64, C=64, H=512, W=512] y: f32[B, C, P=510, Q=510] = map(x).window(3, 3).stride(1)"


def sizes_and_config(statements, gpu="h100-sxm"):
    lowered = lower(for_gpu(parse(f"ucutlass 1 {statements} return y"), find_gpu(gpu)))
    needed = sizing.paths_of(lowered, all_sizes(lowered, dict(lowered.program.dims)))
    return sizing.sizes_for(lowered, needed), lowered.configs["y"]


@pytest.mark.parametrize("gpu", ["h100-sxm", "a100-sxm"])
def test_a_wide_convolution_wraps_around_its_pipeline_on_several_tiles(gpu):
    sizes, config = sizes_and_config(CONV, gpu)
    assert config.stages * config.k_per_tile < sizes["C"] < 1024
    assert sizes["N"] > config.tile[1] and config.tile[0] < sizes["B"] * sizes["P"] * sizes["Q"] < 4096


def test_a_long_gemm_is_cut_by_stream_k_and_promoted_twice():
    sizes, config = sizes_and_config(GEMM + ".with_promotion(2048)")
    assert config.scheduler == "stream_k" and 2 * 2048 + config.k_per_tile < sizes["K"] < 5000


def test_each_part_of_a_split_row_loops():
    sizes, scheduled = sizes_and_config("input x: f32[M=8, N=4000000] y = map(x).with_split(16) >> sum(it)")
    config = scheduled.config
    assert 16 * config.lanes * config.vector * config.unroll < sizes["N"] < 100_000


def test_a_pooled_plane_does_not_fit_in_one_box():
    sizes, _ = sizes_and_config(POOL + " >> amax(it)")
    assert 11 * 1024 < sizes["H"] * sizes["W"] < 20_000


def plant(monkeypatch, header, old, new):
    assert headers()[header].count(old) == 1
    monkeypatch.setitem(headers(), header, headers()[header].replace(old, new))


@pytest.mark.wide
@pytest.mark.kernel
def test_a_fault_in_a_convolutions_second_pass_over_channels_is_found(write_problem, monkeypatch):
    init, inputs = "self.conv = nn.Conv2d(in_features, out_features, 1)", "torch.rand(M, K, 14, 14)"
    problem = load_problem(write_problem("return self.conv(x)", init, inputs, sizes=(32, 1024, 256)))
    workload = Workload(problem, Settings(precision="fp32"))
    text = format_program(plan(workload).program).replace("(fp32)", "(fp32).with_algorithm(direct)")
    plant(monkeypatch, "direct_conv.cuh", "first_output + n : start + c)", "first_output + n : c)")
    assert "relative error" in ladder.check(text, workload, "emulate").failure.message
    # The same kernel passes where its loop does not repeat.
    monkeypatch.setattr(sizing, "paths_of", lambda *_: [])
    assert ladder.check(text, workload, "emulate").verified


@pytest.mark.kernel
@pytest.mark.wide
@pytest.mark.parametrize("layers", [0, 4])
def test_a_fault_that_the_problems_constants_do_not_reach_is_found_or_named(
    write_problem, monkeypatch, layers
):
    # Two constants set the row's length, so neither follows a request for it.
    forward = "h = x.sum(1)\n" + "h = h + h.cumsum(0).flip(0).cumsum(0).flip(0) / 512\n" * layers + "return h"
    path = write_problem(forward, inputs="torch.rand(M, K * N)", sizes=(64, 1024, 1000))
    workload = Workload(load_problem(path))
    assert (len(workload.regions) > 1) == bool(layers)
    text = format_program(plan(workload).program)
    plant(
        monkeypatch, "map.cuh", "first += Config::kUnroll * kLanes", "first += 2 * Config::kUnroll * kLanes"
    )
    assert "relative error" in ladder.check(text, workload, "emulate").failure.message
    monkeypatch.setattr(emulate_alone, "MOST_FURTHER_RUNS", 0)
    assert "a second iteration within a part" in ladder.check(text, workload, "emulate").warnings[-1]


@pytest.mark.parametrize(
    ("forward", "inputs"),
    [
        ("x.view(len(x), 16, -1).softmax(-1)", "torch.rand(M, 16 * K)"),
        ("x.view(len(x), N, -1).softmax(-1)", "torch.rand(M, N * K)"),
        ("x[:, :N].softmax(-1)", "torch.rand(M, K)"),
    ],
)
def test_a_size_that_no_tensor_shows_does_not_shrink_by_itself(write_problem, forward, inputs):
    path = write_problem(f"return {forward}", "del self.fc", inputs, sizes=(1024, 4096, 1000))
    workload = Workload(load_problem(path))
    assert ladder.check(format_program(workload.draft), workload, "equivalent").failure is None
    assert workload.small.inputs("meta")[0].numel() < 2**22
