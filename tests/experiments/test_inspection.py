"""Each check of the inspection holds for a good kernel, and catches a planted fault."""

import csv
import shutil
from dataclasses import replace

import pytest

from experiments import coverage
from experiments.inspection import tensor_cores
from experiments.inspection.__main__ import main
from experiments.inspection.checks import Traffic, findings
from experiments.inspection.figures import launches_of, slow_instructions
from kernelbench_tasks.tasks import task_path
from ucutlass import parse
from ucutlass.compiler.lowering import headers, lower
from ucutlass.compiler.targets import for_gpu
from ucutlass.gpus import GPUS

pytestmark = pytest.mark.kernel

GPU = GPUS["h100-sxm"]
BYTES = 2 * 4 * 8192 * 8192
SIGNATURE = "ucutlass 1 input x: f32[M=8192, N=8192] "
COLUMNS = SIGNATURE + "y = map(x).along(0) >> sum(it) return y"
TRANSPOSED = SIGNATURE + "t: f32[N, M] = aten.t(x) y: f32[N, M] = map(t) >> relu(it) return y"


def inspected(text, planned=BYTES, **changes):
    """The checks that are missed with no explanation."""
    lowered = lower(parse(text))
    launches, by_torch = launches_of(lowered, GPU)
    launches = [replace(launch, **changes) for launch in launches]
    found = findings(lowered, launches, by_torch, Traffic(planned, BYTES, BYTES), GPU)
    return [finding.check for finding in found if not (finding.holds or finding.reason)]


@pytest.mark.parametrize("text", [COLUMNS, TRANSPOSED], ids=["columns", "transposed"])
def test_default_kernels_move_whole_vectors_without_a_conflict(text):
    ((launch,), by_torch) = launches_of(lower(parse(text)), GPU)
    assert launch.vector_share > 0.99 and launch.conflict_share == 0 and not by_torch
    assert inspected(text) == []


@pytest.mark.wide
@pytest.mark.parametrize(
    ("statements", "missed"),
    [
        ("y = map(x).with_vector(2) >> it * 2", "16-byte accesses"),
        (
            "rows: f32[128, L=524288] = aten.view(x, [128, -1]) y = map(rows).with_split(1) >> sum(it)",
            "fills the card",
        ),
        ("y = map(x) >> pow(it, 1.7)", "slow instruction"),
        ("h = map(x) >> it * 2 y = map(h) >> it * 2", "intermediate"),
    ],
)
def test_a_poor_program_is_caught(statements, missed, monkeypatch):
    monkeypatch.setattr("experiments.inspection.sampling.SAMPLE_BLOCKS", 1)
    (check,) = inspected(f"{SIGNATURE}{statements} return y")
    assert missed in check


def test_a_planted_bank_conflict_is_caught(monkeypatch):
    shared = headers()["map.cuh"].replace(
        "shared[kWords][kWarps][kRows]", "shared[kWords][kWarps][2 * kRows]"
    )
    planted = headers() | {"map.cuh": shared.replace("][slot]", "][2 * slot]")}
    monkeypatch.setattr("experiments.inspection.figures.headers", lambda: planted)
    assert inspected(COLUMNS) == ["memory-bound: no bank conflict"]


def test_a_spill_and_traffic_without_a_cause_are_caught():
    ((launch,), _) = launches_of(lower(parse(TRANSPOSED)), GPU)
    missed = inspected(TRANSPOSED, 2 * BYTES, resources=replace(launch.resources, spill_bytes=8))
    assert missed == ["no spill, stack frame or C7510", "moves no more than eager"]


def test_a_division_counts_in_the_mainloop_and_not_once_a_tile():
    ptx = (
        "$L_tile:\n{}\nwgmma.mma_async.sync;\n$L_k:\n{}\nwgmma.mma_async.sync;\n@%p "
        "bra $L_k;\n@%p bra.uni $L_tile;"
    )
    division = "div.s32 %r1, %r2, %r3;"
    assert slow_instructions("", ptx.format("", division)) == ("div.s32",)
    assert slow_instructions("", ptx.format(division, "div.s32 %r1, %r2, 8;")) == ()


@pytest.mark.wide
def test_the_command_writes_its_tables_from_a_sweep(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "level2").mkdir()
    shutil.copy(task_path("linear_bias_gelu"), tmp_path / "level2" / "1_Linear_GELU.py")
    page = tmp_path / "page.md"
    page.write_text(
        "".join(f"<!-- {name}: begin --><!-- {name}: end -->" for name in ("sweep", "inspection"))
    )
    flags = ["--out", str(tmp_path / "out"), "--page", str(page)]
    assert coverage.main([str(tmp_path), "--level", "2", "--jobs", "1", *flags]) == 0
    assert main(["--read", "--tables", str(tmp_path), *flags]) == 0
    split, gemm = csv.DictReader((tmp_path / "kernels.csv").read_text().splitlines())
    assert (split["vector_share"], split["wgmma_and_tma"], gemm["wgmma_and_tma"]) == (
        "1.0",
        "False",
        "True",
    )
    assert "| compute-bound: wgmma and TMA | 1 of 1 |" in page.read_text()


@pytest.mark.wide
def test_a_b200s_gemm_misses_if_it_runs_on_mma_sync_or_spills(monkeypatch):
    def inspect(options=""):
        text = f"ucutlass 1 input x: bf16[M=4096, K=4096] param w: bf16[N=4096, K] y = gemm(x, w.T){options}"
        (found,) = tensor_cores.products(
            lower(for_gpu(parse(f"{text} return y"), GPUS["b200"])), GPUS["b200"]
        )
        return found.mma, found.has_tma, found.verdict

    assert inspect() == ("tcgen05.mma", True, "holds")
    assert inspect(".with_schedule(swapped)")[::2] == ("mma.sync", "MISSES")
    call = "finish(tile, totals);"
    on_stack = f"volatile int x[64]; x[tile.index % 64] = 1; totals[0] += x[threadIdx.x % 64]; {call}"
    planted = headers() | {"sm100_mainloop.cuh": headers()["sm100_mainloop.cuh"].replace(call, on_stack)}
    monkeypatch.setattr(tensor_cores, "headers", lambda: planted)
    assert inspect() == ("tcgen05.mma", True, "MISSES")
