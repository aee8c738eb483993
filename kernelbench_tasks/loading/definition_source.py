"""Writes one workload of a definition as a problem in KernelBench's format.

The reference comes first, so an error names its line. Each axis is a constant, for `--set` and for shrinking.
"""

import ast
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import torch

from kernelbench_tasks.loading import source
from kernelbench_tasks.loading.definitions import Case, Definition, Scalar, Stored, TensorSpec
from kernelbench_tasks.loading.scopes import bound_names
from ucutlass.errors import InputError

# SOL-ExecBench calibrates its tolerances on inputs whose distribution follows from their names. Each row has
# a pattern for the name, words that the description may hold instead, the least rank, and the values in terms
# of a normal draw `x`. The facts are from NVIDIA/SOL-ExecBench.
_DISTRIBUTIONS = (
    (r"(.*norm\d*|.*_norm)_weight|norm_weight", None, 0, "_torch.ones_like(x)"),
    (r"(.*norm\d*|.*_norm)_bias|norm_bias", None, 0, "_torch.zeros_like(x)"),
    ("(attention|causal)_mask", "(?=.*attention mask).*causal", 2, "_torch.full_like(x, {lowest}).triu(1)"),
    ("(x|text|aspect_ratio|drop|attention)_mask", None, 0, "(x > 0).float()"),
    ("cos|cos_cached|rope_cos", None, 0, "x.cos()"),
    ("sin|sin_cached|rope_sin", None, 0, "x.sin()"),
    (r"(.*_)?(rstd|std|variance|var)\d*", None, 0, "x.abs() + 0.1"),
    ("A_cumsum", None, 1, "(-0.1 * _torch.rand_like(x)).cumsum(-1)"),
    ("A_log", None, 0, "-1.0 - 4.0 * _torch.rand_like(x)"),
    ("A", None, 0, "-0.001 - 0.999 * _torch.rand_like(x)"),
    ("g", None, 0, "-5.0 * _torch.rand_like(x)"),
    ("(attn|attention|routing)_weights", "(?=.*softmax).*output", 1, "x.softmax(-1)"),
    (r"(weight|.*_(weights?|projs?|weight_matrix))\d*", None, 2, "x / x.shape[-1] ** 0.5"),
)
_OWN_NAMES = {"Model", "get_inputs", "get_init_inputs", "x", "custom"}
_ARITHMETIC = (
    ast.Expression,
    ast.BinOp,
    ast.UnaryOp,
    ast.operator,
    ast.unaryop,
    ast.Constant,
    ast.Name,
    ast.Load,
)

_PROBLEM = """{reference}


import torch as _torch

_draw_custom = {entry}
{axes}


class Model(_torch.nn.Module):
    def forward(self, {arguments}):
        return _run({given})


_run = run


def get_init_inputs():
    return []


def get_inputs():
    custom = {custom}
    return [
{inputs}
    ]
"""


