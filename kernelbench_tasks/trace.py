"""A problem's `forward` as a graph of aten ops, traced on the meta device."""

import inspect
import io
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from kernelbench_tasks.experts.loop import grouping
from kernelbench_tasks.loading.branches import Selections
from kernelbench_tasks.loading.constants import Constants, are_numbers
from kernelbench_tasks.loading.numbers import Numbers
from kernelbench_tasks.loading.python_draws import if_repeatable
from kernelbench_tasks.problem import Problem, user_code
from ucutlass.errors import InputError
from ucutlass.language.kinds.recurrent import GATES

_HINT = (
    "forward must run on the given inputs without reading their values: no .item() for a size or an index, "
    "no .tolist() or NumPy, "
    "and in place of an `if` on a tensor, compute both cases and blend them with a mask. "
    "A few of torch's own functions read values too, or do not run on the meta device: spell those out"
)
_SHAPE_HINT = (
    "the shape of this result depends on the data, and kernels need shapes that are known beforehand: "
    "compute on every element and multiply by a mask, or select a fixed number with topk and gather"
)
_DRAW_HINT = "draw with torch, as in torch.rand(()), or pass the number as an input"


@contextmanager
def quiet() -> Iterator[None]:
    """Silences torch, which logs and prints partial graphs when a trace fails."""
    sink = io.StringIO()
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(sink), redirect_stdout(sink):
            yield
    finally:
        logging.disable(level)


def _index_with_values(index: Any) -> Any:
    """torch would make a list into a tensor on the meta device, without its values."""
    items = np.asarray(index).tolist() if isinstance(index, np.ndarray | range) else index
    if not (isinstance(items, list | tuple) and items and are_numbers(items)):
        return index
    if all(isinstance(item, bool) for item in items):
        items = [place for place, item in enumerate(items) if item]
    return torch.tensor(items, device="cpu")


def _recurrence_results(input: torch.Tensor, hx: Any, *settings: Any) -> tuple[torch.Tensor, ...]:
    *_, bidirectional, batch_first = settings
    states = hx if isinstance(hx, list | tuple) else [hx]
    width = states[0].shape[-1] * (2 if bidirectional else 1)
    # PyTorch computes with time as the outer axis.
    steps = input.transpose(0, 1) if batch_first else input
    output = input.new_empty(*steps.shape[:2], width)
    return output.transpose(0, 1) if batch_first else output, *(s.new_empty(s.shape) for s in states)


def _stand_in(op: Any, results: Callable[..., Any]) -> Any:
    """Defines an op with the same schema, whose result shapes come from `results` without a decomposition."""
    name, schema = op._schema.name.replace("aten", "ucutlass_trace"), str(op._schema)
    torch.library.define(name, schema[schema.index("(") :])
    torch.library.register_fake(name, results)
    return getattr(torch.ops.ucutlass_trace, name.partition("::")[2]).default


_RECURRENCES = {getattr(torch, name): getattr(torch.ops.aten, name).input for name in GATES}
_BATCH_NORM = torch.ops.aten.batch_norm.default
_STAND_INS = {op: _stand_in(op, _recurrence_results) for op in _RECURRENCES.values()}
_STAND_INS[_BATCH_NORM] = _stand_in(_BATCH_NORM, lambda input, *_: torch.empty_like(input))
# A loop over experts becomes this op, which the meta device has only for aligned matrices in bf16.
_GROUPED = torch.ops.aten._grouped_mm.default
_STAND_INS[_GROUPED] = _stand_in(_GROUPED, lambda a, b, *_: a.new_empty(len(a), b.shape[-1]))


def _plain_batch_norm(*args: Any, **kwargs: Any) -> list[Any] | None:
    """The aten op's arguments, if they are clearly valid. Otherwise None, so that torch checks them."""
    bound = inspect.signature(F.batch_norm).bind(*args, **kwargs)
    bound.apply_defaults()
    x, mean, variance, weight, bias, training, momentum, eps = bound.args
    vectors = [weight, bias, mean, variance]
    if x.dim() < 2 or x.numel() <= x.shape[1] or eps <= 0 or not x.is_contiguous():
        return None
    expected = (x.shape[1:2], x.dtype, x.device)
    if any(v is None or (v.shape, v.dtype, v.device) != expected for v in vectors):
        return None
    return [x, *vectors, training, momentum, eps, torch.backends.cudnn.enabled]


def _counts(input: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0) -> Any:
    """A `bincount` of exactly `minlength` bins, so a larger value is an index out of range. Or else None."""
    if weights is not None or not minlength or input.dim() != 1:
        return None
    ids = input.long()
    return ids.new_zeros(minlength).index_add(0, ids, torch.ones_like(ids))


