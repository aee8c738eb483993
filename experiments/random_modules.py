"""Seeded random modules, each compared with its planned program in float64. Compiles nothing.

python -m experiments.random_modules [FIRST [COUNT]]
"""

import argparse
import copy
import itertools
import math
import random
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ucutlass.compiler.lowering import lower
from ucutlass.language.parser import parse
from ucutlass.language.printer import format_program
from ucutlass.planner.nodes import DTYPE_NAMES
from ucutlass.planner.plan import Plan, plan_graph
from ucutlass.reference.draws import held_draws
from ucutlass.reference.float64 import in_float64
from ucutlass.reference.interpreter import execute

# A module is planned at the first sizes, traced again at the second, and run at both.
SIZES = ({"B": 6, "C": 8, "M": 10, "K": 12, "N": 14}, {"B": 3, "C": 4, "M": 7, "K": 10, "N": 6})
# `{a}` and `{b}` are earlier values, `{d}` is an axis of `a`, and `{k}` a keepdim.
LINES = """
F.linear({a}, weight(N, {a}.shape[-1]), weight(N)) | {a} @ weight({a}.shape[-1], K) | {a} @ {b}.mT | {a} @ {b}
{a}.mT @ {b} | {a} @ weight({a}.shape[-1]) | F.linear({a}, weight(M, {a}.shape[-1])) | {a}.triu() @ {b}.mT
torch.einsum("...i,...i->...", {a}, {b}) | torch.einsum("a...,ab->...b", {a}, weight(len({a}), N))
F.scaled_dot_product_attention({a}, {b}, {b}, is_causal={k}) | {a} + {b} | {a} * {b} | {b} - 2 * {a}
{a} / ({b}.abs() + 1) | torch.where({a} > 0.25, {a}, {b}) | torch.maximum({a}, {b})
{a} * weight({a}.shape[-1]) | F.group_norm({a}, 2)
{a} + weight(*{a}.shape) | {a} / math.sqrt({a}.shape[-1]) | {a}.relu() | F.gelu({a}) | {a}.tanh() | -{a}
{a}.clamp(-0.5, 0.7) | {a}.tril(1) | {a}.masked_fill({b} < 0, 0.5) | {a}.sigmoid() * {a} | {a}.clone()
({a} > 0.1).to({a}.dtype) | {a} * ({b}.argmax({d}, True) + 1) | {a}.half().to({a}.dtype) | {a}.atan()
{a}.sum({d}, {k}) | {a}.mean({d}, {k}) | {a}.amax({d}, {k}) | {a}.min({d}, {k})[0] | {a}.var({d}, False, {k})
{a}.softmax({d}) | {a}.log_softmax({d}) | {a}.logsumexp({d}, {k}) | {a}.cumsum({d}) | {a}.mean()
{a}.flip({d}).cumsum({d}).flip({d}) | {a}.norm(2, {d}, {k}) | {a}.sum((0, -1), {k}) | F.mse_loss({a}, {b})
F.layer_norm({a}, {a}.shape[-1:], weight({a}.shape[-1])) | F.rms_norm({a}, {a}.shape[-2:])
layer(nn.BatchNorm1d, {a}.shape[1])({a}) | layer(nn.BatchNorm2d, {a}.shape[1])({a}) | F.instance_norm({a})
F.max_pool1d({a}, 2) | F.avg_pool1d({a}, 3, 2, 1) | F.max_pool2d({a}, 3, 2, 1) | F.avg_pool2d({a}, 2)
{a}.transpose({d}, -1) | {a}.flatten(-2) | {a}.flatten(0, 1) | {a}.unsqueeze({d}) | {a}.squeeze({d})
{a}.unflatten({d}, (2, -1)) | {a}.contiguous() | {a}.chunk(2, {d})[-1] | {a}[..., 1:] | {a}.select({d}, 0)
torch.cat([{a}, {b}], {d}) | {a}.expand(2, *{a}.shape) | {a}.reshape({b}.shape) | torch.zeros_like({a}) + {b}
{a}.relu_() | {a}.add_({b}.clone()) | {a}.mul_(0.5) | {a}[..., 0].zero_() | {a}.detach()
"""
TEMPLATES = [line.strip() for line in re.split(r" \| |\n", LINES.strip())]


