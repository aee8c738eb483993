"""How far one result is from another. Works in chunks: a whole output in float64 may not fit in memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ucutlass.planner.aten import HALVES
from ucutlass.reference.blocks import pairs_as_bytes

CHUNK = 2**24
# Approximate exponentials and divisions, and the order of a sum, cost about this much on top of a mode's own.
ERROR_FLOOR = 1e-5
ERROR_SLACK = 4


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float

    def __str__(self) -> str:
        return f"rtol={self.rtol:g}, atol={self.atol:g}"


def kernelbench_tolerance(dtypes: Sequence[torch.dtype]) -> float:
    return 1e-2 if set(HALVES) & set(dtypes) else 1e-4


def as_real(tensor: Tensor) -> Tensor:
    """A complex number counts as two real ones."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _chunks(*results: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    for tensors in zip(*results, strict=True):
        for parts in zip(*(as_real(tensor).reshape(-1).split(CHUNK) for tensor in tensors), strict=True):
            if len(parts[0]):
                yield [pairs_as_bytes(part).to(parts[-1].device).double() for part in parts]


def _difference(values: Tensor, reference: Tensor) -> Tensor:
    """Infinite where one is NaN or infinite and the other is not the same."""
    same = (values == reference) | (values.isnan() & reference.isnan())
    return (values - reference).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def _norm(values: Tensor) -> float:
    largest = values.abs().max().item() if len(values) else 0.0
    return largest * (values / largest).norm().item() if 0 < largest < math.inf else largest


def describe_mismatch(
    results: Sequence[Tensor], expected: Sequence[Tensor], dtypes: bool = True
) -> str | None:
    """Says how the shapes or types differ, or gives None if the results can be compared."""

    def describe(tensors: Sequence[Tensor]) -> str:
        kinds = (f"{t.dtype if dtypes else ''}{list(t.shape)}".removeprefix("torch.") for t in tensors)
        return ", ".join(kinds) or "no tensor"

    same = describe(results) == describe(expected)
    return None if same else f"gives {describe(results)}, and the model {describe(expected)}"


def tolerance_used(results: Sequence[Tensor], reference: Sequence[Tensor], tolerance: Tolerance) -> float:
    """The largest error as a share of what is allowed. `allclose` passes at 1 or less."""
    worst = 0.0
    for values, expected in _chunks(results, reference):
        allowed = tolerance.atol + tolerance.rtol * expected.abs().nan_to_num(0, 0, 0)
        worst = max(worst, (_difference(values, expected) / allowed).nan_to_num(0, math.inf).max().item())
    return worst


def excused(
    results: Sequence[Tensor], eager: Sequence[Tensor], exact: Sequence[Tensor], tolerance: Tolerance
) -> float:
    """`tolerance_used` against float64. If PyTorch itself fails, a result may have twice PyTorch's error."""
    pytorch = tolerance_used(eager, exact, tolerance)
    if math.isinf(pytorch):
        return tolerance_used(results, eager, tolerance)
    return tolerance_used(results, exact, tolerance) / (2 * pytorch if pytorch > 1 else 1)


def is_no_worse(result: Tensor, eager: Tensor, exact: Tensor, tolerance: Tolerance) -> bool:
    """Whether the elements that fail `allclose` with eager are closer to the exact value than eager's.

    They must be so in their norm and in most cases. By the norm alone, a few elements that both sides get
    far wrong would hide any other.
    """
    ours = theirs = lead = 0.0
    for values, expected, truth in _chunks([result], [eager], [exact]):
        allowed = tolerance.atol + tolerance.rtol * expected.abs().nan_to_num(0, 0, 0)
        differs = _difference(values, expected) > allowed
        own, other = (_difference(each[differs], truth[differs]) for each in (values, expected))
        if (own.isinf() & other.isfinite()).any():
            return False
        ours, theirs = math.hypot(ours, _norm(own)), math.hypot(theirs, _norm(other))
        lead += (own < other).sum().item() - (own >= other).sum().item()
    return ours <= theirs and lead >= 0


def relative_error(
    results: Sequence[Tensor], reference: Sequence[Tensor], floor: float = 1e-6, edge_share: float = 1e-3
) -> float:
    """‖result − reference‖ / ‖reference‖ of the worst tensor, where an element counts as `floor` at least.

    Where the reference leaves its domain, as log(x) does, rounding moves a few elements across the edge:
    `edge_share` of those that are outside may disagree about it.
    """
    worst = 0.0
    for pair in zip(results, reference, strict=True):
        error = size = 0.0
        for values, expected in _chunks(pair[:1], pair[1:]):
            difference = _difference(values, expected)
            if difference.isinf().sum() <= edge_share * (~expected.isfinite()).sum():
                difference = difference.nan_to_num(posinf=0)
            error = math.hypot(error, _norm(difference))
            size = math.hypot(size, _norm(expected.nan_to_num(0, 0, 0)))
        if error:
            worst = max(worst, error / max(size, floor * math.sqrt(pair[0].numel())))
    return worst


def well_conditioned(
    results: Sequence[Tensor], predicted: Sequence[Tensor], exact: Sequence[Tensor]
) -> list[Tensor]:
    """`results`, made exact in the one element in a thousand where the predicted rounding matters most.

    Near a pole or the edge of a domain, such as 1 / x or log(x) at 0, a few elements would decide the norm,
    by chance. Where the stored type overflows, the prediction stands in for the exact value.
    """
    calm = []
    for values, guess, truth in zip(results, predicted, exact, strict=True):
        values, guess, truth = (as_real(tensor).reshape(-1).double() for tensor in (values, guess, truth))
        overflows = ~guess.isfinite() & (_difference(values, guess) == 0)
        sensitive = _difference(guess, truth).masked_fill(overflows, 0).topk(len(values) // 1000).indices
        calm.append(torch.where(overflows.index_fill(0, sensitive, True), truth, values))
    return calm


def error_limit(predicted_error: float) -> float:
    """The relative error that a kernel may have, given what its precision mode should cost on that data."""
    return ERROR_SLACK * predicted_error + ERROR_FLOOR
