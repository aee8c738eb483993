"""Makes a program into a drop-in `model.py` for its problem, and writes it out with the C++ sources."""

import ast
import contextlib
import inspect
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch.utils._pytree import MappingKey, keystr, tree_flatten_with_path, tree_unflatten

from agent.checks.fitting import fitted
from agent.checks.float_inputs import with_float_inputs
from agent.checks.guards import find_guards
from agent.checks.specialization import as_traced, find_specialization
from agent.workload import Workload
from kernelbench_tasks.problem import Problem
from ucutlass.compiler.lowering import Lowered, headers
from ucutlass.compiler.model_file import Interface, guarded, model_source, with_kernels_of
from ucutlass.errors import InputError
from ucutlass.files import replacing, write_atomically
from ucutlass.runtime.plan import LaunchPlan
from ucutlass.runtime.toolchain import build_all, included

# The GPU runs the first, and the emulator the other two.
BUILT_FILES = ("kernel.so", "kernel.o", "kernel.ptx")
OTHER_MODULE = "the module differs in more than its tensors' sizes"


class Other(NamedTuple):
    """A program for other sizes of a problem. `label` says how to ask for it, as in "--workload 3"."""

    label: str
    lowered: Lowered
    workload: Workload


def _forwarded(name: str, value: object) -> list[str]:
    """The expressions that pass an argument on. A dict is read by key, as a caller's order may differ."""
    paths = [path for path, _ in tree_flatten_with_path(value)[0]]
    has_keys = any(isinstance(step, MappingKey) for path in paths for step in path)
    return [name + keystr(path) for path in paths] if has_keys else [name]


def _forward(problem: Problem) -> tuple[str, str]:
    """The parameters of the model's forward that the problem gives a value, and the arguments to pass on."""
    signature = inspect.signature(problem.model("meta").forward)
    given = signature.bind(*problem.inputs("meta")).arguments
    parameters: list[str] = []
    may_default = True
    for name in reversed(given):
        parameter = signature.parameters[name]
        if parameter.kind is inspect.Parameter.VAR_POSITIONAL:
            parameters.insert(0, f"*{name}")
            continue
        may_default &= type(parameter.default) in (type(None), bool, int, float, str)
        default = f"={ast.unparse(ast.Constant(parameter.default))}" if may_default else ""
        parameters.insert(0, name + default)
    return ", ".join(parameters), ", ".join(each for item in given.items() for each in _forwarded(*item))


def _result_expression(structure: object, definitions: list[str]) -> str:
    """The result as an expression. The named tuples that it needs are added to `definitions`."""
    if isinstance(structure, dict):
        pairs = (f"{key!r}: {_result_expression(value, definitions)}" for key, value in structure.items())
        return "{" + ", ".join(pairs) + "}"
    if not isinstance(structure, list | tuple):
        return f"results[{structure}]"
    items = "".join(f"{_result_expression(item, definitions)}, " for item in structure).removesuffix(" ")
    if fields := getattr(structure, "_fields", None) or getattr(structure, "__match_args__", None):
        name = f"_UcutlassResult{len(definitions)}"
        definitions.append(f"{name} = _UcutlassNamedTuple({type(structure).__name__!r}, {fields!r})")
        return f"{name}({items})"
    return f"[{items}]" if isinstance(structure, list) else f"({items})"


def _interface(lowered: Lowered, workload: Workload, emulated: Problem | None = None) -> Interface:
    problem = workload.problem
    if workload.subproblems:
        specialized = as_traced(problem)
    else:
        copies = [problem, workload.small, emulated or workload.small]
        specialized = find_specialization(lowered.typed, copies)
    spec = workload.graph.call_spec.out_spec
    definitions: list[str] = []
    result = _result_expression(tree_unflatten(list(range(spec.num_leaves)), spec), definitions)
    if definitions:
        definitions.insert(0, "from collections import namedtuple as _UcutlassNamedTuple")
    return Interface(
        "\n".join([workload.constructor, *definitions]),
        *_forward(problem),
        result=result,
        guards=find_guards(problem, workload.graph, specialized.modes),
        made_for=specialized.arguments,
        pinned=specialized.dims,
        above_one=specialized.above_one,
    )