class _Writer:
    def __init__(self, definition: Definition, case: Case, path: Path) -> None:
        self.definition, self.case, self.path = definition, case, path
        own = bound_names(source.parse(definition.reference, path).body)
        if missing := {"run", definition.custom_inputs_entrypoint or "run"} - own:
            raise InputError(f"{path}: the reference does not define {missing.pop()}", "add that function")
        self.names = {name: f"axis_{name}" if name in own | _OWN_NAMES else name for name in definition.axes}

    def size(self, text: str | int) -> str:
        """Arithmetic on axes and numbers, and nothing else."""
        tree = source.parse(str(text).strip(), self.path)
        for node in (
            node for statement in tree.body for node in ast.walk(statement) if node is not statement
        ):
            if not isinstance(node, _ARITHMETIC) or (
                isinstance(node, ast.Name) and node.id not in self.names
            ):
                hint = f"use numbers and the axes {', '.join(self.names)}"
                raise InputError(f"{self.path}: {text!r} is not a size", hint)
            if isinstance(node, ast.Name):
                node.id = self.names[node.id]
        return ast.unparse(tree)

    def axes(self) -> Iterator[str]:
        for name, axis in sorted(self.definition.axes.items(), key=lambda item: item[1].type == "expr"):
            given = {"const": axis.value, "var": self.case.axes.get(name), "expr": axis.expression}[axis.type]
            if given is None:
                raise InputError(f"{self.path}: the axis {name} has no value", "give it one in the workload")
            yield f"{self.names[name]} = {self.size(given)}"

    def custom(self) -> str:
        if not any(each.type == "custom" for each in self.case.inputs.values()):
            return "None"
        if not self.definition.custom_inputs_entrypoint:
            raise InputError(
                f"{self.path} has custom inputs", "name their function in custom_inputs_entrypoint"
            )
        given = {
            name: _literal(each.value) for name, each in self.case.inputs.items() if isinstance(each, Scalar)
        }
        pairs = ", ".join(
            f"{name!r}: {value}" for name, value in (self.case.axes | self.names | given).items()
        )
        return f"_draw_custom({{{pairs}}}, _torch.empty(()).device)"

    def stored(self, where: Stored) -> str:
        """A path is relative to the data set's root, which is some folder above the definition."""
        found = next((file for folder in self.path.parents if (file := folder / where.path).is_file()), None)
        if not found:
            hint = "download the data set's blobs into a folder above the definition"
            raise InputError(f"{self.path}: the workload reads {where.path}, which is missing", hint)
        return f"__import__('safetensors.torch').torch.load_file({str(found)!r})[{where.tensor_key!r}]"

    def random(self, name: str, spec: TensorSpec) -> str:
        dtype = getattr(torch, spec.dtype, None)
        if not isinstance(dtype, torch.dtype) or spec.shape is None or "float4" in spec.dtype:
            what = "scalar" if spec.shape is None else f"{spec.dtype} tensor"
            raise InputError(
                f"{self.path}: {name} is a random {what}", "give it a value, or draw it as custom"
            )
        sizes = list(map(self.size, spec.shape))
        shape, cast = f"[{', '.join(sizes)}]", f".to(_torch.{spec.dtype})"
        if not dtype.is_floating_point:
            low, high = {torch.bool: (0, 2), torch.int8: (-128, 128)}.get(dtype, (-1024, 1024))
            return f"_torch.randint({low}, {high}, {shape}){cast}"
        values = "x.clamp(-2.0, 2.0)" if dtype.itemsize == 1 else _distribution(name, spec, sizes)
        return f"(lambda x: {values.format(lowest=torch.finfo(dtype).min)})(_torch.randn({shape})){cast}"

    def input(self, name: str, spec: TensorSpec) -> str:
        match self.case.inputs.get(name):
            case Scalar(value=value):
                return _literal(value)
            case Stored() as where:
                return self.stored(where)
            case where if where and where.type == "custom":
                return f"custom[{name!r}]"
        return self.random(name, spec)


def _literal(value: float) -> str:
    return ast.unparse(source.literal(value))


def _distribution(name: str, spec: TensorSpec, sizes: list[str]) -> str:
    for pattern, words, rank, values in _DISTRIBUTIONS:
        is_named = re.fullmatch(pattern, name) or (words and re.search(words, spec.description or "", re.I))
        if is_named and len(sizes) >= rank and ("triu" not in values or sizes[-1] == sizes[-2]):
            return values
    return "x"


def problem_source(definition: Definition, case: Case, path: Path, drawn: Collection[int] = ()) -> str:
    """The scalars at the places `drawn` differ in each draw, so the model takes them as tensors."""
    writer = _Writer(definition, case, path)
    axes, custom = "\n".join(writer.axes()), writer.custom()
    given, inputs = list(definition.inputs), [writer.input(*item) for item in definition.inputs.items()]
    for at in drawn:
        given[at], inputs[at] = f"{given[at]}.item()", f"_torch.full((), {inputs[at]}, dtype=_torch.float32)"
    return _PROBLEM.format(
        reference=definition.reference.rstrip(),
        entry=definition.custom_inputs_entrypoint,
        axes=axes,
        arguments=", ".join(definition.inputs),
        given=", ".join(given),
        custom=custom,
        inputs="\n".join(f"        {each}," for each in inputs),
    )
