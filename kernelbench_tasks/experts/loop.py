"""The functions that an edited loop over experts calls. Outside a trace they change nothing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn

from kernelbench_tasks.experts.body import Body
from kernelbench_tasks.experts.modules import as_one
from kernelbench_tasks.experts.routing import OneHot, lazy_one_hot
from kernelbench_tasks.experts.symbols import Count, Expert, HasRows, IsExpert, Rows, Symbol

# While a trace runs: what ends the body that is open, if that raises.
_TRACE = ContextVar[ExitStack | None]("trace", default=None)


@contextmanager
def grouping() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_TRACE.reset, _TRACE.set(stack))
        yield


def one_hot(function: Callable[..., Any]) -> Callable[..., Any]:
    def lazily(ids: Any, num_classes: int = -1) -> Any:
        is_lazy = _TRACE.get() and num_classes > 0 and not isinstance(ids, Symbol)
        return lazy_one_hot(ids, num_classes) if is_lazy else function(ids, num_classes)

    return lazily


def turns(experts: Iterable[Any]) -> Iterator[Any]:
    if (trace := _TRACE.get()) and isinstance(experts, OneHot) and experts.form in ("column", "list"):
        body = Body(experts.classes, experts)
    elif trace and isinstance(experts, range) and experts and experts == range(len(experts)):
        body = Body(len(experts))
    else:
        yield from experts
        return
    inner = trace.enter_context(ExitStack())
    inner.enter_context(body)
    yield Expert(body, isinstance(experts, OneHot) and experts.form == "column")
    inner.close()
    body.is_open = False


def numbered(experts: Iterable[Any]) -> Iterator[Any]:
    """In place of `enumerate`."""
    if not (_TRACE.get() and isinstance(experts, nn.ModuleList)):
        return enumerate(experts)
    return ((expert, item(experts, expert)) for expert in turns(range(len(experts))))


def item(holder: Any, index: Any) -> Any:
    is_expert = isinstance(holder, nn.ModuleList) and isinstance(index, Expert)
    return as_one(list(holder), index) if is_expert else holder[index]


def length(function: Callable[[Any], int]) -> Callable[[Any], Any]:
    return lambda x: Count(x.body) if isinstance(x, Rows) else function(x)


def skips(condition: Any) -> Any:
    """The body does nothing for an expert without rows, so it need not be skipped."""
    if isinstance(condition, IsExpert):
        condition.body.skip_last(condition.number)
        return False
    return False if isinstance(condition, HasRows) and condition.negated else condition


def enters(condition: Any) -> Any:
    has_rows = isinstance(condition, Count) or (isinstance(condition, HasRows) and not condition.negated)
    return has_rows or condition
