"""Lays the parts of each concatenation out in one allocation, so that their producers store them in place."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

from ucutlass.codegen.cost import streaming_cost
from ucutlass.codegen.encoding import encode_scalar
from ucutlass.codegen.layouts import ROW_ALIGNMENT, is_read_in_place
from ucutlass.compiler.concatenations import Concatenation, Part, concatenation_of
from ucutlass.compiler.lengths import Length, Lengths
from ucutlass.compiler.uses import Uses
from ucutlass.gpus import Gpu
from ucutlass.language import ir
from ucutlass.language.layouts import Strides, channels_last, channels_last_order, contiguous, reshaped
from ucutlass.language.names import names_in
from ucutlass.language.stages import Typed
from ucutlass.language.terms import Shape
from ucutlass.runtime.plan import LaunchArguments, Result, Slice


class Place(NamedTuple):
    """A slice of the concatenation `whole`, which owns its memory."""

    whole: str
    start: Length
    length: Length

    def of(self, part: Part) -> "Place":
        """The place of a part of the concatenation that lies here."""
        return Place(self.whole, self.start + part.start, part.length)


class Slices:
    """`places` has the results that lie in a slice. `absorbed` are the concatenations that need no map.

    Each of those has the `copies` of the parts that nothing has stored before it. The tensors `apart` keep
    memory of their own. The readers of those that are `packed` want another layout, which a map can store.
    """

    def __init__(self, uses: Uses, gpu: Gpu, apart: Set[str], packed: Set[str]) -> None:
        self.uses, self.typed, self.apart = uses, uses.typed, apart
        lengths, stages = Lengths(self.typed.program), self.typed.stages
        found = (concatenation_of(stage, self.typed, lengths) for stage in stages.values())
        self.absorbed = {x.stage.name: x for x in found if x and not uses.is_weight(x.stage.name)}
        self.results = {
            name for stage in stages.values() for name in stage.values if name not in stage.updates
        }
        self.known_at = _first_mentions(self.typed.program) if self.absorbed else {}
        self.allocated: set[str] = set()
        while True:
            self._lay_out()
            if not (slower := [x for x in self.absorbed if not self._pays(x, gpu, x in packed)]):
                break
            self.absorbed = {name: each for name, each in self.absorbed.items() if name not in slower}

    def _lay_out(self) -> None:
        """The last concatenation comes first, since earlier ones may be parts or runs of it."""
        self.places: dict[str, Place] = {}
        self.copies: dict[str, list[tuple[Part, Place]]] = {}
        held, own = defaultdict[str, list[Place]](list), dict[str, Place]()
        for name, each in reversed(self.absorbed.items()):
            if name not in self.places and (run := self._run(each, held)):
                self.places[name] = run
            own[name] = self.places.get(name, Place(name, Length(), each.length))
            for part in (part for part in each.parts if part.source):
                source, place = self.uses.original(part.source), own[name].of(part)
                if place not in held[source]:
                    held[source].append(place)
                    if source not in self.places and self._can_lie(source, place.whole, name):
                        self.places[source] = place
        filled = {(name, place) for name, place in self.places.items()}
        for name, each in self.absorbed.items():
            wanted = [(self.uses.original(part.source), own[name].of(part), part) for part in each.parts]
            self.copies[name] = [(part, at) for source, at, part in wanted if (source, at) not in filled]
            filled |= {(source, at) for source, at, _ in wanted if source}

    def _run(self, each: Concatenation, held: Mapping[str, list[Place]]) -> Place | None:
        """A place where a later concatenation has the same parts side by side, as in a DenseNet."""
        sources = [self.uses.original(part.source) for part in each.parts]
        if not all(sources) or any(map(self.uses.may_change, sources)):
            return None
        for first in held[sources[0]]:
            run = first._replace(length=each.length)
            are_there = all(
                run.of(part) in held[name] for name, part in zip(sources, each.parts, strict=True)
            )
            if are_there and self._can_lie(each.stage.name, run.whole, None):
                return run
        return None

    def _can_lie(self, name: str, whole: str, reader: str | None) -> bool:
        """Whether a tensor can lie in the whole, as a part of the concatenation `reader` or as a run."""
        uses, around, type = self.uses, self.absorbed[whole], self.typed.types[name]
        if name not in self.results or name in self.apart or name in uses.exposed or uses.is_weight(name):
            return False
        if uses.may_change(name) or (uses.may_change(whole) and uses.readers[name] != {reader}):
            return False
        if (type.dtype, type.channels_last) != (around.type.dtype, around.type.channels_last):
            return False
        # The whole is allocated when its first part is stored.
        if any(self.known_at[dim] > uses.made_at[name] for dim in ir.names_read(around.length.expression)):
            return False
        if len(type.shape) == len(around.type.shape) and type.shape == around.shape_with(
            type.shape[around.axis]
        ):
            inner = self.absorbed.get(name, around)
            return inner.axis == around.axis and not (type.channels_last and type.shape[1] == 1)
        # It is stacked. A kernel takes its last axis to be contiguous.
        is_plain = not type.channels_last and name not in self.absorbed
        return is_plain and type.shape[-1:] == around.type.shape[-1:] and around.axis != -1

    def _pays(self, name: str, gpu: Gpu, is_packed: bool) -> bool:
        """Whether the copies that are left are estimated to be faster than the map."""
        each, program = self.absorbed[name], self.typed.program
        across = math.prod(program.sizes(each.shape_with(1))) * ir.DTYPES[each.type.dtype].size

        def seconds(length: Length) -> float:
            return streaming_cost(name, "map", 2 * across * length.at(program), gpu).seconds

        copies = sum(seconds(part.length) for part, _ in self.copies[name])
        return copies < seconds(each.length) * (not (copies and is_packed))

    def _layout(self, place: Place, shape: Shape, exact: bool) -> tuple[Strides, int]:
        """The strides of a tensor at this place, and its offset at the program's sizes."""
        around, program = self.absorbed[place.whole], self.typed.program
        measure = program.sizes if exact else program.extents
        strides = (channels_last if around.type.channels_last else contiguous)(measure(around.type.shape))
        offset, others = place.start.at(program) * strides[around.axis], around.shape_with(1)
        if len(shape) == len(others) and around.shape_with(1, shape) == others:
            return strides, offset
        sizes, own = list(measure(others)), measure(shape)
        sizes[around.axis] = math.prod(own) // math.prod(sizes)
        return reshaped(sizes, strides, own) or (), offset

    def strides(self, place: Place, shape: Shape) -> Strides:
        return self._layout(place, shape, exact=False)[0]

    def unaligned(self) -> frozenset[str]:
        """The results whose rows do not all start at multiples of 16 bytes."""

        def is_aligned(place: Place, type: ir.TensorType) -> bool:
            strides, offset = self._layout(place, type.shape, exact=True)
            return not any(n * ir.DTYPES[type.dtype].size % ROW_ALIGNMENT for n in (offset, *strides[:-1]))

        return frozenset(x for x, place in self.places.items() if not is_aligned(place, self.typed.types[x]))

    def view(self, name: str) -> ir.TorchOp:
        """The op that defines an absorbed concatenation which lies within another."""
        whole, *lengths = self.places[name]
        axis, each = ir.Number(self.absorbed[whole].axis), self.absorbed[name]
        arguments = ir.Name(whole), axis, lengths[0].expression, each.length.expression
        return ir.TorchOp((ir.Tensor(name, each.type),), "narrow.default", arguments)

    def redirect(self, launch: LaunchArguments) -> set[str]:
        """Points a launch's results at their slices. Returns the names of those, and of their wholes."""
        names = set[str]()
        for result in (result for result in launch["results"] if result["name"] in self.places):
            whole, *lengths = self.places[result["name"]]
            around, (start, length) = self.absorbed[whole], (encode_scalar(x.expression) for x in lengths)
            result["within"] = Slice(name=whole, axis=around.axis, start=start, length=length)
            names |= {result["name"], whole}
            if whole not in self.allocated:
                self.allocated.add(whole)
                total, dim = encode_scalar(around.length.expression), around.type.shape[around.axis]
                launch["derive"] = [*launch["derive"], [dim, total]]
                launch["allocates"] = [*launch.get("allocates", ()), _allocation(whole, around.type)]
        return names

    def misfits(self, launch: LaunchArguments, typed: Typed, stores_slices: bool) -> Iterator[str]:
        """The slices that the kernel cannot store, or that the runtime would have to copy for it."""
        yield from (item["name"] for item in launch["results"] if "within" in item and not stores_slices)
        for item in (*launch["results"], *launch["operands"]):
            if place := self.places.get(name := self.uses.original(item["name"])):
                type = typed.types[item["name"]]
                if not is_read_in_place(item, type, *self._layout(place, type.shape, True), typed.program):
                    yield name


def _allocation(name: str, type: ir.TensorType) -> Result:
    memory = list(channels_last_order(len(type.shape))) if type.channels_last else None
    shape, dtype = list(type.shape), ir.DTYPES[type.dtype].torch
    return {"name": name, "view": [*shape], "dtype": dtype, "shape": [*shape], "memory": memory}


def _first_mentions(program: ir.Program) -> dict[str, int]:
    """For each dimension, the place of the statement from which its size is known."""
    places = enumerate((program.tensors, *((statement,) for statement in program.statements)), -1)
    return {name: place for place, part in reversed([*places]) for name in names_in(part)}