class Written(nn.Module):
    """A module whose forward is `source`: statements, then its value.

    There, `weight(*shape)` is a parameter and `layer(cls, *arguments)` a submodule, made at the first call.
    """

    def __init__(self, source: str, names: list[str], sizes: Mapping[str, int], dtype: torch.dtype) -> None:
        super().__init__()
        self.source, self.names, self.sizes, self.dtype = source, names, sizes, dtype

    def forward(self, *inputs: Tensor) -> Any:
        numbers = itertools.count()

        def own(make: Callable[[], Any]) -> Any:
            name = f"p{next(numbers)}"
            if not hasattr(self, name):
                setattr(self, name, make())
            return getattr(self, name)

        def weight(*shape: int) -> Any:
            return own(lambda: nn.Parameter(torch.randn(shape, dtype=self.dtype) / 2, False))

        def layer(cls: type, *arguments: Any, **options: Any) -> Any:
            def make() -> nn.Module:
                made = cls(*arguments, **options).to(self.dtype).train(self.training).requires_grad_(False)
                for tensor in filter(torch.is_floating_point, made.state_dict().values()):
                    tensor.uniform_(0.2, 1)
                return made

            return own(make)

        scope = {"torch": torch, "F": F, "nn": nn, "math": math, "weight": weight, "layer": layer}
        scope |= {**self.sizes, **dict(zip(self.names, inputs, strict=True))}
        *statements, value = self.source.split("; ")
        exec("\n".join(statements), scope)
        return eval(f"({value})", scope)


def _draw(declared: str, sizes: Mapping[str, int], dtype: torch.dtype) -> Tensor:
    """`declared` is a letter or a digit for each axis, after the name of a type if it has its own."""
    kind, _, axes = declared.rpartition(" ")
    shape, dtype = [sizes.get(axis) or int(axis) for axis in axes], getattr(torch, kind, dtype)
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    return torch.randint(2 if dtype == torch.bool else 3, shape).to(dtype)


def _built(
    source: str, inputs: Mapping[str, str], sizes: Mapping[str, int], dtype: torch.dtype, training: bool
) -> tuple[nn.Module, list[Tensor], list[Tensor]]:
    torch.manual_seed(0)
    module = Written(source, list(inputs), sizes, dtype).train(training)
    tensors = [_draw(declared, sizes, dtype) for declared in inputs.values()]
    return module, tensors, tree_leaves(module(*copy.deepcopy(tensors)))


def agreed_plan(
    source: str, dtype: torch.dtype = torch.float32, training: bool = False, **inputs: str
) -> Plan:
    """Returns the plan, after checking that it parses back, is legal and agrees with PyTorch."""
    built = [_built(source, inputs, sizes, dtype, training) for sizes in SIZES]
    full, second = (torch.export.export(module, tuple(given), strict=False) for module, given, _ in built)
    plan = plan_graph(full, second)
    text = format_program(plan.program)
    assert parse(text) == plan.program, text
    typed = lower(plan.program).typed
    for module, given, eager in built:
        assert [typed.types[r.name].dtype for r in plan.program.returns] == [
            DTYPE_NAMES[t.dtype] for t in eager
        ]
        sides = []
        for is_ours in (False, True):
            own = copy.deepcopy(module).double()
            tensors = [t.to(torch.float64 if t.is_floating_point() else t.dtype, copy=True) for t in given]
            with held_draws(1), in_float64():
                results = execute(typed, tensors, own.state_dict()) if is_ours else own(*tensors)
            sides.append([*tree_leaves(results), *own.buffers(), *tensors])
        torch.testing.assert_close(*sides, rtol=1e-7, atol=1e-7, equal_nan=True, msg=(text + "{}").format)
    return plan


def random_module(seed: int) -> dict[str, Any]:
    """The arguments of `agreed_plan`. A line is kept if PyTorch runs it at both sizes, to the same ranks."""
    rng = random.Random(seed)
    shape = rng.choice(["MK", "MK", "BMK", "BCK", "BCMK", "1K", "M1K", "BC1K"])
    inputs = {"v0": shape, "v1": rng.choice([shape, shape[1:], shape[:-1] + "1"])}
    dtype = rng.choice([torch.float32] * 4 + [torch.float16, torch.bfloat16])
    training, lines, ranks = rng.random() < 0.5, list[str](), [len(axes) for axes in inputs.values()]
    for _ in range(rng.randint(4, 16)):
        a, b = (len(ranks) - 1 if rng.random() < share else rng.randrange(len(ranks)) for share in (0.7, 0.2))
        axis, keep = rng.randrange(-ranks[a], ranks[a] or 1), rng.random() < 0.5
        line = f"v{len(ranks)} = " + rng.choice(TEMPLATES).format(a=f"v{a}", b=f"v{b}", d=axis, k=keep)
        source = "; ".join([*lines, line, f"v{len(ranks)}"])
        try:
            full, small = (_built(source, inputs, sizes, dtype, training)[2][0] for sizes in SIZES)
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        if [size == 1 for size in full.shape] == [size == 1 for size in small.shape] and small.numel():
            lines.append(line)
            ranks.append(full.dim())
    result = f"v{len(ranks) - 1} * 2, v{rng.randrange(len(ranks))}"
    return {"source": "; ".join([*lines, result]), "dtype": dtype, "training": training, **inputs}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=300)
    first, count = vars(parser.parse_args()).values()
    warnings.simplefilter("ignore")
    failures = 0
    for seed in range(first, first + count):
        module = random_module(seed)
        try:
            agreed_plan(**module)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {module}\n{type(error).__name__}: {str(error)[-1200:]}\n", flush=True)
    print(f"{count - failures} of {count} modules agree with their programs")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
