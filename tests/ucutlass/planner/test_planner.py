"""Each case is a forward that must agree with its planned program in float64, at two sets of sizes."""

import math

import pytest
import torch

from experiments.random_modules import agreed_plan, random_module
from ucutlass.language.kinds.gemm import GemmStage
from ucutlass.language.kinds.map import MapStage
from ucutlass.language.printer import format_program
from ucutlass.language.types import infer_types
from ucutlass.planner.plan import LEFT_DROPOUT, LIVE_DROPOUT, OUR_DRAWS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

XY = {"x": "MK", "y": "MK"}
LABELS = {"x": "BCK", "t": "int64 BK"}
QKV = {"q": "BCMK", "k": "BCNK", "v": "BCN5"}
SDPA = "F.scaled_dot_product_attention"
FC = "layer(nn.Linear, K, N)(x)"
COVERED = {
    "arithmetic": (
        "torch.add(x, y, alpha=2), torch.sub(x, y, alpha=3), 1 - x, torch.addcmul(x, x, y, value=2), "
        "torch.addcdiv(x, x, y), x.lerp(y, 0.3), x.reciprocal(), x.square(), x.sign(), 2**x, x.abs() ** y",
        XY,
    ),
    "activations": (
        "x.clamp(min=0), x.clamp(max=y), x.clip(-1, 1), F.relu6(x), F.gelu(x, approximate='tanh'), "
        "F.elu(x, 2), F.prelu(x, weight(K)), F.threshold(x, 0.1, 5), F.logsigmoid(x), F.softplus(x, 2, 1), "
        "F.leaky_relu(x, 0.2), F.mish(x), F.hardswish(x), F.selu(x), F.dropout(x, 0.5, False) + 1",
        XY,
    ),
    "rarer functions": (
        "x.sin(), y.cos(), x.floor(), x.ceil(), x.round(), x.trunc(), x.log2(), x.log10(), x.exp2(), "
        "x.logaddexp(y), x.relu().xlogy(y), F.softshrink(x), F.hardshrink(x, 0.3), F.glu(x), F.glu(x.T, 0), "
        "(z := y / x.relu() + x.log1p()), z.isinf(), z.isfinite(), z.nan_to_num(1, 2, -3)",
        XY,
    ),
    "global maxima": ("*F.adaptive_max_pool2d(x, 1, True), F.adaptive_max_pool1d(x[0], 1)", {"x": "BCMK"}),
    "logic": (
        "a, b = x > 0, y <= x; a & b, a | b, a ^ b, ~a, a.logical_not(), torch.logical_or(x, b), "
        "x.log().isnan(), a + b, a * b, x.masked_fill(a, -math.inf), torch.where(b, 1.0, 0.0)",
        XY,
    ),
    "integers": ("i + 2 * i, i.clamp(1, 2), i / 2, (i > 1).long(), i * 0.5, -i, i.tril()", {"i": "int64 MK"}),
    "bits": (
        "u = (i * 77).byte(); u & 15, u >> 4, u << 3, ~u, u | 9, u ^ i, u + 200, (i * 100).char() * 3, "
        "i // -2, (i - 2) % 3, (i - 2).fmod(2), (i - 3).div(2, rounding_mode='trunc'), x // 0.3, x % y",
        {"i": "int64 MK", **XY},
    ),
    "narrow stores": ("(x * 99).round().char(), (x * 300).to(torch.float8_e4m3fn).float(), x.long()", XY),
    "views": (
        "x.T + 1, x.t().contiguous(), x.view(-1, 2) * 2, x[None].expand(3, -1, -1).relu(), "
        "x.swapaxes(0, 1).reshape(-1).exp(), torch.broadcast_tensors(x, y[0])[1] + 1, x.view_as(y).mT.tril()",
        XY,
    ),
    "matrices": (
        "x.mm(w), x.mv(w[:, 0]), x[0].dot(x[1]), x[0] @ w, torch.addmm(weight(N), x, w, beta=2, alpha=3), "
        "torch.addmm(x[:, :1].log(), x, w, beta=0), torch.addmv(weight(M), x, x[0]), x[0].outer(w[0])",
        {"x": "MK", "w": "KN"},
    ),
    "batches": (
        "a @ b, a[0] @ b[0, 0], b.mT @ a.mT, a[0, 0] @ b, a[:, 0].bmm(a[:, 0].mT), "
        "torch.baddbmm(weight(N), a[:, 0], b[0, :1].expand(B, -1, -1)), a[..., :1, :] @ b",
        {"a": "B1MK", "b": "1CKN"},
    ),
    "einsum": (
        "e = torch.einsum; e('bmk,bkn->bnm', a, b), e('bmk,ckn', a, b), e('bmk,bkn->b', a, b), "
        "e('bmk->kb', a), "
        "e('...k,k->...', a, a[0, 0]), e('bmk,bkn->bmkn', a, b), e('bmk,bkn,bn,cmk->bc', a, b, b[:, 0], a)",
        {"a": "BMK", "b": "BKN"},
    ),
    "triangles": ("(x.triu() @ y.triu()).triu(), x.tril(-1) @ y.tril().T", {"x": "KK", "y": "KK"}),
    "scaled_mm": (
        "torch._scaled_mm(a, b.T, s[0], s[1], out_dtype=torch.bfloat16).relu()",
        {"a": "float8_e4m3fn MK", "b": "float8_e4m3fn NK", "s": "2"},
    ),
    "reductions": (
        "x.sum(), x.mean(0), x.prod(1), x.amin((0, 1)), x.max(), *x.max(1), x.argmin(), x.argmax(0, True), "
        "x.logsumexp(1), x.var(), x.std(1, correction=0), *torch.var_mean(x, 0), *torch.std_mean(x, 1), "
        "x.norm(), x.norm(1, 0), x.norm(3, 1), x.norm(-math.inf, 1), F.normalize(x), x.cumprod(0), "
        "y.gather(1, x.argmax(1, True)), torch.max(x, y)",
        XY,
    ),
    "norms": (
        "layer(nn.LayerNorm, (M, K))(x), layer(nn.RMSNorm, K)(x / 1000), layer(nn.GroupNorm, 2, C)(x), "
        "layer(nn.InstanceNorm2d, C, affine=True)(x), layer(nn.BatchNorm2d, C)(x), "
        "layer(nn.BatchNorm2d, C, affine=False, track_running_stats=False)(x), F.rms_norm(x, (K,), eps=0.1)",
        {"x": "BCMK"},
    ),
    "pools": (
        "F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool1d(x[0], 2, 1, 0, 2), F.max_pool3d(x, 2), "
        "F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, True, False), "
        "F.avg_pool3d(x, 2, divisor_override=3), F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool1d(x[0], 1)",
        {"x": "BCMK"},
    ),
    "losses": (
        "p = y.sigmoid(); F.mse_loss(x, y), F.l1_loss(x, y, reduction='sum'), "
        "F.smooth_l1_loss(x, y, beta=0.5), F.binary_cross_entropy(x.sigmoid(), p, p), "
        "F.huber_loss(x, y, 'none', 2.0), F.kl_div(x, p), F.kl_div(x, y, log_target=True), "
        "F.binary_cross_entropy_with_logits(x, p, pos_weight=p[0]), "
        "F.cosine_similarity(x, y), F.pairwise_distance(x, y), F.triplet_margin_loss(x, y, p, swap=True), "
        "F.cross_entropy(x, p, label_smoothing=0.1)",
        XY,
    ),
    "labels": (
        "F.cross_entropy(x, t, ignore_index=1, label_smoothing=0.2), F.nll_loss(x, t, reduction='none')",
        LABELS,
    ),
    "ones": (
        "x.softmax(1), x.sum(1), x.var(1, False), x.cumsum(1), x.argmax(1), x @ x.mT, x.mT @ x, "
        "F.layer_norm(x[..., :1], (1,))",
        {"x": "M1K"},
    ),
    "sizes": ("x / math.sqrt(K) + 1 / M, x.sum() / (M * K), x * (K - 1), x.view(M, 2, K // 2).sum(-1)", XY),
    "attention": (
        f"{SDPA}(q, k, v), {SDPA}(q, k, v, is_causal=True, scale=0.3), {SDPA}(q, k, v, weight(M, N))",
        QKV,
    ),
    "masked attention": (f"{SDPA}(q, k, v, m & n)", QKV | {"m": "bool B1MN", "n": "bool M1"}),
    "grouped heads": (
        f"{SDPA}(q, k, k, is_causal=True, enable_gqa=True), {SDPA}(q, k[:, :1], k[:, :1], enable_gqa=True)",
        {"q": "BCMK", "k": "B2NK"},
    ),
}
REWRITTEN = [
    (f"({FC} * 2 - 1).sum(1), (x @ weight(K, N)).mean(0)", "summed operand"),
    (f"layer(nn.BatchNorm1d, N)({FC})", "folded into the weights"),
    (f"F.avg_pool1d({FC}[None] * 2, 2), F.avg_pool1d({FC}, 2)", "pooled weights"),
    ("x @ torch.diag(x[0]), torch.diag(x[:, 0]) @ x", "diagonal matrix"),
    ("F.max_pool1d(F.max_pool1d(x, 2), 3), F.avg_pool1d(F.avg_pool1d(x, 3), 2)", "one pool"),
    ("x.flip(1).cumsum(1).flip(1)", "in reverse"),
    ("torch.cat([torch.ones_like(x[:, :1]), x[:, :-1].cumprod(1)], 1)", "exclusive scan"),
]
NOT_REWRITTEN = [
    f"{FC}.relu().sum(1), ({FC} * weight(M, N)).sum(1), (1 / {FC}).mean(1)",
    f"h = {FC}; h.sum(1), h",
    f"h = {FC}; x.mul_(2); h.sum(1)",
    f"layer(nn.BatchNorm1d, M)({FC}[None]), F.avg_pool1d({FC} * weight(N), 2)",
    "x[:, 1:] @ torch.diag(x[0, 2:], 1)",
    "d = torch.diag(x[0]); d[0] += 1; x @ d",
    "F.max_pool1d(F.avg_pool1d(x, 2), 2), F.max_pool1d(F.max_pool1d(x, 3, 2), 2)",
    "F.avg_pool1d(F.avg_pool1d(x, 2, ceil_mode=True), 2), F.max_pool1d(F.max_pool1d(x, 2), 2, padding=1)",
    "x.flip(0).cumsum(1).flip(0)",
    "torch.cat([torch.ones_like(x[:, :1]), x[:, :-1].cumsum(1)], 1)",
    "torch.cat([torch.zeros_like(x[:, :1]), x[:, 1:].cumsum(1)], 1)",
]
IN_PLACE = [
    "h = x * 2; g = h.T; h.add_(1); g + 1, h",
    "h = x.exp(); x.zero_(); h + x",
    "h = x.clone(); h[0] = y[1]; h.relu_(); h @ x.T",
    "h = x.contiguous(); h += y; x * 2",
    "h = x.T * 2; h.T.view(-1)[0] = 5; h + 1",
    "h = x.T * 2; h.as_strided((2, 2), (1, 2)) + 1",
    "h = torch.zeros_like(x); g = h + y; h += 1; g + h",
]


