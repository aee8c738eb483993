"""A gemm's quantised operands in torch."""

import torch

from ucutlass.language.kinds.gemm import GemmStage
from ucutlass.language.kinds.gemm_codes import Codes
from ucutlass.language.precisions import BLOCK_FORMATS
from ucutlass.reference.blocks import block_values
from ucutlass.reference.terms import Run


def _unpacked(stored: torch.Tensor, codes: Codes) -> torch.Tensor:
    if codes.bits == 8:
        return stored
    # A shift of a signed byte keeps its sign.
    return torch.stack((stored << 4 >> 4, stored >> 4), -1).flatten(-2)


def _along_k(gemm: GemmStage, side: int, run: Run, name: str) -> torch.Tensor:
    """An operand or one of its tables, with K last."""
    tensor = run.tensors[name]
    return tensor if (gemm.node.a, gemm.node.b)[side].transposed == bool(side) else tensor.mT


def _tables(gemm: GemmStage, side: int, run: Run) -> dict[str, torch.Tensor]:
    """With the groups last."""
    codes = gemm.codes[side]
    return {role: _along_k(gemm, side, run, name) for role, name in (codes.tables if codes else ())}


def dequantized(gemm: GemmStage, side: int, run: Run) -> torch.Tensor:
    """A as [..., M, K] or B as [..., K, N]. Where the kernel works in a half type, so does its simulation."""
    codes, is_exact = gemm.codes[side], run.arithmetic == "exact"
    values = _along_k(gemm, side, run, (gemm.node.a, gemm.node.b)[side].name)
    if gemm.blocks:
        scales = _along_k(gemm, side, run, gemm.blocks[side].name)
        values = block_values(values, scales, BLOCK_FORMATS[gemm.precision].group)
        values = values if is_exact else values.float()
    if codes:
        wide = torch.float64 if is_exact else torch.float32
        values = _unpacked(values, codes).to(wide) - codes.zero
        groups = torch.arange(values.shape[-1], device=values.device) // (codes.group or values.shape[-1])
        tables = {role: table[..., groups] for role, table in _tables(gemm, side, run).items()}
        if "zero" in tables:
            values = values - tables["zero"]
            values = values if is_exact or codes.table_dtype == "f32" else values.to(tables["zero"].dtype)
        values = values.to(wide) * tables.get("scale", 1) + tables.get("offset", 0)
    return values.mT if side else values


def codes_and_scales(gemm: GemmStage, run: Run, group: int) -> list[torch.Tensor]:
    """For a product of two 8-bit operands: A, B, and the scales of each, which are 1 if it has none."""
    codes = [
        _along_k(gemm, side, run, operand.name) for side, operand in enumerate((gemm.node.a, gemm.node.b))
    ]
    ones = [torch.ones(each[..., ::group].shape, device=each.device) for each in codes]
    scales = [_tables(gemm, side, run).get("scale", ones[side]).float() for side in (0, 1)]
    return [codes[0], codes[1].mT, scales[0], scales[1].mT]
