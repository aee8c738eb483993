"""A GEMM's rows that are picked from a table: the launch, the C++ for cuda/gather.cuh, and the cost."""

import math
from dataclasses import replace
from typing import NamedTuple

from ucutlass.codegen.cost import LOAD_LATENCY_S, StageCost, dram_time
from ucutlass.codegen.encoding import encode_scalar, product_of
from ucutlass.codegen.scalar_function import ELEMENTS, Scalars, Writer
from ucutlass.gpus import Gpu
from ucutlass.language import ir
from ucutlass.language.stages import Typed, TypedStage
from ucutlass.language.terms import Shape, Term
from ucutlass.runtime.plan import LaunchArguments, Operand


class Gather(NamedTuple):
    """Each row is one of the matrix `table`. Its number, `row`, comes from one element of `indices`."""

    table: str
    indices: Term
    row: Term

    def added_to(
        self, launch: LaunchArguments, batch: Shape, rows: Shape, typed: Typed
    ) -> tuple[LaunchArguments, str]:
        """The launch with the table as its first operand, and the struct that the kernel's `Config` gains."""
        scalars, (count, width) = Scalars(), typed.types[self.table].shape
        writer = Writer(scalars, {self.indices: "given"})
        writer.lines.append(f"return {writer.value(self.row)};")
        table: Operand = {"name": self.table, "view": [1, count, width], "form": "tma"}
        indices: Operand = {"name": self.indices.name, "view": [product_of(batch), product_of(rows)]}
        places = {
            "Tensor": len(launch["results"]) + len(launch["operands"]),
            "Size": len(launch["sizes"]) + len(launch["constants"]),
            "FirstScalar": len(launch["scalars"]),
            "Scalars": len(scalars.values),
        }
        members = f"""  using Index = {ELEMENTS[typed.types[self.indices.name].dtype]};
  static constexpr int {", ".join(f"k{name} = {value}" for name, value in places.items())};
{writer.function("int64_t", "row", ["float const* scalars", "int64_t given"])}"""
        gathering: LaunchArguments = {
            **launch,
            "operands": [table, *launch["operands"][1:], indices],
            "constants": [*launch["constants"], count],
            "scalars": [*launch["scalars"], *map(encode_scalar, scalars.values)],
            "checks": [self.table],
        }
        return gathering, "\n".join(["  struct Gather {", *(f"  {x}" for x in members.splitlines()), "  };"])

    def cost(
        self, plain: StageCost, stage: TypedStage, options: ir.Options, typed: Typed, gpu: Gpu
    ) -> StageCost:
        """Adds the indices. Each block reads those of its rows, and waits for them before its first load."""
        work = stage.as_gemm(dict(typed.program.dims))
        height, width, _ = options.tile or (work.m, work.n, 0)
        indices = typed.types[self.indices.name]
        each, across = ir.DTYPES[indices.dtype].size, math.ceil(work.n / width) * (options.split or 1)
        once = each * math.prod(typed.program.sizes(indices.shape))
        waves = math.ceil(work.matrices * math.ceil(work.m / height) * across / gpu.sms)
        return replace(
            plain,
            seconds=plain.seconds + waves * LOAD_LATENCY_S + dram_time(once, gpu),
            dram_bytes=plain.dram_bytes + once,
            l2_bytes=plain.l2_bytes + each * work.matrices * work.m * across,
        )
