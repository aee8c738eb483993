"""Wraps an exported model as the `solution.json` that SOL-ExecBench or FlashInfer-Bench takes."""

import json
from pathlib import Path

from torch import Tensor

from agent.export import write_files
from agent.workload import Workload
from kernelbench_tasks.loading.formats import DEFINITION
from ucutlass.errors import InputError

FORMATS = ("kernelbench", "flashinfer-bench", "sol-execbench")
AUTHOR = "ucutlass-agent"
SOLUTION = "solution.json"

_ENTRY_POINT = """

from torch import float32 as _ucutlass_float32

_ucutlass_model = ModelNew()


def run({arguments}):
    return _ucutlass_model({given})
"""


def check_format(format: str, workload: Workload, folder: Path, prebuilt: bool) -> None:
    """Refuses what cannot be written, before any work is done."""
    if format not in FORMATS:
        raise InputError(f"unknown format {format!r}", f"use one of {', '.join(FORMATS)}")
    if format == FORMATS[0]:
        return
    if workload.problem.workload is None:
        raise InputError(f"a solution for {format} names its {DEFINITION}", f"give one, or use {FORMATS[0]}")
    if prebuilt:
        raise InputError(f"a solution for {format} holds only text", "leave out --prebuilt")
    if (earlier := folder / SOLUTION).is_file() and b"_ucutlass_format" not in earlier.read_bytes():
        raise InputError(f"{earlier} exists, and is not an exported solution", "choose another --out")


def write_solution(format: str, model_file: Path, workload: Workload) -> Path:
    """Both harnesses take it as Python, which builds its CUDA kernels in the first call."""
    from kernelbench_tasks.loading.definitions import read_definition

    definition, gpu = read_definition(workload.problem.path), workload.hardware.gpu.name
    inputs = zip(definition.inputs.items(), workload.problem.inputs("meta"), strict=True)
    beside = next((name for name, spec in definition.inputs.items() if spec.shape), None)
    # A scalar that differs in each draw is a tensor to the model.
    given = (
        f"{beside}.new_full((), {name}, dtype=_ucutlass_float32)"
        if beside and spec.shape is None and isinstance(value, Tensor)
        else name
        for (name, spec), value in inputs
    )
    entry_point = _ENTRY_POINT.format(arguments=", ".join(definition.inputs), given=", ".join(given))
    source = model_file.read_text(encoding="utf-8") + entry_point
    spec: dict[str, object] = {"language": "python", "target_hardware": [gpu]}
    if format == "sol-execbench":
        spec = {"languages": ["pytorch"], "target_hardware": ["B200" if gpu == "b200" else "LOCAL"]}
    solution = {
        "name": f"{workload.problem.name}_ucutlass",
        "definition": definition.name,
        "author": AUTHOR,
        "description": f"CUDA kernels for {gpu}, compiled from μCUTLASS. The first call needs nvcc.",
        "spec": spec | {"entry_point": "main.py::run", "destination_passing_style": False},
        "sources": [{"path": "main.py", "content": source}],
    }
    write_files(model_file.parent, {SOLUTION: json.dumps(solution, indent=2) + "\n"})
    return model_file.parent / SOLUTION
