"""Runs a few blocks of each of a program's launches on the emulator, at the program's full sizes.

The tensors are never filled, so they take no memory beyond the pages that those blocks touch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ucutlass.compiler.lowering import Lowered, headers
from ucutlass.emulator import Emulator, Profile
from ucutlass.language import ir
from ucutlass.language.layouts import channels_last_order
from ucutlass.runtime.devices import EmulatedDevice
from ucutlass.runtime.executor import Executor
from ucutlass.runtime.operands import add_results
from ucutlass.runtime.plan import Launch
from ucutlass.runtime.values import Tensors, resolve

SAMPLE_BLOCKS = 6
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Sample:
    """`profiles` are keyed by the name of each launch's first result.

    `by_torch` names the ops that PyTorch runs in every call, including copies but not views.
    """

    profiles: Mapping[str, Profile]
    by_torch: tuple[str, ...]


class _WithoutWork(TorchDispatchMode):
    """Gives each op's results their shapes, and no values."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[str] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or not any(isinstance(x, torch.Tensor) for x in tree_leaves((args, kwargs))):
            return op(*args, **kwargs)
        self.ops.append(str(op))
        if op._schema.is_mutable:
            return args[0]
        args, kwargs = tree_map_only(torch.Tensor, lambda x: _like(x, "meta"), (args, kwargs))
        return tree_map_only(torch.Tensor, lambda x: _like(x, "cpu"), op(*args, **kwargs))


def _like(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _storage(tensor: torch.Tensor) -> torch.Tensor:
    """The storage as one flat tensor, so that the emulator has no row padding to track."""
    return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)


class _Sampler(EmulatedDevice):
    def __init__(self, sms: int) -> None:
        super().__init__(Emulator(sms, sample_blocks=SAMPLE_BLOCKS))

    def watching(self, reads: Tensors, writes: Tensors, scratch: Tensors) -> Any:
        reads, writes = ({name: _storage(x) for name, x in each.items()} for each in (reads, writes))
        return super().watching(reads, writes, scratch)


class _Selective(Executor):
    """Runs the launches whose first result is `wanted`. For the others it only allocates the results."""

    most_recordings = 0

    def __init__(self, lowered: Lowered, wanted: set[str], folders: Mapping[str, Path]) -> None:
        super().__init__(lowered.plan, lowered.builds, headers())
        self.wanted, self.folders = wanted, dict(folders)
        self.profiles: dict[str, Profile] = {}
        self.mode = _WithoutWork()

    def run_constant(self, step: Any, frame: Any) -> None:
        before = len(self.mode.ops)
        super().run_constant(step, frame)
        del self.mode.ops[before:]

    def launch(self, step: Launch, frame: Any) -> Any:
        name, profiles = step["results"][0]["name"], frame.gpu.emulator.profiles
        if name not in self.wanted:
            return add_results(step, frame.tensors, frame.dims, CPU)
        before, prepared = len(profiles), super().launch(step, frame)
        if len(profiles) > before:
            self.profiles[name] = profiles[-1]
        return prepared


def _unfilled(program: ir.Program, tensor: ir.Tensor) -> torch.Tensor:
    shape, dtype = program.sizes(tensor.type.shape), getattr(torch, ir.DTYPES[tensor.type.dtype].torch)
    order = channels_last_order(len(shape)) if tensor.type.channels_last else range(len(shape))
    return torch.empty_permuted(shape, list(order), dtype=dtype)


def sample(lowered: Lowered, wanted: set[str], folders: Mapping[str, Path], sms: int) -> Sample:
    """Samples the launches whose first result is `wanted`. `folders` holds the built kernels."""
    program, executor = lowered.program, _Selective(lowered, wanted, folders)
    tensors = {tensor.name: tensor for tensor in program.tensors}
    inputs = [
        resolve(item["value"], {}, dict(program.dims), CPU)
        if "value" in item
        else _unfilled(program, tensors[item["name"]])
        for item in lowered.plan["inputs"]
    ]
    params = {param.attribute: _unfilled(program, param) for param in program.params}
    with executor.mode as mode:
        executor.run(inputs, params, {}, _Sampler(sms))
    return Sample(executor.profiles, tuple(mode.ops))