def export_source(
    lowered: Lowered,
    workload: Workload,
    emulated: Problem | None = None,
    prebuilt: Mapping[str, str] | None = None,
) -> str:
    """Returns the text of model.py. `emulated` is another shrunken copy whose sizes the file must accept."""
    problem, interface = workload.problem, _interface(lowered, workload, emulated)
    fallbacks = ", ".join(dict.fromkeys(lowered.typed.torch_ops)) or "nothing"
    lowered = with_float_inputs(lowered, workload)
    notes = [f"For {problem.path.name}. Left to PyTorch: {fallbacks}."]
    notes += [other["note"]] if (other := lowered.plan["for_floats"]) else []
    notes += [each["note"] for each in lowered.plan.get("for_sizes", ())]
    return model_source(lowered, interface, notes, prebuilt)


def write_files(folder: Path, files: Mapping[str, str]) -> None:
    """Each file appears whole or not at all."""
    try:
        for name, text in files.items():
            write_atomically(folder / name, text)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}", "choose another --out") from None


@contextlib.contextmanager
def temporary_model(source: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="ucutlass-") as scratch:
        (path := Path(scratch, "model.py")).write_text(source, encoding="utf-8")
        yield path


def write_model(folder: Path, lowered: Lowered, source: str) -> Path:
    """Writes model.py, and beside it a readable copy of the C++ that it holds."""
    used = included("".join(lowered.sources.values()), headers())
    sources = {f"kernels/{name}": text for name, text in {**used, **lowered.sources}.items()}
    for stale in set(folder.glob("kernels/*.cu")) - {folder / name for name in sources}:
        if b"UCUTLASS_ENTRY_POINTS" in stale.read_bytes():
            stale.unlink()
    write_files(folder, {**sources, "model.py": source})
    return folder / "model.py"


def _copy_builds(lowered: Lowered, folder: Path) -> dict[str, str]:
    """A build's folder is named by its content, so one that a running model has loaded is never rewritten."""
    builds = dict(zip(lowered.sources, build_all(list(lowered.builds.values()), headers()), strict=True))
    try:
        for build in builds.values():
            target = folder / "prebuilt" / build.name
            for name in (name for name in BUILT_FILES if not (target / name).exists()):
                with replacing(target / name) as temporary:
                    shutil.copy(build / name, temporary)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}", "choose another --out") from None
    return {kernel: f"prebuilt/{build.name}" for kernel, build in builds.items()}


def _with_sizes(lowered: Lowered, workload: Workload, others: Sequence[Other]) -> tuple[Lowered, list[str]]:
    """Adds a plan for each other size at which the module is the same, and warns of the rest."""

    def module_side(interface: Interface) -> Interface:
        return replace(interface, pinned={}, above_one=())

    plans, warnings = list[LaunchPlan](), list[str]()
    own = others and module_side(_interface(lowered, workload))
    for label, other, sized in others:
        if module_side(interface := _interface(other, fitted(other, sized))) != own:
            warnings.append(f"there are no kernels for {label}: {OTHER_MODULE}")
            continue
        lowered, plan = with_kernels_of(lowered, other, f"sizes{len(plans)}_")
        fallbacks = ", ".join(dict.fromkeys(other.typed.torch_ops)) or "nothing"
        plan["note"] = f"The plan for {label} passed `equivalent`, and leaves {fallbacks} to PyTorch."
        plans.append(guarded({**plan, "made_for": dict(other.program.dims)}, interface))
    if plans:
        lowered = replace(
            lowered, plan={**lowered.plan, "for_sizes": plans, "made_for": dict(lowered.program.dims)}
        )
    return lowered, warnings


def export(lowered: Lowered, workload: Workload, folder: Path, prebuilt: bool = False) -> Path:
    """Writes out a program that has passed `equivalent`. Replaces an earlier export, and nothing else."""
    return export_for_sizes(lowered, workload, (), folder, prebuilt)[0]


def export_for_sizes(
    lowered: Lowered, workload: Workload, others: Sequence[Other], folder: Path, prebuilt: bool
) -> tuple[Path, list[str]]:
    """As `export`, with a plan for each of the `others`. It warns of those that the file cannot hold."""
    model_file = folder / "model.py"
    if model_file.is_file() and b"_ucutlass_format" not in model_file.read_bytes():
        raise InputError(f"{model_file} exists, and is not an exported model", "choose another --out")
    if not lowered.configs:
        raise InputError(
            "the program has no stage, so PyTorch would do all the work", "use the model as it is"
        )
    workload = fitted(lowered, workload)
    lowered, warnings = _with_sizes(with_float_inputs(lowered, workload), workload, others)
    builds = _copy_builds(lowered, folder) if prebuilt else None
    return write_model(folder, lowered, export_source(lowered, workload, prebuilt=builds)), warnings
