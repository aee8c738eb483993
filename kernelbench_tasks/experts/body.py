"""Runs the body of a loop over experts once. Only ops that treat each row on its own are allowed."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from kernelbench_tasks.experts.routing import EXPERTS, OneHot, Sorted
from kernelbench_tasks.experts.symbols import (
    Count,
    Expert,
    HasRows,
    IsExpert,
    Local,
    Mask,
    NotGrouped,
    Rows,
    Stacked,
    Symbol,
    name_of,
)
from ucutlass.planner.aten import DRAW_WORDS, is_pointwise, tensors_in

_ALL = slice(None)
_CASTS = ("to", "type_as", "float", "half", "bfloat16", "contiguous")
_ARITHMETIC = ("radd", "rsub", "rmul", "rpow", "truediv", "rdiv", "rtruediv", "silu", "gelu")
# The place of the argument `dim`.
_ALONG_AN_AXIS = {"chunk": 2, "split": 2} | dict.fromkeys(
    ("unsqueeze", "sum", "mean", "amax", "max", "min", "softmax"), 1
)
_IN_PLACE = ("setitem", "iadd", "isub", "imul", "itruediv", "idiv")


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = (getattr(packet, each) for each in (packet.overloads() if packet else ()))
    return name in (*_CASTS, *_ARITHMETIC) or any(map(is_pointwise, overloads))


def _memory(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _require(condition: object, what: str) -> None:
    if not condition:
        raise NotGrouped(what)


class Body(TorchFunctionMode):
    """`experts` is the number of turns. All its masks must come from one tensor of `ids`."""

    def __init__(self, experts: int, hits: OneHot | None = None) -> None:
        super().__init__()
        self.experts, self.is_open, self.is_nested = experts, True, False
        self.ids: Tensor | None = None if hits is None else hits.ids
        self.classes: int | None = None if hits is None else hits.classes
        self.has_used_count = False
        self.read: set[StorageWeakRef] = set()
        self.written: dict[StorageWeakRef, str] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.apply(func, args, kwargs or {})

    def apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_nested or name_of(func) == "get":
            return func(*args, **kwargs)
        _require(self.is_open, "a value of its last turn after it has ended")
        self.is_nested = True
        try:
            return self._checked(func, args, kwargs)
        finally:
            self.is_nested = False

    def skip_last(self, number: int) -> None:
        _require(number == self.experts - 1 > 0 and not self.has_used_count, "a skip of a certain expert")
        self.experts = number

    @cached_property
    def sorted(self) -> Sorted:
        assert self.ids is not None
        self.has_used_count = True
        return Sorted(self.ids, self.experts, self.classes)

    def _checked(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, leaves = name_of(func), tree_leaves((args, kwargs))
        symbols = [leaf for leaf in leaves if isinstance(leaf, Local)]
        _require(all(each.body is self for each in symbols), "a value of another loop")
        is_store = name in ("index_add_", "setitem") and isinstance(args[0], Tensor) and bool(symbols)
        self.read.update(map(_memory, tensors_in((args[is_store:], kwargs))))
        if is_store:
            is_alone = _memory(args[0]) not in self.written
            _require(is_alone or name == self.written[_memory(args[0])] == "index_add_", "two assignments")
            self.written[_memory(args[0])] = name
        _require(self.read.isdisjoint(self.written), "a tensor that it both reads and writes")
        if is_store:
            return self._add(*args, **kwargs) if name == "index_add_" else self._assign(*args)
        overwrites = name.endswith("_") or name in _IN_PLACE or "out" in kwargs or kwargs.get("inplace")
        _require(not overwrites and not any(word in name for word in DRAW_WORDS), name)
        if not symbols:
            return func(*args, **kwargs)
        result = self._symbolic(func, name, args, kwargs)
        _require(result is not None, f"{name} in this way")
        return result

    def _symbolic(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        first, *rest = args
        if name == "getitem" and not isinstance(first, Expert):
            return self._subscript(first, rest[0] if isinstance(rest[0], tuple) else (rest[0],))
        if name == "getattr" and isinstance(first, Rows | Stacked):
            return self._attribute(first, *rest)
        if name == "eq" and isinstance(first, Tensor) and isinstance(rest[0], Expert):
            _require(not first.is_floating_point(), "ids that are floats")
            return self._mask(first, None, tuple(range(first.dim())))
        if isinstance(first, Expert):
            if name == "eq" and isinstance(rest[0], Tensor):
                return self._symbolic(func, name, args[::-1], kwargs)
            if name == "eq" and type(rest[0]) is int:
                return IsExpert(self, rest[0])
            return Expert(self) if name in ("item", "getitem") else None
        if isinstance(first, Count):
            is_test = name in ("gt", "ne", "eq") and type(rest[0]) is int and rest == [0]
            return HasRows(self, name == "eq") if is_test else first if name == "item" else None
        if isinstance(first, Mask):
            return self._of_mask(first, name, rest, kwargs)
        if isinstance(first, Rows) and name in ("numel", "size"):
            is_count = first.tensor.numel() and (name, rest) in (("numel", []), ("size", [0]))
            return Count(self) if is_count else None
        if isinstance(first, Rows) and name in ("matmul", "mm", "linear"):
            return self._product(name == "linear", *args, **kwargs)
        if isinstance(first, Stacked) and not any(isinstance(each, Symbol) for each in rest):
            return self._of_stacked(first.tensor, func, name, rest, kwargs)
        is_binary = name in ("max", "min") and isinstance(
            kwargs.get("other", (*rest, None)[0]), Tensor | Symbol
        )
        if isinstance(first, Rows) and name in _ALONG_AN_AXIS and not is_binary:
            axis = kwargs.get("dim", (*args[_ALONG_AN_AXIS[name] :], 0)[0])
            rank = first.tensor.dim() + (name == "unsqueeze")
            is_inner = type(axis) is int and axis % rank
            return self._rows(func(first.tensor, *rest, **kwargs)) if is_inner else None
        return self._pointwise(func, args, kwargs) if _is_pointwise(name) else None

    def _rows(self, tensors: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: Rows(self, tensor), tensors)

    def _attribute(self, x: Rows | Stacked, name: str) -> Any:
        if name == "shape":
            return (*[Count(self)] * isinstance(x, Rows), *x.tensor.shape[1:])
        if name in ("T", "mT") and isinstance(x, Stacked) and x.tensor.dim() == 3:
            return Stacked(self, x.tensor.mT)
        return getattr(x.tensor, name) if name in ("dtype", "device") else None

    def _mask(self, ids: Tensor, classes: int | None, axes: tuple[int, ...]) -> Mask:
        if self.ids is None:
            self.ids, self.classes = ids, classes
        _require(ids is self.ids and self.experts <= (classes or self.experts), "a second routing")
        return Mask(self, axes)

    def _of_mask(self, mask: Mask, name: str, rest: list[Any], kwargs: dict[str, Any]) -> Any:
        assert self.ids is not None
        if name == "squeeze" and len(rest) == 1:
            gone = mask.axes[rest[0]]
            is_single = gone == EXPERTS or self.ids.shape[gone] == 1
            return Mask(self, tuple(axis for axis in mask.axes if axis != gone)) if is_single else mask
        if not rest and (name == "where" or (name == "nonzero" and kwargs.get("as_tuple"))):
            return self._rows(tuple(map(self.sorted.along, mask.axes)))
        results = {"any": HasRows(self), "sum": Count(self), "bool": mask}
        return None if rest or kwargs else results.get(name)

    def _of_stacked(self, x: Tensor, func: Any, name: str, rest: list[Any], kwargs: dict[str, Any]) -> Any:
        if x.dim() == 3 and (name == "t" or (name == "transpose" and {axis % 2 for axis in rest} == {0, 1})):
            return Stacked(self, x.transpose(1, 2))
        return Stacked(self, func(x, *rest, **kwargs)) if name in _CASTS else None

    def _subscript(self, x: Any, index: tuple[Any, ...]) -> Any:
        head, *tail = index
        basic = [each is None or each is ... or isinstance(each, slice | int) for each in index]
        if isinstance(x, OneHot):
            at = x.axes.index(EXPERTS)
            is_last = len(index) == 2 and head is ... and at == len(x.axes) - 1
            is_whole = is_last or (len(index) == at + 1 and all(basic[:-1]) and index[:-1] == (_ALL,) * at)
            if x.form == "mask" and is_whole and isinstance(index[-1], Expert):
                axes = x.axes if index[-1].is_vector else x.axes[:at] + x.axes[at + 1 :]
                return self._mask(x.ids, x.classes, axes)
        elif isinstance(x, Rows) and all(basic):
            spares_rows = head is ... and sum(each is not None for each in tail) < x.tensor.dim()
            return self._rows(x.tensor[index]) if spares_rows or head == _ALL else None
        elif isinstance(x, Tensor) and isinstance(head, Expert) and all(basic[1:]):
            _require(len(x) >= self.experts, "more experts than it has weights for")
            self.has_used_count = True
            x = x if len(x) == self.experts else x[: self.experts]
            return Stacked(self, x[(_ALL, *tail)] if tail else x)
        elif isinstance(x, Tensor) and basic == sorted(basic) and not basic[0]:
            indices = [each for item in index[: basic.count(False)] for each in self._indices(item)]
            return self._rows(x[(*indices, *index[basic.count(False) :])])
        return None

    def _indices(self, item: Any) -> list[Tensor]:
        if isinstance(item, Mask):
            _require(self.classes is None, "a one-hot tensor as an index")
            return [self.sorted.places[axis] for axis in item.axes]
        if isinstance(item, Expert) and self.ids is not None:
            return [self.sorted.expert]
        is_vector = isinstance(item, Rows) and item.tensor.dim() == 1
        _require(is_vector and item.tensor.dtype in (torch.int64, torch.int32), "this index")
        return [self.sorted.as_index(item.tensor)]

    def _product(self, is_linear: bool, x: Rows, weight: Any, bias: Any = None) -> Any:
        matrix = weight.tensor if isinstance(weight, Stacked) else weight
        if not isinstance(matrix, Tensor) or (x.tensor.dim(), matrix.dim()) != (
            2,
            2 + (matrix is not weight),
        ):
            return None
        matrix = matrix.transpose(-1, -2) if is_linear else matrix
        _require(x.tensor.shape[1] == matrix.shape[-2] and x.tensor.dtype == matrix.dtype, "unlike factors")
        if isinstance(weight, Stacked):
            product = self._rows(torch.ops.aten._grouped_mm.default(x.tensor, matrix, self.sorted.ends))
        else:
            product = self._rows(x.tensor @ matrix)
        return product if bias is None else self._pointwise(torch.add, (product, bias), {})

    def _pointwise(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        leaves = tree_leaves((args, kwargs))
        ranks = {leaf.tensor.dim() for leaf in leaves if isinstance(leaf, Rows)}
        if len(ranks) != 1 or (name_of(func) in _CASTS and not isinstance(args[0], Rows)):
            return None
        (rank,) = ranks

        def for_rows(leaf: Any) -> Any:
            if isinstance(leaf, Stacked) and 1 < leaf.tensor.dim() <= rank:
                return leaf.tensor[(self.sorted.expert, *[None] * (rank - leaf.tensor.dim()))]
            if isinstance(leaf, Tensor) and name_of(func) not in _CASTS:
                _require(
                    leaf.shape[: leaf.dim() + 1 - rank] in ((), (1,)) or leaf.dim() < rank, "this broadcast"
                )
            _require(isinstance(leaf, Rows) or not isinstance(leaf, Symbol), "this operand")
            return leaf.tensor if isinstance(leaf, Rows) else leaf

        args, kwargs = tree_map(for_rows, (args, kwargs))
        return self._rows(func(*args, **kwargs))

    def _add(self, target: Tensor, dim: int, index: Any, source: Any, alpha: float = 1) -> Tensor:
        _require(dim == 0 and isinstance(index, Rows) and isinstance(source, Rows), "index_add_ in this way")
        rows = self.sorted.where_valid(source.tensor, lambda: 0)
        return target.index_add_(0, self.sorted.as_index(index.tensor), rows, alpha=alpha)

    def _assign(self, target: Tensor, mask: Any, source: Any) -> None:
        """Two experts never share an element of the mask, so their order does not matter."""
        _require(isinstance(mask, Mask) and isinstance(source, Rows), "an assignment without its mask")
        indices = tuple(self._indices(mask))
        _require(source.tensor.dim() == target.dim() + 1 - len(indices), "this broadcast")
        target[indices] = self.sorted.where_valid(source.tensor, lambda: target[indices])