def fallback_ops(plan):
    return list(infer_types(plan.program).torch_ops)


@pytest.mark.parametrize("name", COVERED)
def test_stages_do_all_the_work(name):
    source, inputs = COVERED[name]
    assert fallback_ops(agreed_plan(source, **inputs)) == []


@pytest.mark.parametrize("name", ["norms", "attention", "matrices"])
def test_half_types_are_kept(name):
    source, inputs = COVERED[name]
    assert fallback_ops(agreed_plan(source, torch.bfloat16, **inputs)) == []


def test_norms_in_training_update_their_buffers():
    source, inputs = COVERED["norms"]
    plan = agreed_plan(source, training=True, **inputs)
    assert fallback_ops(plan) == [] and format_program(plan.program).count(":=") == 3


@pytest.mark.parametrize(
    ("source", "written"),
    [
        ("F.max_pool2d(layer(nn.BatchNorm2d, C)(x).tanh(), 2)", 0),
        ("(layer(nn.GroupNorm, 2, C)(x) + x).logsumexp(1)", 0),
        ("layer(nn.InstanceNorm2d, C)(x).softmax(1)", 1),
        ("h = layer(nn.InstanceNorm2d, C)(x); h.sum(1), h", 1),
    ],
)
def test_a_norm_is_finished_by_the_stage_that_reads_it(source, written):
    typed = infer_types(agreed_plan(source, training=True, x="BCMK").program)
    outputs = [output for sweep in typed.of_kind(MapStage).values() for output in sweep.outputs]
    elements = [math.prod(typed.program.sizes(t.type.shape)) for t in (*typed.program.inputs, *outputs)]
    assert len(typed.of_kind(MapStage)) == 2 and elements[1:].count(elements[0]) == written