class _Substitutes(TorchFunctionMode):
    """Replaces the calls that the meta device serves badly.

    It keeps the numbers of `x[:, [2, 1, 0]]`, which a meta constant would lose. It
    also uses the stand-in ops, since export takes a minute to find the shapes of one LSTM.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A packed sequence takes another overload, with its weights in fourth place.
        if func in _RECURRENCES and len(args) == 9 and type(args[3]) is bool:
            return _STAND_INS[_RECURRENCES[func]](*args)
        if func is _GROUPED and len(args) == 3 and not kwargs and (args[0].dim(), args[1].dim()) == (2, 3):
            return _STAND_INS[_GROUPED](*args)
        if func is F.batch_norm and (arguments := _plain_batch_norm(*args, **kwargs)):
            return _STAND_INS[_BATCH_NORM](*arguments)
        if (
            func in (torch.bincount, torch.Tensor.bincount)
            and (counts := _counts(*args, **kwargs)) is not None
        ):
            return counts
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            index = args[1]
            # torch reads a list of lists as a tuple of indices.
            is_nested = isinstance(index, list) and any(isinstance(item, list | tuple) for item in index)
            indices = index if isinstance(index, tuple) or (is_nested and len(index) < 32) else [index]
            return func(args[0], tuple(map(_index_with_values, indices)), *args[2:])
        return func(*args, **kwargs)


@contextmanager
def as_traced() -> Iterator[None]:
    """The mode in which `forward` runs on the meta device."""
    with _Substitutes(), Selections(), Numbers(), Constants(), grouping():
        yield


def _replace_stand_ins(program: ExportedProgram) -> None:
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            for op, stand_in in _STAND_INS.items():
                for node in module.graph.find_nodes(op="call_function", target=stand_in):
                    # The graph indexes its nodes by target, so a node cannot be changed in place.
                    with module.graph.inserting_before(node):
                        real = module.graph.call_function(op, node.args)
                    real.meta = node.meta
                    node.replace_all_uses_with(real)
                    module.graph.erase_node(node)
                    real.name = node.name
            if module is not program.graph_module:
                module.recompile()


def _export(problem: Problem, default_device: AbstractContextManager[object]) -> ExportedProgram:
    model, inputs = problem.model("meta"), problem.inputs("meta")
    # One tensor given twice would be traced as one input.
    arguments = tuple(value.detach() if isinstance(value, torch.Tensor) else value for value in inputs)

    def export() -> ExportedProgram:
        # With gradients on, export would wrap a forward that switches them off in one opaque op.
        with torch.no_grad(), as_traced():
            return torch.export.export(model, arguments, strict=False)

    with default_device:
        program = if_repeatable(export)
    if program is None:
        raise InputError(f"{problem.path}: forward depends on Python's or NumPy's generator", _DRAW_HINT)
    return program


def _refuse_reading_values(program: ExportedProgram, problem: Problem) -> None:
    """export can carry `.item()` as a symbol, but no kernel can be planned around one."""
    for node in program.graph.nodes:
        if node.meta.get("unbacked_bindings"):
            lines = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
            own = [f"{file}:{line}" for file, line in lines if file.startswith(str(problem.path.parent))]
            place = own[-1] if own else problem.path
            hint = _SHAPE_HINT if isinstance(node.meta["val"], torch.Tensor | list | tuple) else _HINT
            raise InputError(f"{place}: forward depends on a tensor's values, in {node.target}", hint)


def _drop_idle_moves(program: ExportedProgram) -> None:
    """Removes `x.to(device)` and the assertion that export puts before every `to`."""
    outputs = {node for output in program.graph.find_nodes(op="output") for node in output.all_input_nodes}
    for node in list(program.graph.nodes):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)
        elif node.target in (torch.ops.aten.to.dtype_layout, torch.ops.aten.to.device):
            before, after = (
                (t.dtype, t.device, t.stride()) for t in (node.args[0].meta["val"], node.meta["val"])
            )
            copies = node.kwargs.get("copy") or any(arg is True for arg in node.args)
            if before == after and not copies and node not in outputs:
                node.replace_all_uses_with(node.args[0])
                program.graph.erase_node(node)


def trace_afresh(problem: Problem) -> ExportedProgram:
    """`trace` without its cache, for variants that are looked at once."""
    with user_code(problem, "tracing forward", _HINT), quiet():
        try:
            program = _export(problem, nullcontext())
        except RuntimeError as error:
            if "device" not in str(error):
                raise
            # forward makes a tensor on the default device. Meta is not the default from the start
            # because constants such as torch.tensor(0.5) would lose their values.
            program = _export(problem, torch.device("meta"))
    _refuse_reading_values(program, problem)
    _replace_stand_ins(program)
    _drop_idle_moves(program)
    program.graph_module.recompile()
    return program


@lru_cache(maxsize=16)
def trace(problem: Problem) -> ExportedProgram:
    """The graph, without decompositions. Callers share it and must not change it."""
    return trace_afresh(problem)
