"""The routing of rows to experts: its one-hot form before the loop, and the rows sorted by expert."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelbench_tasks.experts.symbols import Expert, Symbol, name_of

# The place of the axis of experts among a one-hot tensor's `axes`.
EXPERTS = -1
_FLATTENINGS: list[tuple[str, list[int]]] = [
    ("flatten", []),
    ("squeeze", []),
    ("squeeze", [1]),
    ("squeeze", [-1]),
]


@dataclass(eq=False)
class OneHot(Symbol):
    """`one_hot(ids, classes)`, or what is derived from it. `real` computes it, if it is put to another use.

    It goes from a "mask" to "counts" for each expert, to whether each is "hit", to a "column" of those, as
    `nonzero` gives it, and to a flat "list".
    """

    real: Callable[[], Any]
    ids: Tensor
    classes: int
    axes: tuple[int, ...]
    form: Literal["mask", "counts", "hit", "column", "list"] = "mask"

    def apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def real() -> Any:
            given, named = tree_map_only(OneHot, lambda x: x.real(), (args, kwargs))
            return func(*given, **named)

        first, *rest = tree_leaves((args, kwargs))
        if body := next((each.body for each in rest if isinstance(each, Expert)), None):
            return body.apply(func, args, kwargs)
        changes = _derived(first, name_of(func), rest) if isinstance(first, OneHot) else None
        return real() if changes is None else replace(first, real=real, **changes)


def _derived(x: OneHot, name: str, rest: list[Any]) -> dict[str, Any] | None:
    """The fields that an op changes, if its result is still of one of the forms."""
    if x.form == "mask" and name == "permute":
        return {"axes": tuple(x.axes[axis] for axis in rest)}
    if x.form == "mask" and name == "sum" and all(type(axis) is int for axis in rest):
        return {"form": "counts"} if {x.axes[axis] for axis in rest} == {*x.axes} - {EXPERTS} else None
    if x.form == "counts" and name in ("gt", "greater", "ne") and rest == [0]:
        return {"form": "hit"}
    if x.form in ("counts", "hit") and name == "nonzero" and not any(rest):
        return {"form": "column"}
    if x.form in ("column", "list") and (name, rest) in _FLATTENINGS:
        return {"form": "list"}
    return {} if x.form in ("column", "list") and name == "tolist" else None


def lazy_one_hot(ids: Tensor, classes: int) -> OneHot:
    ids = ids.clone()
    return OneHot(
        lambda: torch.nn.functional.one_hot(ids, classes), ids, classes, (*range(ids.dim()), EXPERTS)
    )


class Sorted:
    """The elements of `ids` in the order of their experts. Each is one row.

    `expert` and `places` give each row's expert and its place along each axis of `ids`. A row that names no
    expert of the loop is not `valid`. It is computed with the first expert, and must not be stored.
    """

    def __init__(self, ids: Tensor, experts: int, classes: int | None) -> None:
        flat, device = ids.reshape(-1).long(), ids.device
        if classes is not None:
            # As in one_hot, an id that is out of range is an error.
            flat = torch.arange(classes, device=device).index_select(0, flat)
        own = flat if classes == experts else torch.where((flat >= 0) & (flat < experts), flat, 0)
        self.expert, self.order = own.sort(stable=True)
        self.valid = None if own is flat else flat.index_select(0, self.order) == self.expert
        self.ends = (own[None] <= torch.arange(experts, device=device)[:, None]).sum(1).int()
        self.places: list[Tensor] = []
        rest = self.order
        for size in ids.shape[:0:-1]:
            self.places.insert(0, rest % size)
            rest = rest // size
        self.places.insert(0, rest)

    def along(self, axis: int) -> Tensor:
        """Each row's place along an axis of its expert's mask."""
        return torch.zeros_like(self.order) if axis == EXPERTS else self.places[axis]

    def as_index(self, rows: Tensor) -> Tensor:
        """The loop never uses what a row that is not valid would index, so that may be out of range."""
        return rows if any(rows is place for place in self.places) else self.where_valid(rows, lambda: 0)

    def where_valid(self, rows: Tensor, other: Callable[[], Any]) -> Tensor:
        if self.valid is None:
            return rows
        return torch.where(self.valid.view(-1, *[1] * (rows.dim() - 1)), rows, other())
