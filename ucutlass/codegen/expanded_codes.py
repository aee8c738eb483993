"""The launch that expands quantised weights to the type of A. See cuda/expand_codes.cuh."""

from dataclasses import dataclass

from ucutlass.codegen.block_scales import Prepared, Preparer
from ucutlass.codegen.encoding import product_of, split_length
from ucutlass.codegen.gemm import sizes_along_k
from ucutlass.codegen.layouts import PackedLayout
from ucutlass.codegen.rules import MAX_EXTENT
from ucutlass.codegen.scalar_function import ELEMENTS
from ucutlass.codegen.source import TranslationUnit
from ucutlass.codegen.template import Read
from ucutlass.language import ir
from ucutlass.language.kinds.gemm_codes import TABLES, Codes
from ucutlass.language.precisions import PRECISIONS
from ucutlass.runtime.plan import LaunchArguments


@dataclass(frozen=True)
class CodesExpander(Preparer):
    """`table_dtypes` are those in which the tables of the `codes` are stored."""

    codes: Codes
    table_dtypes: tuple[str, ...]
    for_b = None

    def _config(self, wide: str) -> str:
        codes = self.codes
        types = {
            role: ELEMENTS[dtype] for (role, _), dtype in zip(codes.tables, self.table_dtypes, strict=True)
        }
        tables = "\n".join(f"  using {role.capitalize()} = {types.get(role, 'void')};" for role in TABLES)
        return f"""struct Config {{
  using Code = {ELEMENTS[codes.dtype]};
  static constexpr int kBits = {codes.bits}, kZero = {codes.zero};
{tables}
  using Table = {ELEMENTS[codes.table_dtype]};
  using Wide = {ELEMENTS[wide]};
}};"""

    def launch(self, stage: Prepared) -> tuple[str, LaunchArguments, TranslationUnit]:
        gemm, codes, mode = stage.gemm, self.codes, PRECISIONS[stage.gemm.precision]
        is_split, lines = mode.parts == 2, [product_of(stage.batch), product_of(stage.rows)]
        length = split_length(gemm.k_dim) if is_split else gemm.k_dim
        stored = [stage.codes._replace(columns=(codes.stored_k,))]
        stored += [stage.codes._replace(name=name, columns=(codes.groups,)) for _, name in codes.tables]
        launch: LaunchArguments = {
            "derive": sizes_along_k(gemm),
            "results": [
                {
                    "name": Read(stage.name, PackedLayout(mode.element, True) if is_split else None).stored,
                    "dtype": ir.DTYPES[mode.element].torch,
                    "shape": [*stage.batch, *stage.rows, length],
                    "aligned": True,
                    "view": [*lines, length],
                }
            ],
            "operands": [each.operand("any") for each in stored],
            "sizes": [*lines, gemm.k_dim, codes.group or gemm.k_dim],
            "scalars": [],
            "max_size": MAX_EXTENT,
        }
        comment = f"Expands quantised weights to {gemm.dtype}."
        unit = TranslationUnit(
            comment, ("expand_codes.cuh",), self._config(gemm.dtype), "ExpandCodes<Config>"
        )
        return "expand", launch, unit

    def moved_bytes(self, stage: Prepared) -> int:
        (matrices, rows), k, codes = stage.lines, stage.gemm.k, self.codes
        tables = -(-k // (codes.group or k)) * sum(ir.DTYPES[dtype].size for dtype in self.table_dtypes)
        return matrices * rows * (k * codes.bits // 8 + tables + k * ir.DTYPES[stage.gemm.dtype].size)
