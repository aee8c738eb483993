"""The table of aten ops: what each costs, how much of its operands it reads, and whether it is linear."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from sol.work import indexing, matmuls
from sol.work.matmuls import Flops
from sol.work.values import Dataflow, Value

Count = Callable[[Value], Flops]
Reads = Callable[[Value, Value], float]


@dataclass(frozen=True)
class Rule:
    """`reads` is the share of an operand that the op reads. A `linear` op lets a sum pass through it.

    An op that `mixes` its rows needs all of its operands for any part of its result.
    """

    flops: Count
    reads: Reads = lambda value, operand: 1.0
    linear: bool = False
    matmul: bool = False
    mixes: bool = False


def _per_result(count: int) -> Count:
    return lambda value: Flops(vector=count * value.numel)


def _per_input(count: int) -> Count:
    return lambda value: Flops(vector=count * value.operands[0].numel)


def _norm(value: Value) -> Flops:
    """Mean 1, variance 3 and scaling 1 for each element (RMS: 3 in all), then the weight and the bias."""
    affine = sum(value.args.get(name) is not None for name in ("weight", "bias"))
    if uses_stored_statistics(value):
        return Flops(vector=2 * value.numel)
    return Flops(vector=((3 if value.op == "rms_norm" else 5) + affine) * value.numel)


def uses_stored_statistics(value: Value) -> bool:
    return value.args.get("training", value.args.get("use_input_stats")) is False


def _kernel(value: Value) -> tuple[int, ...]:
    if "weight" in value.args:
        return tuple(value.args["weight"].shape[2:])
    return matmuls.window_setting(value, "kernel_size", int(value.op.removesuffix("_with_indices")[-2]), ())


def _pool(value: Value) -> Flops:
    return Flops(vector=value.numel * math.prod(_kernel(value)))


def _under_window(value: Value, operand: Value) -> float:
    if operand is not value.operands[0]:
        return 1.0
    kernel = _kernel(value)
    if matmuls.is_transposed(value):
        # Padding crops the output, and with it what the input's border alone would have fed.
        border, strides, dilations = (
            matmuls.window_setting(value, name, len(kernel), [default])
            for name, default in (("padding", 0), ("stride", 1), ("dilation", 1))
        )
        axes = zip(operand.shape[-len(kernel) :], border, kernel, strides, dilations, strict=True)
        return math.prod(1 - 2 * max(0, math.ceil((p - (k - 1) * d) / s)) / n for n, p, k, s, d in axes)
    touched = matmuls.positions_touched(value, kernel, value, operand)
    return touched / max(1, math.prod(operand.shape[-len(kernel) :]))


def _gathered(value: Value, operand: Value) -> float:
    picks = value.args["target"] if value.op.startswith("nll_loss") else value
    return min(1.0, picks.numel / max(1, operand.numel)) if operand is value.operands[0] else 1.0


def _bag_elements(value: Value) -> int:
    return value.args["indices"].numel * value.args["weight"].shape[1]


def _bagged(value: Value, operand: Value) -> float:
    return min(1.0, _bag_elements(value) / max(1, operand.numel)) if operand is value.args["weight"] else 1.0


def _scatter(value: Value) -> Flops:
    return Flops(vector=indexing.elements_scattered(value) * indexing.accumulates(value))


def _diagonal(value: Value, operand: Value) -> float:
    return 1 / max(1, *operand.shape) if len(operand.shape) == 2 else 1.0


def _triangle(value: Value, operand: Value) -> float:
    rows, columns = value.shape[-2:]
    offset = value.args["diagonal"]
    if value.op == "triu":
        rows, columns, offset = columns, rows, -offset
    return sum(min(columns, max(0, row + offset + 1)) for row in range(rows)) / max(1, rows * columns)


def _only(name: str) -> Reads:
    return lambda value, operand: float(operand is value.args.get(name))


_FREE = _per_result(0)

SCALINGS = ("mul", "multiply", "div", "divide", "true_divide")
GATHERS = "embedding index index_select gather take take_along_dim nll_loss nll_loss_nd"

# A transcendental function counts as one operation, so a vector count is a low one.
_ROWS: tuple[tuple[str, Rule], ...] = (
    (
        "matmul mm bmm mv dot vdot inner linear addmm baddbmm addbmm addmv linalg_matmul scaled_mm "
        "scaled_mm_v2 int_mm weight_int8pack_mm weight_int4pack_mm weight_int4pack_mm_for_cpu",
        Rule(matmuls.matmul, linear=True, matmul=True),
    ),
    (
        "grouped_mm scaled_grouped_mm",
        Rule(matmuls.grouped, indexing.grouped_reads, linear=True, matmul=True),
    ),
    ("bilinear", Rule(matmuls.bilinear)),
    ("einsum", Rule(matmuls.einsum, linear=True, matmul=True)),
    ("tensordot", Rule(matmuls.tensordot, linear=True, matmul=True)),
    (
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution "
        "convolution_overrideable cudnn_convolution slow_conv2d_forward",
        Rule(matmuls.convolution, _under_window, linear=True, matmul=True),
    ),
    (
        "scaled_dot_product_attention scaled_dot_product_flash_attention scaled_dot_product_cudnn_attention "
        "scaled_dot_product_efficient_attention scaled_dot_product_flash_attention_for_cpu",
        Rule(matmuls.attention, indexing.attention_reads, mixes=True),
    ),
    (
        "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell",
        Rule(matmuls.recurrence, mixes=True),
    ),
    ("add sub subtract rsub neg negative", Rule(_per_result(1), linear=True)),
    (
        "mul multiply div divide true_divide floor_divide outer kron relu relu6 leaky_relu prelu hardtanh "
        "clamp clip clamp_min clamp_max threshold sigmoid tanh exp log sqrt rsqrt abs pow square erf sin cos "
        "where masked_fill eq ne lt le gt ge and or invert isclose one_hot hardshrink softshrink "
        "dropout feature_dropout alpha_dropout",
        Rule(_per_result(1)),
    ),
    ("silu elu selu celu softplus hardsigmoid log_sigmoid glu", Rule(_per_result(2))),
    ("hardswish mish", Rule(_per_result(4))),
    ("gelu", Rule(_per_result(5))),
    (
        "sum mean nansum cumsum adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d",
        Rule(_per_input(1), linear=True),
    ),
    (
        "max min amax amin aminmax argmax argmin prod any all count_nonzero cumprod cummax cummin "
        "topk sort argsort kthvalue "
        "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d",
        Rule(_per_input(1)),
    ),
    ("norm linalg_vector_norm linalg_norm frobenius_norm", Rule(_per_input(2))),
    ("var std var_mean std_mean logsumexp logcumsumexp", Rule(_per_input(4))),
    ("softmax log_softmax safe_softmax", Rule(_per_input(matmuls.SOFTMAX_FLOPS))),
    ("batch_norm instance_norm layer_norm group_norm rms_norm", Rule(_norm)),
    ("avg_pool1d avg_pool2d avg_pool3d", Rule(_pool, _under_window, linear=True)),
    (
        "max_pool1d max_pool2d max_pool3d "
        "max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices",
        Rule(_pool, _under_window),
    ),
    ("mse_loss l1_loss pairwise_distance", Rule(_per_input(3))),
    ("cross_entropy_loss kl_div smooth_l1_loss huber_loss", Rule(_per_input(4))),
    (
        "triplet_margin_loss cosine_similarity binary_cross_entropy binary_cross_entropy_with_logits",
        Rule(_per_input(6)),
    ),
    ("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", Rule(_per_result(3), _gathered, True)),
    (
        "clone contiguous reshape reshape_as flatten to to_copy lift_fresh_copy cat concat stack flip roll "
        "repeat tile repeat_interleave pixel_shuffle pixel_unshuffle channel_shuffle diag_embed im2col",
        Rule(_FREE, linear=True),
    ),
    (
        f"{GATHERS} pad constant_pad_nd upsample_nearest1d upsample_nearest2d upsample_nearest3d "
        "upsample_nearest_exact1d upsample_nearest_exact2d upsample_nearest_exact3d",
        Rule(_FREE, _gathered, linear=True),
    ),
    (indexing.SCATTERS, Rule(_scatter, indexing.scatter_reads)),
    ("embedding_bag", Rule(lambda value: Flops(vector=_bag_elements(value)), _bagged)),
    ("triu tril", Rule(_FREE, _triangle, linear=True)),
    ("diag trace", Rule(_FREE, _diagonal, linear=True)),
    ("copy", Rule(_FREE, _only("src"), linear=True)),
    ("normal uniform", Rule(_FREE, lambda value, operand: float(operand is not value.args.get("self")))),
    ("type_as", Rule(_FREE, _only("self"), linear=True)),
    (
        "zeros ones full empty eye arange linspace rand randn randint scalar_tensor fill zero zeros_like "
        "ones_like full_like empty_like rand_like randn_like new_zeros new_ones new_full new_empty",
        Rule(_FREE, lambda value, operand: 0.0),
    ),
)

RULES = {name: rule for names, rule in _ROWS for name in names.split()}
_POINTWISE = Rule(_per_result(1))
_VIEW = Rule(_FREE, linear=True)
# For an op whose FLOPs cannot be counted.
UNKNOWN = Rule(_FREE, mixes=True)


def rule_for(value: Value) -> Rule:
    if value.kind != "op":
        return _VIEW
    # `max` and `min` name both a reduction and a pointwise op.
    if value.pointwise and (value.op not in RULES or value.op in ("max", "min")):
        return _POINTWISE
    return RULES.get(value.op, UNKNOWN)


def share_read(value: Value, operand: Value) -> float:
    """The share of `operand` that the whole of `value` reads."""
    if value.kind == "view":
        return 1.0 if value.base is None else min(1.0, _elements(value) / max(1, _elements(operand)))
    return rule_for(value).reads(value, operand)


def share_written(value: Value) -> float:
    """The share of its result that an op stores."""
    return indexing.share_scattered(value) if value.in_place and indexing.is_scatter(value) else 1.0


def written_bytes(flow: Dataflow, share: Callable[[Value], float]) -> int:
    """The outputs, and that `share` of whatever is changed in place in an input or a buffer."""
    results = [value for value in flow.outputs if not value.root.stored]
    updates = [value for value in flow.values if value.in_place and value.root.stored]
    by_memory: dict[Value, float] = defaultdict(float)
    for value in dict.fromkeys(results + updates):
        by_memory[value.root] += value.bytes * (share(value) if value.root.stored else 1)
    return sum(min(root.bytes, round(written)) for root, written in by_memory.items())


def _elements(value: Value) -> int:
    return value.bytes // value.tensors[0].element_size()
