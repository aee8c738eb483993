"""Records what a call did, so that later calls of the same layouts only allocate, patch pointers and launch.

A recording holds no tensor and never changes, so modules, streams and callers can share it.
Each call fills a list of slots, first with its arguments and then with the results of its steps. A recording
refers to a tensor by its slot and never by its address, so aliased inputs need no special care.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ucutlass.runtime.calls import Call, CallOperand, Frame, PreparedLaunch, launch_error, watched_launch
from ucutlass.runtime.devices import Device
from ucutlass.runtime.operands import TMA_BYTES
from ucutlass.runtime.packed import PackedWeights, fingerprint, note_update, numbers_of
from ucutlass.runtime.plan import Launch, TorchCall, new_tensors, operand_names
from ucutlass.runtime.values import Tensors, torch_op

PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
PLAIN_VALUES = frozenset({bool, int, float, str, type(None), torch.dtype})


def layout_of(value: Any) -> Any:
    """The guard on a value: all that a recording may depend on. None if the value cannot be guarded."""
    if type(value) in PLAIN_TENSORS and value.layout is torch.strided and not value.is_conj():
        alignment = value.data_ptr() % TMA_BYTES
        return value.shape, value.stride(), value.dtype, value.device, alignment, value.is_neg()
    return (value,) if type(value) in PLAIN_VALUES else None


def is_view_of(view: torch.Tensor, tensor: torch.Tensor) -> bool:
    is_shared = view.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr()
    return is_shared and (view.dtype, view.is_neg()) == (tensor.dtype, tensor.is_neg()) and view.numel() > 0


def only_views(step: TorchCall) -> bool:
    """Whether a fallback op gives views at fixed offsets in its operand. as_strided ignores its offset."""
    return not step["aten"].startswith("as_strided.") and getattr(torch_op(step), "is_view", False)


def wholes_of(step: Launch | TorchCall) -> dict[str, str]:
    """For each result that is a slice of a concatenation, the name of that."""
    results = step["results"] if "kernel" in step else []
    return {item["name"]: item["within"]["name"] for item in results if "within" in item}


def names_read(step: Launch | TorchCall) -> list[str]:
    new, stored = {item["name"] for item in new_tensors(step)}, [item["name"] for item in step["results"]]
    updated = [name for name in (*stored, *wholes_of(step).values()) if name not in new]
    return operand_names(step) + updated + step["once"]


class Place(NamedTuple):
    """A view of the tensor in a slot, `offset` elements into it. Without a shape, the tensor itself."""

    slot: int
    offset: int = 0
    shape: Any = None
    strides: Any = None

    def of_view(self, view: torch.Tensor, tensor: torch.Tensor) -> "Place":
        """The place of a view of `tensor`, which is the tensor at this place."""
        if view is tensor:
            return self
        offset = self.offset + int(view.storage_offset() - tensor.storage_offset())
        return Place(self.slot, offset, tuple(view.shape), view.stride())

    def tensor(self, slots: list[Any]) -> torch.Tensor:
        base = slots[self.slot]
        if self.shape is None:
            return base
        base = base.detach() if base.requires_grad else base
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


class GuardFailure(NamedTuple):
    """A result had another layout than the recorded one, so the interpreter continues at step `start`."""

    start: int
    frame: Frame


# An action takes the slots, the stream and the packed weights.
Action = Callable[[list[Any], int, PackedWeights], GuardFailure | None]


class Recording(NamedTuple):
    """Each action comes with the slots that are released after it."""

    actions: list[tuple[Action, list[int]]]
    returns: list[Place]
    device: torch.device
    gpu: Device

    def replay(self, slots: list[Any], packed: PackedWeights) -> list[torch.Tensor] | GuardFailure:
        """`slots` are the call's params and inputs."""
        with self.gpu.selected():
            stream = self.gpu.stream()
            for action, released in self.actions:
                if failure := action(slots, stream, packed):
                    return failure
                for slot in released:
                    slots[slot] = None
        return [place.tensor(slots) for place in self.returns]


