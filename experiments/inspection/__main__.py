"""Inspects every kernel that `optimize` delivers for KernelBench's levels 1 and 2, with no model or GPU.

    KERNELBENCH=/path/to/KernelBench python -m experiments.inspection --out runs/coverage

It runs or resumes the sweep of experiments.coverage, and writes docs/performance.md's table and two CSV
files. It exits 1 if a miss has no explanation.
"""

import argparse
import csv
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agent.sweep.folder import read_sweep
from agent.workload import Workload
from experiments import coverage, results
from experiments.inspection.checks import Finding, Traffic, findings
from experiments.inspection.figures import Launch, launches_of
from kernelbench_tasks.problem import load_problem
from sol.cost import stage_costs
from ucutlass.compiler.lowering import lower
from ucutlass.errors import InputError
from ucutlass.gpus import Gpu, find_gpu
from ucutlass.language.parser import parse

MOST_NAMED = 8


def _kernel_row(problem: str, launch: Launch, gpu: Gpu) -> dict[str, Any]:
    resources, profile = launch.resources, launch.profile
    return {
        "problem": problem,
        "stage": launch.name,
        "kind": launch.cost.kind,
        "estimated_limit": launch.cost.limit,
        "registers": resources.registers,
        "spill_bytes": resources.spill_bytes,
        "stack_bytes": resources.stack_bytes,
        "c7510": resources.serialized,
        "wgmma_and_tma": launch.uses_wgmma_and_tma,
        "blocks_or_tiles": profile.blocks if profile else launch.cost.details.get("tiles"),
        "bytes_in_flight": launch.bytes_in_flight(gpu),
        "vector_share": launch.vector_share and round(launch.vector_share, 3),
        "sector_share": profile and round(profile.requested_bytes / max(1, profile.sector_bytes), 3),
        "conflict_share": launch.conflict_share and round(launch.conflict_share, 3),
        "slow_instructions": " ".join(launch.slow_instructions),
    }


def _write(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]) if rows else [], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def summary(found: Mapping[str, Sequence[Finding]]) -> str:
    """A row for each check, and below it one for each reason that it is missed."""
    checks: dict[str, list[tuple[str, Finding]]] = defaultdict(list)
    for problem, own in found.items():
        for finding in own:
            checks[finding.check].append((problem, finding))
    rows: list[tuple[str, str, str, str]] = []
    for check, all in checks.items():
        rows.append((check, f"{sum(finding.holds for _, finding in all)} of {len(all)}", "", ""))
        missed: dict[str, list[str]] = defaultdict(list)
        for problem, finding in all:
            if not finding.holds:
                missed[finding.reason or "UNEXPLAINED"].append(problem)
        for reason, problems in sorted(missed.items(), key=lambda item: -len(item[1])):
            named = list(dict.fromkeys(problems))
            examples = ", ".join(named[:MOST_NAMED] + ["…"] * (len(named) > MOST_NAMED))
            rows.append(("", "", f"{len(problems)}: {reason}", examples))
    return coverage.table(("Check", "Holds for", "Misses, and why", "In"), rows)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the sweep's folder")
    parser.add_argument("--read", action="store_true", help="take the sweep as it is")
    parser.add_argument("--page", type=Path, default=results.ROOT / "docs" / "performance.md")
    parser.add_argument("--tables", type=Path, default=results.FOLDER, help="the folder for the CSV files")
    options = parser.parse_args(arguments)
    if not options.read and (status := coverage.main(["--out", str(options.out)])):
        return status

    state, found = read_sweep(options.out), dict[str, list[Finding]]()
    if (gpu := find_gpu(state.identity["gpu"])).arch != "sm_90a":
        hint = f"run python -m experiments.inspection.tensor_cores --sweep {options.out}"
        raise InputError(f"these checks are of Hopper's kernels, and the sweep is for {gpu.name}", hint)
    kernels, problems = list[dict[str, Any]](), list[dict[str, Any]]()
    for row in (row for entry in state.entries if not entry.repeat and (row := state.row(entry))["program"]):
        name = row["key"] if row["level"] is None else f"{row['level']}:{row['name'].partition('_')[0]}"
        workload, lowered = Workload(load_problem(row["path"])), lower(parse(row["program"]))
        gpu, bound = workload.hardware.gpu, workload.bound(lowered.precision)
        planned = sum(cost.dram_bytes for cost in stage_costs(lowered, gpu))
        eager = sum(op.work.bytes for op in bound.ops)
        attends = any("attention" in op.work.op for op in bound.ops)
        traffic = Traffic(round(planned), eager, bound.bytes, attends)
        launches, by_torch = launches_of(lowered, gpu)
        found[name] = findings(lowered, launches, by_torch, traffic, gpu)
        kernels += [_kernel_row(name, launch, gpu) for launch in launches]
        problems.append(
            {
                "problem": name,
                "planned_bytes": traffic.planned,
                "eager_bytes": eager,
                "bound_bytes": bound.bytes,
            }
        )
        for finding in (each for each in found[name] if not (each.holds or each.reason)):
            print(
                f"{name} {finding.subject}: unexplained miss of '{finding.check}'",
                file=sys.stderr,
                flush=True,
            )
    _write(options.tables / "kernels.csv", kernels)
    _write(options.tables / "traffic.csv", problems)
    coverage.write_section(options.page, "inspection", text := summary(found))
    print(text)
    return int(any(not (each.holds or each.reason) for own in found.values() for each in own))


if __name__ == "__main__":
    results.run_main(main)
