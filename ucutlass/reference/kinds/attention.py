"""The attention stage in torch."""

import math
from dataclasses import replace

import torch

from ucutlass.language.kinds.attention import AttentionStage
from ucutlass.language.reductions import REDUCTIONS
from ucutlass.reference.rounding import multiply_rounded
from ucutlass.reference.terms import Arithmetic, Run, evaluate_terms


def _multiply(arithmetic: Arithmetic, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """[B, H, M, K] times [B, G, K, N]. Heads that share a matrix of `b` are taken as the rows of one."""
    rows = a.reshape(len(a), b.shape[1], -1, a.shape[-1])
    if isinstance(arithmetic, str) or not arithmetic.kept_bits:
        # PyTorch's kernels, like ours, round both operands to the keys' type, and keep the sums in fp32.
        product = rows @ b.double() if arithmetic == "exact" else rows.to(b.dtype).float() @ b.float()
    else:
        product = multiply_rounded(rows.flatten(0, 1), b.expand(len(a), -1, -1, -1).flatten(0, 1), arithmetic)
    return product.reshape(*a.shape[:-1], -1)


def _sequences(stage: AttentionStage, run: Run, name: str) -> torch.Tensor:
    """Keys or values as [B, G, S, E]. The table may hold anything where the keys are hidden."""
    stored = run.tensors[name][(None,) * (4 - run.tensors[name].dim())]
    if not stage.node.table:
        return stored
    table = run.tensors[stage.node.table.name].long()
    pages = torch.where(table < 0, table + len(stored), table).clamp(0, len(stored) - 1)
    return stored[pages].transpose(1, 2).flatten(2, 3)


def compute(stage: AttentionStage, run: Run) -> dict[str, torch.Tensor]:
    q = run.tensors[stage.node.q.name]
    k, v = (_sequences(stage, run, name.name) for name in (stage.node.k, stage.node.v))
    run = replace(run, dims=run.dims | {str(stage.axes.key_dim): k.shape[2]})
    like = q.new_empty((), dtype=torch.float64 if run.arithmetic == "exact" else torch.float32)

    def times(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        left = left.to(like.dtype).expand(*q.shape[:-1], right.shape[2])[(None,) * (4 - q.dim())]
        return _multiply(run.arithmetic, left, right).reshape(*q.shape[:-1], -1)

    (queries,) = evaluate_terms([stage.query], run, like)
    (scores,) = evaluate_terms([stage.score], run, times(queries, k.mT))
    scores = scores.to(like.dtype)
    if not stage.softmax or run.arithmetic == "exact":
        sums = times(REDUCTIONS[stage.softmax].torch(scores) if stage.softmax else scores, v)
    else:
        # A kernel rounds the weights before it knows their total.
        peak = scores.amax(-1, keepdim=True)
        weights = (scores - peak.masked_fill(peak == -math.inf, 0)).exp()
        total = weights.sum(-1, keepdim=True)
        sums = times(weights, v) / total.masked_fill(total == 0, float(stage.softmax == "safe_softmax"))
    (value,) = evaluate_terms([stage.value], run, sums)
    return {stage.name: value.permute(stage.order)}
