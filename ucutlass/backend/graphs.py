"""A graph from torch.compile as a callable. It has a plan for each set or range of sizes."""

import contextlib
import logging
import operator
import os
from collections.abc import Callable, Iterator, Sequence, Set
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.utils._pytree import tree_unflatten

from ucutlass.backend.compiled_partition import Choices, CompiledPartition
from ucutlass.backend.fast_paths import DECOMPOSITIONS
from ucutlass.backend.partition import ops_of, partition
from ucutlass.backend.placement import Placement, record, warn_once
from ucutlass.backend.size_ranges import (
    DependsOnSizes,
    Range,
    Sizes,
    Symbols,
    Traces,
    example_of,
    ranges_around,
)
from ucutlass.planner.nodes import arguments_of, function_of
from ucutlass.runtime.devices import device_for

MAX_PLANS = 64
OTHER_TENSOR = "a tensor of another class or layout"
TOO_MANY_PLANS = f"a graph has been planned for {MAX_PLANS} sets of sizes, and others stay with PyTorch"
NO_GPU = "tensors on the CPU stay with PyTorch; move them to a GPU, or set UCUTLASS_EMULATE=1"
_CONVERT = torch.ops.prims.convert_element_type.default


class _OfTensors(nn.Module):
    """The graph with its other arguments, such as sizes, fixed."""

    def __init__(self, graph: fx.GraphModule, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.inner, self.fixed = graph, [None if isinstance(a, Tensor) else (a,) for a in arguments]

    def forward(self, *tensors: Tensor) -> Any:
        waiting = iter(tensors)
        return self.inner(*(fixed[0] if fixed else next(waiting) for fixed in self.fixed))


def _is_weight(node: fx.Node, tensor: Tensor) -> bool:
    """A batch norm writes its running vectors and leaves no record, so nothing derived from those is kept."""
    is_buffer = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type") and tensor.dim() > 1
    return isinstance(tensor, nn.Parameter) or bool(is_buffer)


def _is_number(node: fx.Node) -> bool:
    """torch.compile passes a float that may change as a tensor, and reads it back with item().

    AOTAutograd converts that tensor instead.
    """
    if (given := node.meta.get("grapharg")) is not None:
        return given.pass_arg_as_tensor and all(user.target == "item" for user in node.users)
    x, uses = example_of(node), {user.target for user in node.users}
    return uses == {_CONVERT} and (x.dim(), x.dtype, x.device.type) == (0, torch.float64, "cpu")


def _device(tensors: Sequence[Tensor]) -> torch.device:
    return max(tensors, key=lambda tensor: (tensor.is_cuda, tensor.dim())).device


def why_eager(arguments: Sequence[Any]) -> str:
    """Why a call with these arguments stays with PyTorch, or else an empty string."""
    if not (tensors := [each for each in arguments if isinstance(each, Tensor)]):
        return "it reads no tensor"
    if any(type(t) not in (Tensor, nn.Parameter) or t.layout != torch.strided for t in tensors):
        return OTHER_TENSOR
    kind = _device(tensors).type
    return "" if kind == "cuda" or (kind == "cpu" and os.environ.get("UCUTLASS_EMULATE") == "1") else NO_GPU


def _has_a_value_for_each_key(node: fx.Node) -> bool:
    """export does not check this of attention, and so lets sizes pass that the model cannot run at."""
    if function_of(node) != "scaled_dot_product_attention":
        return True
    return len({arguments_of(node)[name].meta["val"].shape[-2] for name in ("key", "value")}) == 1


@contextlib.contextmanager
def _without_error_log() -> Iterator[None]:
    """torch logs a traceback for sizes that do not fit, and the user never asked for these."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def _with_partitions(
    source: fx.GraphModule, traces: Traces, weights: Set[fx.Node], device: torch.device, choices: Choices
) -> fx.GraphModule:
    """Its first argument has the values of the symbols."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    sizes, parts = graph.placeholder("symbol_sizes"), partition(source.graph, device)
    # This may raise DependsOnSizes, and so comes before anything is recorded.
    ours = {
        n: CompiledPartition(part, traces, weights, choices) for n, part in enumerate(parts) if part.outputs
    }

    def keep(nodes: Sequence[fx.Node]) -> None:
        for node in nodes:
            copies[node] = traces.copy(node, graph, copies, sizes)

    keep(source.graph.find_nodes(op="placeholder"))
    for number, part in enumerate(parts):
        if part.fallback_reason:
            keep(part.nodes)
            record(Placement(ops_of(part.nodes), (part.fallback_reason,)))
        elif part.outputs:
            source.add_module(f"partition_{number}", ours[number])
            call = graph.call_module(f"partition_{number}", (sizes, *(copies[node] for node in part.sources)))
            for at, node in enumerate(part.outputs):
                copies[node] = graph.call_function(operator.getitem, (call, at))
        keep(part.views)
    keep([source.graph.output_node()])
    return fx.GraphModule(source, graph)


class CompiledGraph:
    def __init__(self, module: fx.GraphModule, choices: Choices) -> None:
        self.eager, self.choices, self.symbols = module, choices, Symbols(module.graph)
        # By the arguments' sizes, or by the reason for which the graph stays with PyTorch.
        self.plans: dict[object, Callable[..., Any]] = {}
        # Each plan for a range, after that range and the floats and remainders that it was made for.
        self.ranges: list[tuple[Range, list[Any], Callable[..., Any]]] = []
        # The new sets of sizes that got no range, since the last one that did.
        self.misses = 0
        self.placeholders = module.graph.find_nodes(op="placeholder")
        self.numbers = list(map(_is_number, self.placeholders))
        # export would hide all that lies between two switches of the gradient mode in one opaque op.
        self.switches = [node for node in module.graph.nodes if node.target is torch._C._set_grad_enabled]

    def __call__(self, *arguments: Any) -> Any:
        values = [a.item() if number else a for a, number in zip(arguments, self.numbers, strict=True)]
        key: object = why_eager(values)
        if not key and (ranged := self._in_a_range(values)):
            return ranged(*arguments)
        if not key:
            key = tuple((v.shape, v.stride()) if isinstance(v, Tensor) else repr(v) for v in values)
            if key not in self.plans and (ranged := self._new_range(values)):
                return ranged(*arguments)
            key = key if key in self.plans or len(self.plans) < MAX_PLANS else TOO_MANY_PLANS
        if key not in self.plans and isinstance(key, str):
            self.plans[key] = self._fall_back(key, warn=key in (NO_GPU, TOO_MANY_PLANS))
        elif key not in self.plans:
            self.plans[key] = self._specialised(values)
        return self.plans[key](*arguments)

    def _fixed(self, values: Sequence[Any], sizes: Sizes) -> list[Any]:
        return [value for value in values if isinstance(value, float)] + self.symbols.remainders(sizes)

    def _in_a_range(self, values: Sequence[Any]) -> Callable[..., Any] | None:
        if not self.ranges:
            return None
        fixed = self._fixed(values, sizes := self.symbols.sizes(values))
        return next((plan for served, own, plan in self.ranges if own == fixed and served.holds(sizes)), None)

    def _new_range(self, values: Sequence[Any]) -> Callable[..., Any] | None:
        """A range may fail only at some sizes, as where a slice has one element. Tries then become rarer."""
        sizes = self.symbols.sizes(values)
        if sizes and self.misses.bit_count() <= 1 and len(self.ranges) < MAX_PLANS:
            for wanted in ranges_around(sizes, lambda each: bool(self._probed(each, values))):
                with contextlib.suppress(DependsOnSizes):
                    if probed := self._probed(wanted, values):
                        plan = self._planned(values, *probed)
                        self.ranges.append((wanted, self._fixed(values, sizes), plan))
                        self.misses = 0
                        return plan
        self.misses += 1
        return None

    def _probed(
        self, wanted: Range, values: Sequence[Any]
    ) -> tuple[list[ExportedProgram], list[Sizes]] | None:
        """The traces at the call's sizes and at two others of the range, and those sizes."""
        for others in wanted.probes():
            # export's errors have no common base.
            with contextlib.suppress(Exception), _without_error_log():
                exports = [self._export(self.symbols.arguments_at(each, values)) for each in others]
                if all(_has_a_value_for_each_key(node) for each in exports for node in each.graph.nodes):
                    return [self._export(values), *exports], [wanted.planned, *others]
        return None

    def _fall_back(self, reason: str, warn: bool = False) -> Callable[..., Any]:
        if warn:
            warn_once(reason)
        record(Placement(ops_of(list(self.eager.graph.nodes)), (reason,)))
        return self.eager

    def _export(self, values: Sequence[Any]) -> ExportedProgram:
        def converted(x: Any, dtype: torch.dtype) -> Tensor:
            return (
                x.to(dtype) if isinstance(x, Tensor) else torch.full((), x.item(), dtype=dtype, device=device)
            )

        device = _device([value for value in values if isinstance(value, Tensor)])
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in self.eager.graph.nodes:
            if node not in self.switches:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta, copies[node].type = {}, None
                if node.target is _CONVERT:
                    copies[node].target = converted
                elif not node.kwargs:
                    copies[node].target = DECOMPOSITIONS.get(node.target, node.target)
        fixed = [
            SimpleNamespace(item=lambda value=value: value) if number else value
            for value, number in zip(values, self.numbers, strict=True)
        ]
        module = _OfTensors(fx.GraphModule(self.eager, graph), fixed)
        with torch.no_grad():
            exported = torch.export.export(
                module, tuple(t.detach() for t in values if isinstance(t, Tensor)), strict=False
            )
        for node in list(exported.graph.nodes):
            if function_of(node) == "_assert_tensor_metadata":
                exported.graph.erase_node(node)
        return exported

    def _specialised(self, values: Sequence[Any]) -> Callable[..., Any]:
        try:
            exported = self._export(values)
        except Exception as error:  # export's errors have no common base.
            cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
            return self._fall_back(f"torch.export cannot trace it: {cause}")
        return self._planned(values, [exported], [{}])

    def _planned(
        self, values: Sequence[Any], traced: Sequence[ExportedProgram], sizes: Sequence[Sizes]
    ) -> Callable[..., Any]:
        places = [at for at, value in enumerate(values) if isinstance(value, Tensor)]
        exported, tensors = traced[0], [values[at] for at in places]
        device_for(device := _device(tensors), "sm_80", [[8, 0]])
        traces, symbols = (
            Traces([each.graph for each in traced], sizes),
            {name: self.symbols.places[name] for name in sizes[0]},
        )
        given = exported.graph.find_nodes(op="placeholder")
        specs = exported.graph_signature.input_specs[: -len(tensors)]
        lifted = [{**exported.state_dict, **exported.constants}[str(spec.target)] for spec in specs]
        pairs = zip(given[len(lifted) :], places, strict=True)
        weights = {node for node, at in pairs if _is_weight(self.placeholders[at], values[at])}
        module = _with_partitions(exported.graph_module, traces, weights, device, self.choices)
        layout, mode = exported.call_spec.out_spec, [node.args[0] for node in self.switches[-1:]]

        def run(*arguments: Any) -> Any:
            with torch.no_grad():
                now = {name: arguments[at] for name, at in symbols.items()}
                results = module(now, *lifted, *(arguments[at] for at in places))
            for enabled in mode:
                torch.set_grad_enabled(bool(enabled))
            return tree_unflatten(results, layout)

        return run
