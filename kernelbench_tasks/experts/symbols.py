"""What the body of a loop over experts holds in place of tensors, while it runs once for all of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

_OPERATORS = (
    *(f"__{side}{op}__" for op in ("add", "sub", "mul", "truediv", "pow", "matmul") for side in ("", "r")),
    *(f"__{op}__" for op in ("neg", "getitem", "eq", "ne", "lt", "le", "gt", "ge")),
)


class NotGrouped(Exception):
    """The loop does something that cannot be done for all experts at once."""

    def __init__(self, what: str) -> None:
        super().__init__(f"a loop over experts is traced for all of them at once, and cannot use {what}")


def name_of(function: Any) -> str:
    """Gives `torch.mul`, `Tensor.mul` and `Tensor.__mul__` one name."""
    name: str = getattr(function, "__name__", "")
    return name[2:-2] if name.startswith("__") else name


class Symbol(ABC):
    """It has a tensor's methods, and passes each call to `apply`."""

    __hash__ = None  # type: ignore[assignment]

    @abstractmethod
    def apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (*args, *(kwargs or {}).values())
        leaves = (leaf for each in given for leaf in (each if isinstance(each, list | tuple) else [each]))
        return next(leaf for leaf in leaves if isinstance(leaf, Symbol)).apply(func, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(member := getattr(Tensor, name)):
            return lambda *args, **kwargs: self.apply(member, (self, *args), kwargs)
        return self.apply(getattr, (self, name), {})

    def __bool__(self) -> bool:
        raise NotGrouped("a branch that does more than skip an expert without rows")

    def __iter__(self) -> Any:
        raise NotGrouped("a loop over its rows")


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *args: self.apply(getattr(Tensor, name), (self, *args), {})


for _name in _OPERATORS:
    setattr(Symbol, _name, _operator(_name))


class LoopBody(Protocol):
    def apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def skip_last(self, number: int) -> None: ...


@dataclass(eq=False)
class Local(Symbol):
    """A value of one loop's body."""

    body: LoopBody

    def apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.body.apply(func, args, kwargs)


@dataclass(eq=False)
class Expert(Local):
    """The loop's variable. A row of `nonzero` is a vector of one element, and as an index keeps an axis."""

    is_vector: bool = False

    def _as_number(self, *_: Any) -> Any:
        raise NotGrouped("its variable as a number, or as an index into a list")

    __index__ = __int__ = __float__ = __format__ = __floordiv__ = __mod__ = _as_number


class Count(Local):
    """The number of an expert's rows, or a positive multiple of it."""


@dataclass(eq=False)
class HasRows(Local):
    """A condition: whether the expert has rows or, if `negated`, has none."""

    negated: bool = False


@dataclass(eq=False)
class IsExpert(Local):
    """A condition: whether the loop's variable is this number."""

    number: int


@dataclass(eq=False)
class Mask(Local):
    """Where the routing's ids name the expert. `axes` are those of the ids, in the mask's order."""

    axes: tuple[int, ...]


@dataclass(eq=False)
class Rows(Local):
    """The rows of all experts, one after the other along the first axis."""

    tensor: Tensor


@dataclass(eq=False)
class Stacked(Local):
    """A tensor for each expert, along a new first axis."""

    tensor: Tensor
