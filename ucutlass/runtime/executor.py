"""Executes a launch plan: allocates results, caches packed weights, launches kernels, calls fallback ops."""

import contextlib
import ctypes
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ucutlass.errors import InputError
from ucutlass.runtime.calls import Call, CallOperand, Frame, PreparedLaunch, watched_launch
from ucutlass.runtime.devices import Device, device_for
from ucutlass.runtime.operands import add_results, for_kernel, is_packed, strides_of, write_back
from ucutlass.runtime.packed import Packed, PackedWeights, fingerprint, note_update, numbers_of
from ucutlass.runtime.plan import (
    Launch,
    LaunchPlan,
    Operand,
    Source,
    TorchCall,
    evaluate,
    launches,
    operand_names,
)
from ucutlass.runtime.replay import GuardFailure, Recorder, Recording, layout_of
from ucutlass.runtime.toolchain import build_all
from ucutlass.runtime.values import Tensors, bind, bind_results, derive, resolve, run_torch_op

MOST_CHOICES = 4096


class Executor:
    """Holds what a plan's calls share. `sources` has its kernels, and `headers` what they include.

    A plan may hold a second one, `for_floats`, for calls whose integer and boolean inputs come as floats.
    It may also hold plans `for_sizes`.
    """

    most_recordings = 32

    def __init__(self, plan: LaunchPlan, sources: Mapping[str, Source], headers: Mapping[str, str]) -> None:
        self.plan = plan
        used = {step["kernel"] for step in launches(plan)}
        self.sources = {name: source for name, source in sources.items() if name in used}
        self.for_floats = Executor(other, sources, headers) if (other := plan.get("for_floats")) else None
        self.headers = headers
        self.folders: dict[str, Path] = {}
        self.signature: list[Any] = [*plan["params"], *plan["inputs"]]
        self.attributes = [item["attribute"] for item in plan["params"]]
        self.for_sizes = [Executor(other, sources, headers) for other in plan.get("for_sizes", ())]
        self.paths = {path: path.split(".") for each in (self, *self.for_sizes) for path in each.attributes}
        # For each key of a call, the place in `for_sizes` of the plan that serves it, or -1 for this one.
        self.chosen: dict[Any, int] = {}
        self.recordings: dict[Any, Recording] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"recordings": {}, "chosen": {}}

    def build(self) -> dict[str, Path]:
        if not self.folders:
            folders = build_all(list(self.sources.values()), self.headers)
            self.folders = dict(zip(self.sources, folders, strict=True))
        return self.folders

    def suited_to(self, inputs: Sequence[Any]) -> "Executor":
        """`for_floats` if an integer input has come as a float, and else this executor."""
        for declared, value in zip(self.plan["inputs"] if self.for_floats else (), inputs, strict=False):
            is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
            if is_float and "dtype" in declared and not getattr(torch, declared["dtype"]).is_floating_point:
                return self.for_floats or self
        return self

    def distance(self, inputs: Sequence[Any], params: Mapping[str, Any]) -> float:
        """How many doublings the call's sizes are from this plan's. Infinite if it refuses the call."""
        with contextlib.suppress(InputError):
            dims, own = self.accept([*map(params.get, self.attributes), *inputs])[1], self.plan["made_for"]
            return sum(abs(math.log2(max(size, 1) / max(own[dim], 1))) for dim, size in dims.items())
        return math.inf

    def nearest(self, key: Any, inputs: Sequence[Any], params: Mapping[str, Any]) -> int:
        if (place := self.chosen.get(key)) is None:
            distances = [each.distance(inputs, params) for each in (self, *self.for_sizes)]
            place = distances.index(min(distances)) - 1
            if all(key[1:]) and len(self.chosen) < MOST_CHOICES:
                self.chosen[key] = place
        return place

    def run(
        self,
        inputs: Sequence[Any],
        params: Mapping[str, Any],
        packed: PackedWeights,
        gpu: Device | None = None,
    ) -> list[torch.Tensor]:
        """One call. `packed` belongs to the caller, and keeps packed weights from one call to the next."""
        given = [*map(params.get, self.attributes), *inputs]
        key = (gpu, *map(layout_of, given))
        recording = self.recordings.get(key)
        if recording is None:
            if (other := self.suited_to(inputs)) is not self:
                return other.run(inputs, params, packed.setdefault("for floats", {}), gpu)
            if self.for_sizes and (place := self.nearest(key, inputs, params)) >= 0:
                return self.for_sizes[place].run(
                    inputs, params, packed.setdefault(f"for sizes {place}", {}), gpu
                )
            tensors, dims, device = self.accept(given)
            gpu = gpu or device_for(device, self.plan["arch"], self.plan["runs_on"])
            return self.first_run(key, given, Frame(tensors, dims, device, gpu, packed))
        if recording.gpu.watches and not gpu:
            # Emulation has to be asked for in every call.
            device_for(recording.device, self.plan["arch"], self.plan["runs_on"])
        results = recording.replay(given, packed)
        return self.interpret(results.frame, results.start) if isinstance(results, GuardFailure) else results

    def first_run(self, key: Any, given: list[Any], frame: Frame) -> list[torch.Tensor]:
        """Interprets the plan, and records the call if the key covers everything that it depends on."""
        self.build()
        names = [item["name"] for item in self.signature]
        named = zip(names, given, strict=True)
        # A call is not recorded if a tensor had to be moved to the device, or stands for a number.
        as_given = all(frame.tensors.get(name) is x for name, x in named if isinstance(x, torch.Tensor))
        if not (as_given and all(key[1:]) and self.most_recordings):
            return self.interpret(frame)
        recorder = Recorder(names, frame, self.run_step)
        results = self.interpret(frame, recorder=recorder)
        if recorder.is_valid:
            self.recordings[key] = recorder.finish(self.plan["returns"])
            for oldest in list(self.recordings)[: -self.most_recordings]:
                self.recordings.pop(oldest, None)
        return results

    def interpret(self, frame: Frame, start: int = 0, recorder: Recorder | None = None) -> list[torch.Tensor]:
        with torch.no_grad(), frame.gpu.selected():
            for index, step in enumerate(self.plan["steps"][start:], start):
                if recorder and recorder.is_valid:
                    recorder.follow(index, step)
                else:
                    self.run_step(step, frame)
                for name in step["release"]:
                    del frame.tensors[name]
        return [frame.tensors[name] for name in self.plan["returns"]]

    def run_step(self, step: Launch | TorchCall, frame: Frame) -> PreparedLaunch | None:
        """Adds the step's results to the frame. Returns the launch, if every call must repeat it."""
        if "kernel" in step:
            derive(step["derive"], frame.dims)
        if step["once"]:
            self.run_constant(step, frame)
            return None
        return self.compute(step, frame)

    def compute(self, step: Launch | TorchCall, frame: Frame) -> PreparedLaunch | None:
        if "kernel" in step:
            return self.launch(step, frame)
        run_torch_op(step, frame.tensors, frame.dims, frame.device)
        return None

    def accept(self, values: list[Any]) -> tuple[Tensors, dict[str, int], torch.device]:
        """Checks a call's params and inputs, and returns its tensors, their sizes and their device."""
        if (count := len(values) - len(self.attributes)) != len(self.plan["inputs"]):
            raise InputError(f"expected {len(self.plan['inputs'])} inputs, and got {count}")
        given = list(zip(self.signature, values, strict=True))
        tensors: Tensors = {}
        dims: dict[str, int] = {}
        for declared, value in given:
            if "shape" in declared:
                bind(declared, value, dims)
                tensors[declared["name"]] = value
        device = max(tensors.values(), key=lambda tensor: tensor.dim()).device
        for declared, value in given:
            name = declared["name"]
            if "value" in declared:
                made_for = resolve(declared["value"], {}, dims, device)
                if (list(value) if isinstance(value, tuple) else value) != made_for:
                    raise InputError(f"the kernels were made for {name} = {made_for!r}, not {value!r}")
            elif value.device != device:
                # torch, too, lets a 0-d CPU tensor join tensors on a GPU.
                if value.dim():
                    raise InputError(f"{name} is on {value.device}, and other tensors are on {device}")
                tensors[name] = value.to(device)
        hint = "optimize again at that size, with --set"
        for dim, sizes in self.plan["pinned"].items():
            if dims[dim] not in sizes:
                raise InputError(
                    f"the kernels match the model at {dim} = {sizes[0]}, not at {dims[dim]}", hint
                )
        for dim in self.plan["above_one"]:
            if dims[dim] == 1:
                raise InputError(f"the model computes something else at {dim} = 1", hint)
        return tensors, dims, device

    def run_constant(self, step: Launch | TorchCall, frame: Frame) -> None:
        """Runs a weight-only step, unless its results are cached and the weights have not changed."""
        tensors, dims, _, gpu, packed = frame
        key, weights = step["results"][0]["name"], [tensors[name] for name in step["once"]]
        operands = [tensors[name] for name in operand_names(step)]
        state = [*map(fingerprint, weights), *numbers_of(step, dims)]
        # An operand may also depend on an input's sizes, if it is a slice or an earlier step's result.
        state += [(operand.data_ptr(), operand.shape, operand.stride()) for operand in operands]
        entry = packed.get(key)
        if entry and entry.state == state:
            tensors.update(entry.results)
            if "aten" in step:
                bind_results(step, tensors, dims)
            return
        del entry
        packed.pop(key, None)
        self.compute(step, frame)
        # A launch that a CUDA graph has captured has not run yet.
        if None not in state and not gpu.is_capturing():
            results = {item["name"]: tensors[item["name"]] for item in step["results"]}
            packed[key] = Packed(state, results, weights, operands)

    def launch(self, step: Launch, frame: Frame) -> PreparedLaunch | None:
        """Returns None if there is nothing for the kernel to do."""
        tensors, dims, device, gpu, _ = frame
        if step.get("only_moves"):
            source = tensors[step["operands"][0]["name"]]
            if is_packed(source, step["results"][0]):
                tensors[step["results"][0]["name"]] = source
                return None
        for dim, most in step.get("limits", []):
            if evaluate(dim, dims) > evaluate(most, dims):
                message = f"{step['kernel']} reduces at most {most} elements along {dim}"
                raise InputError(message, "optimize again at this size, with --set")
        add_results(step, tensors, dims, device)
        new = [tensors[item["name"]] for item in step["results"] if "shape" in item]
        sizes = [evaluate(size, dims) for size in step["sizes"]]
        scatters = any(item.get("partly") for item in step["results"]) and 0 not in sizes
        if not (scatters or any(result.numel() for result in new)):
            return None
        if not 0 < min(sizes) <= max(sizes) <= step.get("max_size", 2**62):
            raise InputError(f"{step['kernel']} cannot work on the sizes {sizes[:4]}: one is 0, or too large")
        sizes += [evaluate(constant, dims) for constant in step.get("constants", [])]
        declared: list[Operand] = [*step["results"], *step["operands"]]
        given = [tensors[item["name"]] for item in declared]
        views = [for_kernel(tensor, item, dims) for tensor, item in zip(given, declared, strict=True)]
        described = (
            CallOperand(view.data_ptr(), tuple(strides_of(view, item.get("form", "any"))))
            for view, item in zip(views, declared, strict=True)
        )
        operands = (CallOperand * len(views))(*described)
        call = Call(
            ctypes.addressof(operands),
            (ctypes.c_int64 * len(sizes))(*sizes),
            (ctypes.c_float * len(step["scalars"]))(*(evaluate(scalar, dims) for scalar in step["scalars"])),
            None,
            gpu.stream(),
            gpu.sms,
        )
        library = gpu.load(self.folders[step["kernel"]])
        library.ucutlass_workspace.restype = ctypes.c_int64
        scratch = {}
        if workspace_bytes := library.ucutlass_workspace(ctypes.byref(call)):
            scratch["workspace"] = torch.empty(workspace_bytes, dtype=torch.uint8, device=device)
            call.workspace = scratch["workspace"].data_ptr()
        watched_launch(step, library.ucutlass_launch, call, views, scratch, gpu)
        for item, tensor, view in zip(step["results"], given, views, strict=False):
            write_back(tensor, view, item)
            if "shape" not in item:
                note_update(tensor)
        return PreparedLaunch(library.ucutlass_launch, call, operands, workspace_bytes, given, views)