class Recorder:
    """Records one call. `run_step` is the interpreter's, and also runs the steps that cannot be replayed."""

    def __init__(self, names: Sequence[str], frame: Frame, run_step: Callable[..., Any]) -> None:
        self.frame, self.run_step = frame, run_step
        self.places = {name: Place(slot) for slot, name in enumerate(names)}
        self.history = list(self.places.items())
        self.slot_count = len(names)
        self.actions: list[tuple[Action, list[int]]] = []
        self.is_valid = True

    def name(self, name: str, place: Place) -> None:
        self.places[name] = place
        self.history.append((name, place))

    def new_slot(self) -> int:
        self.slot_count += 1
        return self.slot_count - 1

    def follow(self, index: int, step: Launch | TorchCall) -> None:
        """Runs a step, and records it."""
        tensors, dims = self.frame.tensors, self.frame.dims
        reads = {name: tensors[name] for name in names_read(step)}
        layouts, known = list(map(layout_of, reads.values())), dict(dims)
        prepared = self.run_step(step, self.frame)
        made = {item["name"]: tensors[item["name"]] for item in new_tensors(step)}
        # An op such as t_ changes a tensor's layout, and so its place.
        self.is_valid &= layouts == list(map(layout_of, reads.values()))
        self.is_valid &= None not in map(layout_of, made.values())
        if not self.is_valid:
            return
        (source, first), *others = reads.items() or [("", None)]
        may_view = only_views(step) if "aten" in step else step.get("only_moves") and not step["once"]
        if first is not None and may_view and not others and all(is_view_of(t, first) for t in made.values()):
            for name, view in made.items():
                self.name(name, self.places[source].of_view(view, first))
        elif "kernel" in step and prepared and all(map(is_view_of, prepared.views, prepared.given)):
            self.actions.append((self.launch(step, prepared, made), []))
        else:
            action = self.interpreted(index, step, made, known)
            if step["once"]:
                action = cached_constant(step, self.places, reads, dims, action)
            self.actions.append((action, []))
        slots = {self.places.pop(name).slot for name in step["release"]}
        if self.actions and slots:
            self.actions[-1][1].extend(slots.difference(place.slot for place in self.places.values()))

    def launch(self, step: Launch, prepared: PreparedLaunch, made: Tensors) -> Action:
        """Records a launch that needs no copy of any tensor."""
        allocations, wholes = [], wholes_of(step)
        for name, tensor in made.items():
            if whole := wholes.get(name):
                self.name(name, self.places[whole].of_view(tensor, self.frame.tensors[whole]))
                continue
            slot, stored = self.new_slot(), int(tensor.untyped_storage().nbytes() / tensor.itemsize)
            is_padded = stored != tensor.numel()
            # torch parses a plain tuple faster than a Size.
            own = tuple(tensor.shape), tensor.stride()
            allocations.append((*(((stored,), (1,)) if is_padded else own), tensor.dtype))
            self.name(name, Place(slot, 0, *own) if is_padded else Place(slot))
        items = zip((*step["results"], *step["operands"]), prepared.views, prepared.given, strict=True)
        places = [self.places[item["name"]].of_view(view, tensor) for item, view, tensor in items]
        return launcher(step, prepared, allocations, places, self.frame.gpu)

    def interpreted(
        self, index: int, step: Launch | TorchCall, made: Tensors, dims: dict[str, int]
    ) -> Action:
        """Records a fallback op, or a launch that needs copies.

        `dims` are those before the step. The layouts of its results may depend on values, so each call
        checks them.
        """
        device, gpu, run_step = self.frame.device, self.frame.gpu, self.run_step
        places = {name: self.places[name] for name in names_read(step)}
        history, before = self.history, len(self.history)
        names, layouts = list(made), list(map(layout_of, made.values()))
        for name in names:
            self.name(name, Place(self.new_slot()))

        def action(slots: list[Any], _: int, packed: PackedWeights) -> GuardFailure | None:
            tensors = {name: place.tensor(slots) for name, place in places.items()}
            frame = Frame(tensors, dict(dims), device, gpu, packed)
            with torch.no_grad():
                run_step(step, frame)
            results = [tensors[name] for name in names]
            if list(map(layout_of, results)) != layouts:
                live = {name: at.tensor(slots) for name, at in history[:before] if slots[at.slot] is not None}
                return GuardFailure(index + 1, frame._replace(tensors=live | tensors))
            slots += results
            return None

        return action

    def finish(self, returns: Sequence[str]) -> Recording:
        places = [self.places[name] for name in returns]
        return Recording(self.actions, places, self.frame.device, self.frame.gpu)


def launcher(
    step: Launch, prepared: PreparedLaunch, allocations: list[Any], places: list[Place], gpu: Device
) -> Action:
    function, scratch_bytes, device = prepared.function, prepared.scratch_bytes, prepared.views[0].device
    # Words are faster to patch than ctypes fields. `recorded` keeps the sizes and scalars alive.
    recorded, operands = prepared.call, bytes(prepared.operands)
    words_type, pitch = ctypes.c_uint64 * (len(operands) >> 3), ctypes.sizeof(CallOperand) >> 3
    patches = [
        (at * pitch, place.slot, place.offset * view.itemsize)
        for at, (place, view) in enumerate(zip(places, prepared.views, strict=True))
    ]
    updated = [
        place.slot for item, place in zip(step["results"], places, strict=False) if "shape" not in item
    ]

    def action(slots: list[Any], stream: int, _: PackedWeights) -> None:
        for shape, strides, dtype in allocations:
            slots.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
        # These are copied, since another thread may replay the recording while the launcher reads them.
        call, words = Call.from_buffer_copy(recorded), words_type.from_buffer_copy(operands)
        for word, slot, offset in patches:
            words[word] = slots[slot].data_ptr() + offset
        call.tensors, call.stream, scratch = ctypes.addressof(words), stream, {}
        if scratch_bytes:
            scratch["workspace"] = torch.empty(scratch_bytes, dtype=torch.uint8, device=device)
            call.workspace = scratch["workspace"].data_ptr()
        if gpu.watches:
            watched_launch(step, function, call, [place.tensor(slots) for place in places], scratch, gpu)
        elif status := function(ctypes.byref(call)):
            raise launch_error(step, status)
        for slot in updated:
            note_update(slots[slot])

    return action


def cached_constant(
    step: Launch | TorchCall, places: dict[str, Place], reads: Tensors, dims: dict[str, int], pack: Action
) -> Action:
    """Records a weight-only step. It checks the cache as the interpreter does, and else calls `pack`."""
    key, weights = step["results"][0]["name"], [places[name].slot for name in step["once"]]
    numbers = numbers_of(step, dims)
    operands = [
        (
            places[name].slot,
            places[name].offset * reads[name].itemsize,
            reads[name].shape,
            reads[name].stride(),
        )
        for name in operand_names(step)
    ]

    def action(slots: list[Any], stream: int, packed: PackedWeights) -> GuardFailure | None:
        state = [fingerprint(slots[slot]) for slot in weights] + numbers
        state += [
            (slots[slot].data_ptr() + offset, shape, strides) for slot, offset, shape, strides in operands
        ]
        entry = packed.get(key)
        if not entry or entry.state != state:
            # The stale results must be free before new ones are allocated.
            del entry
            return pack(slots, stream, packed)
        slots += entry.results.values()
        return None

    return action
