"""Checks a program's names, types and shapes. Knows nothing of any GPU."""

import contextlib
from dataclasses import replace

from ucutlass.errors import ProgramError
from ucutlass.language import ir
from ucutlass.language.decisions import with_exact_terms
from ucutlass.language.kinds import KINDS
from ucutlass.language.layouts import view_strides
from ucutlass.language.names import closest, names_in
from ucutlass.language.scope import Scope
from ucutlass.language.stages import Typed, TypedStage
from ucutlass.language.terms import is_host_scalar
from ucutlass.language.weights import weight_only

TORCH_CONSTANTS = frozenset(
    {"device", "strided", "contiguous_format", "preserve_format", "channels_last", "channels_last_3d"}
    | {dtype.torch for dtype in ir.DTYPES.values()}
)


def _check_argument(scope: Scope, argument: ir.Argument, tensors: bool = True) -> None:
    if isinstance(argument, tuple):
        for item in argument:
            _check_argument(scope, item, tensors)
    elif isinstance(argument, ir.TorchConstant) and argument.name not in TORCH_CONSTANTS:
        hint = closest(argument.name, sorted(TORCH_CONSTANTS))
        raise ProgramError(f"unknown constant torch.{argument.name}", hint, argument.span)
    elif isinstance(argument, ir.Expr) and not is_host_scalar(argument, scope.bound_dims):
        if not (tensors and isinstance(argument, ir.Name)):
            hint = "an argument is a tensor's name, a literal, or arithmetic on numbers and dimensions"
            raise ProgramError("this cannot be an argument", hint, argument.span)
        scope.read(argument.name, argument.span)


def _keeps_elements(op: ir.TorchOp, result: ir.TensorType, source: ir.TensorType) -> bool:
    """A view may read bytes as another type."""
    is_bytes = op.function == "view" and ir.DTYPES[result.dtype].size == ir.DTYPES[source.dtype].size == 1
    return result.dtype == source.dtype or (is_bytes and source.dtype in ("u8", ir.PAIRS))


def _type_torch_op(scope: Scope, op: ir.TorchOp) -> None:
    """A view moves no data, and shares the memory of its source."""
    _check_argument(scope, op.arguments)
    source = op.args[0].name if op.args and isinstance(op.args[0], ir.Name) else ""
    for result in op.results:
        scope.declare(result.name, result.type, result.span)
    if source in scope.types and all(_keeps_elements(op, r.type, scope.types[source]) for r in op.results):
        extents = scope.program.extents
        layout = extents(scope.types[source].shape), scope.strides[source]
        views = {r.name: view_strides(op, *layout, extents(r.type.shape)) for r in op.results}
        if None not in views.values():
            scope.strides |= {name: strides or () for name, strides in views.items()}
            scope.roots |= dict.fromkeys(views, scope.root(source))
            return
    # The op may write to any tensor, so none is still known to be triangular.
    scope.triangles.clear()


def check_types(program: ir.Program) -> tuple[Typed, list[ProgramError]]:
    """The statements that are well typed, and the errors of the others.

    A statement that reads the result of a faulty one is skipped, since it would only repeat that error.
    """
    scope, errors = Scope(program), list[ProgramError]()
    stages: dict[str, TypedStage] = {}
    statements, unknown = list[ir.Statement](), set[str]()

    for tensor in program.tensors:
        with ProgramError.noted_in(errors):
            scope.declare(tensor.name, tensor.type, tensor.span)
    for item in (item for item in program.inputs if isinstance(item, ir.Fixed)):
        with ProgramError.noted_in(errors):
            _check_argument(scope, item.value, tensors=False)
    ProgramError.raise_any(errors)

    for statement in program.statements:
        if not (unknown and unknown.intersection(names_in(statement))):
            with ProgramError.noted_in(errors):
                if isinstance(statement, ir.Stage):
                    stages[statement.name] = KINDS[statement.kind].type(scope, statement)
                else:
                    _type_torch_op(scope, statement)
                statements.append(statement)
                continue
        scope.used.update(names_in(statement))
        for result in (result for result in statement.results if result.name not in scope.types):
            unknown.add(result.name)
            if result.type:
                with contextlib.suppress(ProgramError):
                    scope.declare(result.name, result.type, result.span)
                    unknown.remove(result.name)

    for name in (name for name in program.returns if name.name not in unknown):
        with ProgramError.noted_in(errors):
            scope.read(name.name, name.span)
    # After a misspelt name, the tensor that was meant would seem unused.
    for result in () if errors else (result for stage in program.stages for result in stage.results):
        if result.name not in scope.used:
            errors.append(
                ProgramError(f"{result.name} is never used", "return it, or remove it", result.span)
            )
    checked = replace(program, statements=tuple(statements)) if errors else program
    stages = with_exact_terms(statements, stages)
    weights = weight_only(checked, scope.types, scope.roots)
    typed = Typed(checked, scope.types, scope.strides, scope.roots, stages, frozenset(scope.used), weights)
    return typed, errors


def infer_types(program: ir.Program) -> Typed:
    typed, errors = check_types(program)
    ProgramError.raise_any(errors)
    return typed
