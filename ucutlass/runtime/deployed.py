"""Lets a prebuilt model.py load the kernels beside it, and register a custom op for torch.compile."""

import ast
import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ucutlass.errors import SetupError
from ucutlass.runtime.executor import Executor
from ucutlass.runtime.guards import Guards, check_guards_in_graph
from ucutlass.runtime.operands import dry_run
from ucutlass.runtime.plan import LaunchPlan, Result, TensorSpec, evaluate, new_tensors


def use_prebuilt(executor: Executor, model_file: str | None, folders: Mapping[str, str]) -> None:
    if model_file is None:
        raise SetupError(
            "a prebuilt model.py finds its kernels by its own path", "import it, and do not exec it"
        )
    root = Path(model_file).absolute().parent
    for folder in folders.values():
        if not (root / folder / "kernel.so").is_file():
            raise SetupError(f"{root / folder}/kernel.so is missing", "copy the whole exported folder")
    for each in filter(None, (executor, executor.for_floats, *executor.for_sizes)):
        each.folders = {name: root / folders[name] for name in each.sources}


def empty_results(plan: LaunchPlan, given: list[torch.Tensor]) -> list[torch.Tensor]:
    """The results of the op on fake tensors. Sizes stay symbolic, unless it takes a dry run to find them."""
    device = max(given, key=lambda tensor: tensor.dim()).device
    declared: list[TensorSpec] = [*(item for item in plan["inputs"] if "shape" in item), *plan["params"]]
    types: dict[str, TensorSpec | Result] = {item["name"]: item for item in declared}
    types.update({r["name"]: r for step in plan["steps"] for r in new_tensors(step)})
    returned = [types[name] for name in plan["returns"]]
    shapes = (zip(item["shape"], t.shape, strict=False) for item, t in zip(declared, given, strict=True))
    dims = {dim: size for pairs in shapes for dim, size in pairs if isinstance(dim, str)}

    def empty(item: TensorSpec | Result) -> torch.Tensor:
        shape = [evaluate(dim, dims) for dim in item["shape"]]
        return torch.empty(shape, dtype=getattr(torch, item["dtype"]), device=device)

    if not all(isinstance(dim, int) or dim in dims for item in returned for dim in item["shape"]):
        dims = {dim: int(size) for dim, size in dims.items()}
        dry_run(plan, {item["name"]: empty(item) for item in declared}, dims, device)
    return list(map(empty, returned))


def literal_of(value: Any) -> str:
    """Text for `ast.literal_eval`, which has no name for infinity but reads 1e999 as that."""
    return {math.inf: "1e999", -math.inf: "-1e999"}.get(value, repr(value))


def with_custom_op(
    executor: Executor, run_eagerly: Callable[..., Any], name: str, writes: bool
) -> Callable[..., Any]:
    """Returns a replacement for `run_module`. `writes` says that the program may overwrite an argument."""
    plan = executor.plan
    inputs = [item for item in plan["inputs"] if "shape" in item]
    paths = list(executor.paths)

    def unpacked(tensors: list[torch.Tensor], others: str) -> tuple[list[Any], dict[str, torch.Tensor]]:
        waiting = {True: iter(tensors), False: iter(ast.literal_eval(others))}
        given = [next(waiting["shape" in item]) for item in plan["inputs"]]
        return given, dict(zip(paths, tensors[len(inputs) :], strict=True))

    def run(tensors: list[torch.Tensor], others: str) -> Any:
        (given, params), weights = unpacked(tensors, others), tensors[len(inputs) :]
        # An op has no module, so the packed weights are stored on the first weight.
        packed = weights[0].__dict__.setdefault("_ucutlass_packed", {}) if weights else {}
        results = executor.run(given, params, packed.setdefault(name, {}))
        taken = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        for index, result in enumerate(results):
            # An op's result may alias nothing, and must have the strides that `fake` promises.
            is_alias = result.untyped_storage().data_ptr() in taken
            if is_alias or result.storage_offset() or not result.is_contiguous():
                results[index] = result.clone(memory_format=torch.contiguous_format)
            taken.add(results[index].untyped_storage().data_ptr())
        return tuple(results) if len(results) > 1 else results[0]

    def fake(tensors: list[torch.Tensor], others: str) -> Any:
        given, params = unpacked(tensors, others)
        suited = executor.suited_to(given)
        if suited.for_sizes:
            suited = min((suited, *suited.for_sizes), key=lambda each: each.distance(given, params))
        results = empty_results(suited.plan, tensors[: len(inputs)] + [params[x] for x in suited.attributes])
        return tuple(results) if len(results) > 1 else results[0]

    returns = ", ".join(["Tensor"] * len(plan["returns"]))
    schema = f"(Tensor{'(a!)' * writes}[] tensors, str others) -> ({returns})"
    op = torch.library.custom_op(f"ucutlass::{name}", run, mutates_args=["tensors"] * writes, schema=schema)
    op.register_fake(fake)

    def run_module(
        module: Any, executor: Executor, arguments: list[Any], guards: Guards
    ) -> list[torch.Tensor]:
        if not torch.compiler.is_compiling():
            return run_eagerly(module, executor, arguments, guards)
        leaves = tree_leaves(arguments)
        check_guards_in_graph(module, guards, leaves)
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        tensors += [functools.reduce(getattr, path.split("."), module) for path in paths]
        with torch.no_grad():
            others = (literal_of(leaf) for leaf in leaves if not isinstance(leaf, torch.Tensor))
            results = op(tensors, f"[{', '.join(others)}]")
        return list(results) if isinstance(results, tuple) else [results]

    return run_module