def test_a_grouped_product_takes_its_row_ends():
    source = "e = torch.arange(1, 4).int() * 8; torch._grouped_mm(x.repeat(3, 4), weight(3, 4 * 8, 8), e)"
    assert agreed_plan(source, torch.bfloat16, x="88").program.stages[-1].groups


@pytest.mark.parametrize(("source", "name"), REWRITTEN)
def test_a_rewrite_is_applied_and_named(source, name):
    (rewrite,) = agreed_plan(source, x="MK").rewrites
    assert name in rewrite


@pytest.mark.parametrize("source", NOT_REWRITTEN)
def test_a_rewrite_is_not_applied_where_it_does_not_hold(source):
    assert agreed_plan(source, x="MK").rewrites == ()


@pytest.mark.parametrize("source", IN_PLACE)
def test_writes_show_where_they_do_in_pytorch(source):
    assert agreed_plan(source, **XY).program.stages


def test_what_no_stage_can_do_is_left_and_named():
    plan = agreed_plan("i.gcd(i + 1), x.atan().relu(), x.median(1)[1]", i="int32 MK", x="MK")
    assert fallback_ops(plan) == ["aten.gcd", "aten.atan", "aten.median"]


def test_complex_numbers_stay_with_pytorch_between_stages():
    plan = agreed_plan("torch.fft.rfft(x.tanh()).abs().log1p()", x="MK")
    assert (fallback_ops(plan), len(plan.program.stages)) == (["aten.fft_rfft", "aten.abs"], 2)


