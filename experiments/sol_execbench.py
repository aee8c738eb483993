"""Compares our bounds for a B200 with those that SOL-ExecBench publishes, on each problem's first workload.

python -m experiments.sol_execbench FOLDER

Each problem's folder needs a metadata.json with sol.per_workload[].sol_ms and baseline_latency_ms, beside its
definition. The exit status is 1 if a measured time is under our bound.
"""

import argparse
import collections
import json
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.export import ExportedProgram

from experiments.results import run_main
from kernelbench_tasks.loading.formats import DEFINITION
from kernelbench_tasks.problem import load_problem
from kernelbench_tasks.trace import trace
from sol.bound import after_algebra, bound_of_work
from sol.work import Work, count_work, matmuls, shares_used
from sol.work.rules import rule_for, share_written, written_bytes
from sol.work.values import Dataflow, dataflow
from ucutlass.errors import InputError, UcutlassError
from ucutlass.gpus import GPUS

CLOSE = 1.1
# Most published bounds are rounded to a tenth of a microsecond.
ROUNDING_MS = 5e-5
# Those of a B200 at 1.5 GHz in NVlabs/SOLAR, which computes the published bounds. The first is for 16 bits.
FLOPS_A_MS, BYTES_A_MS = 1.811e12, 7.667e9
# The published bounds of plain GEMMs and norms hold this too, and those of quantised problems do not.
FIXED_MS = 4e-4
QUANTIZED_BYTES = {torch.float4_e2m1fn_x2: 0.5, torch.float8_e4m3fn: 1.0, torch.float8_e5m2: 1.0}
UNEXPLAINED = "unexplained"


def _elements_moved(flow: Dataflow) -> float:
    """The elements behind our bytes, without bools."""
    used, total = shares_used(flow), 0.0
    for dtype in {value.tensors[0].dtype for value in flow.values} - {torch.bool}:
        own = Dataflow(
            *(tuple(v for v in each if v.tensors[0].dtype == dtype) for each in (flow.values, flow.outputs))
        )
        read = sum(value.bytes * used[value] for value in own.values if value.stored)
        total += (read + written_bytes(own, share_written)) / dtype.itemsize
    return total


def _flops_by_their_rules(flow: Dataflow) -> float:
    used, total = shares_used(flow), 0.0
    for value in (value for value in flow.values if value.kind == "op" and used[value]):
        flops: float = rule_for(value).flops(value).matrix
        if flops and matmuls.is_transposed(value):
            flops *= math.prod(value.shape[2:]) / math.prod(value.operands[0].shape[2:])
        is_paired = flops and value.operands[0].tensors[0].dtype == torch.float4_e2m1fn_x2
        total += 0 if value.op == "einsum" else flops / 2 if is_paired else flops
    return total


def _causes(flow: Dataflow, work: Work, published_ms: float) -> Iterator[tuple[str, bool]]:
    """Each cause, and whether it holds. A convention includes those before it."""
    types = {value.tensors[0].dtype for value in flow.values}
    width = min((QUANTIZED_BYTES[dtype] for dtype in types & QUANTIZED_BYTES.keys()), default=2.0)

    def theirs(flops: float, moved: float) -> float:
        return FIXED_MS * (width == 2) + max(flops * width / 2 / FLOPS_A_MS, moved / BYTES_A_MS)

    most = published_ms + ROUNDING_MS * (round(published_ms, 4) == published_ms)

    def is_close(ms: float) -> bool:
        return (2 * published_ms - most) / CLOSE <= ms <= most * CLOSE

    flops, moved, floor = work.matrix_flops, width * _elements_moved(flow), work.floor
    yield "the same", 1 / CLOSE <= bound_of_work(work, GPUS["b200"]).sol_ms / published_ms <= CLOSE
    yield "their rates", is_close(theirs(flops, work.bytes))
    yield "also one width for all elements", is_close(theirs(flops, moved))
    by_their_count = theirs(_flops_by_their_rules(flow), moved)
    yield "also their count of products", is_close(by_their_count)
    yield "also exact algebra", is_close(theirs(work.after_algebra().matrix_flops, moved))
    yield "the products' time alone", bool(flops) and is_close(theirs(flops, 0))
    least = floor.input_bytes + floor.weight_bytes + floor.written_bytes
    yield "below the unavoidable traffic", theirs(0, least) > most
    unfused = theirs(flops, sum(op.bytes for op in work.ops))
    yield "between the fused and the unfused bound", theirs(flops, moved) < published_ms <= unfused
    yield "between their count of products and ours", by_their_count < published_ms <= theirs(flops, moved)


def explanation(graph: ExportedProgram, work: Work, published_ms: float) -> str:
    return next(
        (cause for cause, holds in _causes(dataflow(graph), work, published_ms) if holds), UNEXPLAINED
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folders = sorted(path.parent for path in parser.parse_args().folder.glob(f"*/{DEFINITION}"))
    if not (folders := [folder for folder in folders if (folder / "metadata.json").is_file()]):
        raise InputError("no problem has a metadata.json", "name the folder that holds the problems' folders")
    found, gaps = collections.defaultdict[str, list[str]](list), dict[str, float]()
    for folder in folders:
        published = json.loads((folder / "metadata.json").read_bytes())["sol"]["per_workload"][0]
        try:
            work = count_work(graph := trace(load_problem(folder)))
        except UcutlassError:
            found["it cannot be loaded or traced"].append(folder.name)
            continue
        found[explanation(graph, work, published["sol_ms"])].append(folder.name)
        if ours := after_algebra(bound_of_work(work, GPUS["b200"])).sol_ms:
            gaps[folder.name] = published["baseline_latency_ms"] / ours
    for cause, names in found.items():
        print(f"{len(names):4} {cause}: {' '.join(names)}")
    closest = sorted(gaps, key=gaps.__getitem__)[:5]
    print(
        "the measured times closest to our bound:", ", ".join(f"{name} {gaps[name]:.2f}x" for name in closest)
    )
    return int(any(gap < 1 for gap in gaps.values()))


if __name__ == "__main__":
    run_main(main)
