"""Finds the intermediates that a program stores in a float type that its model does not have."""

from agent.workload import Workload
from ucutlass.language import ir
from ucutlass.language.stages import Typed
from ucutlass.language.types import infer_types


def chosen_types(typed: Typed, workload: Workload) -> dict[str, str]:
    """The type of each such tensor, by its name. A view is not listed beside its source."""
    known = (*(tensor.type for tensor in typed.program.tensors), *infer_types(workload.draft).types.values())
    usual = {type.dtype for type in known} | {"f32", "f64", *ir.INTEGER_DTYPES, *ir.TORCH_ONLY_DTYPES}
    stored = (result.name for statement in typed.program.statements for result in statement.results)
    dtypes = {name: typed.types[name].dtype for name in stored if name not in typed.roots}
    return {name: dtype for name, dtype in dtypes.items() if dtype not in usual}