def test_a_view_that_is_contiguous_is_reshaped_without_a_copy():
    plan = agreed_plan("x.relu()[1].flatten() * 2", x="BMK")
    assert len(plan.program.stages) == 2 and fallback_ops(plan) == []


def test_a_reshape_infers_the_size_that_has_no_expression():
    agreed_plan("(x @ weight(K, N * (3 * K + 1))).view(M, N, 3 * K + 1) * 2, y", x="MK", y="N")


def test_a_size_added_to_integers_leaves_them_integers():
    assert fallback_ops(agreed_plan("(i + K) * 2", i="int64 MK")) == []


def test_a_scalar_follows_a_size_that_only_a_view_has():
    assert "sqrt" in format_program(agreed_plan("x[:, 1:] / math.sqrt(K - 1)", x="MK").program)


def test_a_batch_norm_that_is_run_for_its_statistics_alone_stays_with_pytorch():
    plan = agreed_plan("layer(nn.BatchNorm1d, K)(x); x * 2", training=True, x="MK")
    assert "aten.batch_norm" in fallback_ops(plan)


@pytest.mark.parametrize("source", ["F.dropout(q.relu(), 1.0)", f"{SDPA}(q.relu(), k, v, dropout_p=0.5)"])
def test_some_live_dropouts_stay_with_pytorch_with_a_warning(source):
    plan = agreed_plan(source, **QKV)
    assert plan.warnings == (LEFT_DROPOUT,) and len(fallback_ops(plan)) == 1


