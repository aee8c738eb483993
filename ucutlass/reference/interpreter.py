"""What a program computes, in torch: exactly, in float64, or with the roundings of its kernels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ucutlass.codegen.encoding import encode_tensor, encode_torch_op
from ucutlass.compiler.lowering import Lowered
from ucutlass.language import ir
from ucutlass.language.parser import parse
from ucutlass.language.stages import Typed
from ucutlass.language.types import infer_types
from ucutlass.reference.blocks import is_real
from ucutlass.reference.float64 import in_float64
from ucutlass.reference.kinds import REFERENCES
from ucutlass.reference.terms import Arithmetic, Run
from ucutlass.runtime.values import bind, run_torch_op


def _stored(value: torch.Tensor, type: ir.TensorType, rounds: bool) -> torch.Tensor:
    dtype = getattr(torch, ir.DTYPES[type.dtype].torch)
    dtype = torch.float64 if dtype.is_floating_point and dtype.itemsize > 1 and not rounds else dtype
    moved = value.movedim(1, -1) if type.channels_last else value
    stored = moved.to(dtype, memory_format=torch.contiguous_format, copy=True)
    return stored.movedim(-1, 1) if type.channels_last else stored


@contextmanager
def _widened(typed: Typed, tensors: dict[str, torch.Tensor]) -> Iterator[None]:
    """Puts float64 copies in place of what PyTorch's ops read, and stores what they write to those.

    An op picks its kernel, and checks the type of what it overwrites, before `in_float64` sees it.
    """
    ops = (op for op in typed.program.statements if isinstance(op, ir.TorchOp) and not typed.is_view(op))
    names = ir.names_read(tuple(op.arguments for op in ops))
    read = tensors.keys() & {typed.roots.get(name, name) for name in names}
    copies = [
        (name, given, given.detach().double())
        for name in read
        if is_real(given := tensors[name]) and given.dtype != torch.float64
    ]
    tensors.update({name: wide for name, _, wide in copies})
    yield
    for _, given, wide in copies:
        # A batch norm leaves no record of its writes, so the values are compared.
        if not torch.equal(wide.nan_to_num(), given.double().nan_to_num()):
            given.detach().copy_(wide)


def execute(
    typed: Typed,
    inputs: Sequence[Any],
    params: Mapping[str, torch.Tensor],
    arithmetic: Callable[[str], Arithmetic] | None = None,
) -> list[torch.Tensor]:
    """`arithmetic` gives each stage's, by its name, and results then have their declared types.

    Without it, nothing is rounded.
    """
    program = typed.program
    given = [(param, params.get(param.attribute)) for param in program.params]
    given += [pair for pair in zip(program.inputs, inputs, strict=True) if isinstance(pair[0], ir.Tensor)]  # type: ignore[misc]
    tensors: dict[str, Any] = {}
    dims: dict[str, int] = {}
    for declared, tensor in given:
        bind(encode_tensor(declared), tensor, dims, check_dtype=False)
        tensors[declared.name] = tensor
    device = next((tensor.device for tensor in tensors.values()), torch.device("cpu"))
    rounds = arithmetic is not None
    with _widened(typed, {} if rounds else tensors), torch.no_grad() if rounds else in_float64():
        for statement in program.statements:
            if isinstance(statement, ir.TorchOp):
                run_torch_op(encode_torch_op(statement, dims, typed.read), tensors, dims, device, rounds)
                continue
            stage = typed.stages[statement.name]
            run = Run(tensors, dims, arithmetic(stage.name) if arithmetic else "exact")
            values = REFERENCES[stage.kind](stage, run).items()
            for name, result in [(name, _stored(value, typed.types[name], rounds)) for name, value in values]:
                bind(encode_tensor(ir.Tensor(name, typed.types[name])), result, dims, check_dtype=False)
                tensors[name] = tensors[name].copy_(result) if name in stage.updates else result
            tensors |= {name: tensors[of] for name, of in stage.aliases.items()}
    return [tensors[name.name] for name in program.returns]


def simulate(
    lowered: Lowered, inputs: Sequence[Any], params: Mapping[str, torch.Tensor]
) -> list[torch.Tensor]:
    """The program's results with operands rounded, sums truncated and epilogues in fp32."""
    roundings = {
        name: each.template.rounding(each.stage, each.config) for name, each in lowered.stages.items()
    }
    return execute(lowered.typed, inputs, params, roundings.__getitem__)


def interpret(
    program: str | ir.Program, *inputs: Any, params: Mapping[str, torch.Tensor] | None = None
) -> Any:
    """The program's value in float64: a tensor, or a tuple if it returns several."""
    typed = infer_types(parse(program) if isinstance(program, str) else program)
    results = execute(typed, inputs, params or {})
    return results[0] if len(results) == 1 else tuple(results)
