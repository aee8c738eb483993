"""Block-scaled operands in torch, which has no arithmetic on floats of 4 bits."""

import torch

# Swizzled scales come in atoms of this many rows and groups.
ATOM_ROWS, ATOM_GROUPS = 128, 4
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def is_real(tensor: torch.Tensor) -> bool:
    """Whether each element is one float. Pairs cannot be converted, and are handled as integers are."""
    return tensor.is_floating_point() and tensor.dtype != torch.float4_e2m1fn_x2


def pairs_as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """torch cannot index pairs."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float4_e2m1fn_x2 else tensor


def block_values(codes: torch.Tensor, scales: torch.Tensor, group: int) -> torch.Tensor:
    """In float64. K is the last axis, and a scale has no sign."""
    if not is_real(codes):
        pairs = pairs_as_bytes(codes).long()
        table = torch.tensor(E2M1, dtype=torch.float64, device=codes.device)
        codes = table[torch.stack((pairs % 16, pairs // 16), -1).flatten(-2)]
    repeated = scales.double().abs().repeat_interleave(group, -1)
    return codes.double() * repeated[..., : codes.shape[-1]]


def swizzled_places(rows: int, groups: int, device: torch.device | str) -> torch.Tensor:
    """Where torch._scaled_mm finds the scale of each row and group."""
    row, group = torch.arange(rows, device=device)[:, None], torch.arange(groups, device=device)
    atom = row // ATOM_ROWS * -(-groups // ATOM_GROUPS) + group // ATOM_GROUPS
    return (atom * ATOM_ROWS + row % 32 * 4 + row // 32 % 4) * ATOM_GROUPS + group % ATOM_GROUPS


def swizzled_count(rows: int, k: int, group: int) -> int:
    """The scales of a matrix, with those that fill its last atoms."""
    return -(-rows // ATOM_ROWS) * -(-k // (group * ATOM_GROUPS)) * ATOM_ROWS * ATOM_GROUPS


def swizzled_group(codes: torch.Tensor, scales: torch.Tensor) -> int:
    """The values that share one of these scales of torch._scaled_mm, or 0 if they are not swizzled."""
    (rows, k), packed = codes.shape, 1 if is_real(codes) else 2
    groups = (16, 32) if packed == 2 else (32,)
    return next((each for each in groups if scales.numel() == swizzled_count(rows, k * packed, each)), 0)


def swizzled_values(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    group, k = swizzled_group(codes, scales), codes.shape[1] * (1 if is_real(codes) else 2)
    places = swizzled_places(len(codes), -(-k // group), codes.device)
    return block_values(codes, scales.double().flatten()[places], group)