@pytest.mark.parametrize(
    "source",
    [
        "F.dropout(q.relu(), 0.5)",
        "F.dropout(q, 0.1) + F.dropout(q, 0.3).softmax(-1)",
        "F.dropout(q.transpose(1, 2), 0.25)",
        "F.dropout(q.flatten(1) * 2, 0.25, inplace=True)",
        "F.dropout2d(q, 0.4)",
        "F.dropout(F.dropout(q * 2, 0.5, False, inplace=True), 0.5)",
        "F.dropout(q @ k.mT, 0.2) @ v",
        "F.dropout((q @ k.mT).softmax(-1), 0.2) @ v",
    ],
)
def test_live_dropout_is_fused_and_agrees_under_the_same_masks(source):
    plan = agreed_plan(source, **QKV)
    assert plan.warnings == (LIVE_DROPOUT,) and not infer_types(plan.program).torch_ops


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        ("q + torch.randn_like(q) * q.exp(), torch.rand(q.shape)", torch.float32),
        ("torch.randn_like(q.transpose(1, 2)), torch.randn(1, q.shape[-1], 1, 3)", torch.float32),
        ("q * torch.rand(()) + torch.randn(1) + torch.randn(q.shape[-1])", torch.float32),
        ("(q @ k.mT + torch.randn_like(q @ k.mT)).softmax(-1) @ v", torch.float32),
        ("q @ torch.randn(q.shape[-1], 8), q * (torch.rand(q.shape[0], 1, 1, 1) < 0.8)", torch.float32),
        ("unread = torch.rand(3), F.dropout(q, 0.5); q + torch.randn_like(q)", torch.float32),
        ("torch.empty_like(q).normal_(1, 0.5) * q + q.new_empty(q.shape).uniform_(-2, 3)", torch.float32),
        ("z = torch.randn_like(q); z[0] = 1; z.flatten(1) * 2, z.flip(-1)", torch.float32),
        ("q - (-torch.rand_like(q).log()).log(), torch.randn_like(q, dtype=torch.float32)", torch.bfloat16),
    ],
)
def test_random_numbers_are_drawn_in_stages_and_agree_under_the_same_draws(source, dtype):
    plan = agreed_plan(source, dtype, **QKV)
    assert OUR_DRAWS in plan.warnings and not infer_types(plan.program).torch_ops


@pytest.mark.parametrize("source", ["q.normal_() * 2", "q + torch.randn(1, dtype=torch.float64).float()"])
def test_a_draw_into_an_input_or_in_float64_stays_with_pytorch(source):
    plan = agreed_plan(source, **QKV)
    assert not plan.warnings and infer_types(plan.program).torch_ops


@pytest.mark.parametrize("options", ["", "is_causal=True", "m", "m[:, :, :1]"])
def test_attention_runs_in_chunks_where_its_scores_are_too_large(monkeypatch, options):
    monkeypatch.setattr("ucutlass.planner.attention.MAX_HEAD", 4)
    monkeypatch.setattr("ucutlass.planner.attention_unfused.SCORE_BYTES", 10_000)
    plan = agreed_plan(f"{SDPA}(q, k, v, {options})", **QKV, m="bool B1MN")
    products = infer_types(plan.program).of_kind(GemmStage).values()
    assert "3 chunks" in plan.rewrites[0] and {product.m for product in products} == {3, 4}


@pytest.mark.parametrize("seed", range(25))
def test_a_random_module_agrees_with_its_program(seed):
    assert agreed_plan(**random_module(seed)).program.statements


def test_a_batch_norm_in_training_follows_a_concatenation_of_many():
    source = "layer(nn.BatchNorm1d, 4 * K)(torch.cat([w, x, y, z], 1))"
    assert not fallback_ops(agreed_plan(source, training=True, **dict.fromkeys("wxyz", "MK")))
