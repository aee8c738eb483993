"""Says whether each compute-bound GEMM runs on its card's own tensor cores and TMA, and whether it spills.

    python -m experiments.inspection.tensor_cores --sweep runs/b200
    python -m experiments.inspection.tensor_cores --problems KERNELBENCH [--gpu NAME] [--level 1] [--ids 1-9]

The first takes the programs and the card of a sweep. The second plans the problems, for a B200 by default.
Only these kernels are built, and none is run. Convolutions and attention are listed too. The exit status is 1
if a compute-bound GEMM misses, or a problem has no program.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from agent.planning import plan
from agent.settings import Settings
from agent.sweep.folder import read_sweep
from agent.sweep.selection import Selection, select
from agent.workload import Workload
from experiments import coverage, results
from experiments.inspection.figures import OWN_MMA, has_tma, is_compute_bound, mma_of
from kernelbench_tasks.problem import load_problem
from ucutlass.compiler.kernel import read_resources
from ucutlass.compiler.lowering import Lowered, headers, lower
from ucutlass.compiler.targets import for_gpu
from ucutlass.errors import InputError, UcutlassError
from ucutlass.gpus import Gpu, find_gpu
from ucutlass.language.parser import parse
from ucutlass.runtime.toolchain import build_all

KINDS = ("gemm", "conv", "attention")
HEAD = ("Problem", "Stage", "Kind", "Estimated limit", "Multiplies with", "TMA", "Spill bytes", "Verdict")


class Product(NamedTuple):
    """One kernel that multiplies. `spill_bytes` is the larger of its spills and its stack frame."""

    stage: str
    kind: str
    limit: str
    mma: str
    has_tma: bool
    spill_bytes: int
    verdict: str


def products(lowered: Lowered, gpu: Gpu) -> Iterator[Product]:
    stages = [each for each in lowered.stages.values() if each.stage.kind in KINDS and not each.is_constant]
    folders = build_all([lowered.builds[each.kernel] for each in stages], headers())
    for each, folder in zip(stages, folders, strict=True):
        ptx, cost = (folder / "kernel.ptx").read_text(encoding="utf-8"), each.cost(gpu)
        used = read_resources(each.kernel, folder)
        mma, tma, spilt = mma_of(ptx), has_tma(ptx), max(used.spill_bytes, used.stack_bytes)
        holds = mma == OWN_MMA[gpu.arch] and tma and not spilt
        verdict = "not compute-bound" if not is_compute_bound(cost) else "holds" if holds else "MISSES"
        yield Product(each.stage.name, each.stage.kind, cost.limit, mma, tma, spilt, verdict)


def _card(name: str) -> Gpu:
    if (gpu := find_gpu(name)).arch not in OWN_MMA:
        raise InputError(
            f"the kernels for {gpu.name} have neither wgmma nor tcgen05.mma", "use b200 or h100-sxm"
        )
    return gpu


def _inspected(options: argparse.Namespace) -> Iterator[tuple[str, list[Product] | str]]:
    """Each problem with its products, or with the reason that it has none."""
    if options.sweep:
        state = read_sweep(options.sweep)
        gpu, entries = _card(state.identity["gpu"]), [each for each in state.entries if not each.repeat]
    else:
        gpu, entries = (
            _card(options.gpu),
            select(Selection(options.problems, options.level, options.ids)).entries,
        )
    for entry in entries:
        try:
            if not options.sweep:
                lowered = plan(Workload(load_problem(entry.path), Settings(gpu.name)))
            elif text := state.row(entry)["program"]:
                lowered = lower(for_gpu(parse(text), gpu))
            else:
                raise InputError("the sweep has no program for it", "finish the sweep")
            yield entry.key, list(products(lowered, gpu))
        except UcutlassError as error:
            yield entry.key, error.message


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--sweep", type=Path, help="a sweep's folder")
    source.add_argument("--problems", type=Path, help="KernelBench, or any folder of problems")
    parser.add_argument("--gpu", default="b200", help="with --problems")
    parser.add_argument("--level", help="with --problems, as for a sweep")
    parser.add_argument("--ids", help="with --problems, as for a sweep")
    found, left_out = list[tuple[str, Product]](), 0
    for problem, own in _inspected(parser.parse_args(arguments)):
        if isinstance(own, str):
            left_out += 1
            print(f"{problem} is left out: {own}", file=sys.stderr, flush=True)
        else:
            found += [(problem, each) for each in own]
    print(coverage.table(HEAD, ((problem, *each) for problem, each in found)), end="\n\n")
    for kind in KINDS:
        verdicts = [each.verdict for _, each in found if each.kind == kind]
        held, missed = verdicts.count("holds"), verdicts.count("MISSES")
        print(f"{kind}: {held} of {held + missed} compute-bound kernels hold, among {len(verdicts)} kernels")
    return int(left_out > 0 or any((each.kind, each.verdict) == ("gemm", "MISSES") for _, each in found))


if __name__ == "__main__":
    results.run_main(main)
