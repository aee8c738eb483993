"""Attention in the forms that models write. Each must agree with its planned program in float64."""

import pytest
import torch

from experiments.random_modules import agreed_plan
from ucutlass.compiler.lowering import lower
from ucutlass.language.kinds.attention import AttentionStage
from ucutlass.language.kinds.gemm import GemmStage
from ucutlass.planner.plan import plan_graph

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SDPA = "F.scaled_dot_product_attention"
QKV = {"q": "BCMK", "k": "BCNK", "v": "BCN5"}
SHARED = {"q": "BCMK", "k": "B2NK", "v": "B2NK"}
PLACES = "i, j = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])"
REPEAT = "rep = lambda x: x[:, :, None].expand(-1, -1, C // 2, -1, -1).flatten(1, 2)"
# Each is one launch, and says whether it skips keys.
FORMS = {
    "plain": (f"{SDPA}(q, k, v, scale=0.3)", QKV, False),
    "causal": (f"{SDPA}(q, k, v, is_causal=True)", QKV, True),
    "masks": (f"{SDPA}(q, k, v, m & n)", QKV | {"m": "bool B1MN", "n": "bool M1"}, False),
    "grouped heads": (f"{SDPA}(q, k, v, weight(M, N), enable_gqa=True)", SHARED, False),
    "one head of keys": (
        f"{SDPA}(q, k.expand(B, C, N, K), v.expand(B, C, N, K))",
        SHARED | {"k": "11NK", "v": "11NK"},
        False,
    ),
    "a window": (f"{PLACES}; {SDPA}(q, k, v, (j <= i) & (i - j < 3))", QKV, True),
    "lengths": (f"{PLACES}; {SDPA}(q, k, v, j < n)", QKV | {"n": "int64 B111"}, True),
    "a triangle of ones": (f"{SDPA}(q, k, v, torch.ones(M, N, dtype=torch.bool).tril(2))", QKV, True),
    "masked_fill": (f"{PLACES}; (q @ k.mT / 3).masked_fill(j > i, -math.inf).softmax(-1) @ v", QKV, True),
    "repeat_kv": (
        f"{REPEAT}; F.softmax(q @ rep(k).mT, -1, dtype=torch.float32).to(q.dtype) @ rep(v)",
        SHARED,
        False,
    ),
    "repeat_interleave": (f"{SDPA}(q, *(x.repeat_interleave(C // 2, 1) for x in (k, v)))", SHARED, False),
    "one query": (
        f"{REPEAT}; (q @ rep(k).mT + m).softmax(-1) @ rep(v)",
        SHARED | {"q": "BC1K", "m": "B11N"},
        False,
    ),
    "einsum": (
        "torch.einsum('bhts,bshe->bthe', torch.einsum('bthe,bshe->bhts', q, k).softmax(-1), v).flatten(2)",
        {"q": "BMCK", "k": "BNCK", "v": "BNC5"},
        False,
    ),
    "merged heads": (
        "((q @ k.mT).view(B, 2, M, N) + m).view(-1, M, N).softmax(-1) @ v".replace(
            "q @ k.mT", "q.flatten(0, 1) @ k.flatten(0, 1).mT"
        )
        + ".flatten(0, 1)",
        {"q": "B2MK", "k": "B2NK", "v": "B2N5", "m": "B1MN"},
        False,
    ),
    "relu": ("(q @ k.mT).relu().square().tril() @ v", QKV, True),
    "a rotary embedding and a gate": (
        f"a, b = q.chunk(2, -1); {SDPA}(q * c + torch.cat((-b, a), -1) * s, k, v) * g.sigmoid()",
        QKV | {"c": "MK", "s": "MK", "g": "BCM5"},
        False,
    ),
    "a transposed result": (f"{SDPA}(q, k, v).transpose(1, 2).flatten(2)", QKV, False),
}


def attention_in(plan):
    lowered = lower(plan.program)
    (stage,) = lowered.typed.of_kind(AttentionStage).values()
    return lowered, stage


@pytest.mark.parametrize("name", FORMS)
def test_attention_is_one_launch(name):
    source, inputs, skips = FORMS[name]
    lowered, stage = attention_in(agreed_plan(source, torch.bfloat16, **inputs))
    assert [each.stage.kind for each in lowered.scheduled if not (each.is_constant or each.is_helper)] == [
        "attention"
    ]
    assert lowered.typed.torch_ops == () and any(stage.masking.visible) == skips


@pytest.mark.parametrize("options", ["", "need_weights=False", "key_padding_mask=m, need_weights=False"])
def test_multihead_attention_stores_no_scores(options):
    source = f"layer(nn.MultiheadAttention, K, 2)(x, y, y, {options})[0]"
    lowered, stage = attention_in(agreed_plan(source, x="MBK", y="NBK", m="bool BN"))
    assert not any(
        {stage.axes.queries, *stage.axes.keys} <= set(type.shape) for type in lowered.typed.types.values()
    )


def test_a_mask_that_is_a_weight_gives_ranges_whatever_it_holds():
    plan = agreed_plan("(q @ k.mT).masked_fill(weight(M, N) > 0.2, -math.inf).relu() @ v", **QKV)
    assert all(attention_in(plan)[1].masking.visible) and "range of keys" in plan.rewrites[0]


@pytest.mark.parametrize(
    "source",
    [
        "(q @ weight(K, N)).relu() @ weight(N, K)",
        "(q @ k.mT).softmax(-2) @ v",
        "((q @ k.mT).softmax(-1) + 1) @ v",
        "p = (q @ k.mT).softmax(-1); k.mul_(2); p @ v",
    ],
)
def test_other_pairs_of_products_stay_two_gemms(source):
    assert len(lower(agreed_plan(source, **QKV).program).typed.of_kind(GemmStage)) == 2


def test_a_gated_product_may_follow():
    source = f"h = {SDPA}(q, k, k); F.silu(h @ weight(K, N)) * (h @ weight(K, N))"
    assert len(attention_in(agreed_plan(source, **QKV))[0].typed.of_kind(GemmStage)) == 1


def test_weights_that_are_returned_are_still_computed():
    assert attention_in(agreed_plan("p = (q @ k.mT).softmax(-1); p @ v, p", **QKV))


@pytest.mark.parametrize(
    ("batch", "length", "dtype", "left"),
    [
        (1, 16, torch.bfloat16, ["aten.scaled_dot_product_attention"]),
        (32, 512, torch.bfloat16, []),
        (256, 512, torch.float32, []),
    ],
)
def test_heads_that_no_template_holds_go_to_the_better_estimate(batch, length, dtype, left):
    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x) + 1

    x = torch.empty(batch, 4, length, 512, dtype=dtype, device="meta")
    typed = lower(plan_graph(torch.export.export(Model(), (x,))).program).typed
    assert list(typed.torch_ops) == left and len(typed.of_kind(GemmStage)) == 2 * (not left)


def test_wide_fp32_heads_with_a_bias_get_the_kernel_that_has_registers_for_them():
    inputs = (*torch.empty(3, 2, 4, 64, 128), torch.empty(64, 64))
    module = type(
        "Model",
        (torch.nn.Module,),
        {"forward": lambda _, q, k, v, m: torch.nn.functional.scaled_dot_product_attention(q, k, v, m)},
    )()
    lowered, stage = attention_in(plan_graph(torch.export.export(module, inputs, strict=False)))
    assert stage.precision == "bf16x3" and lowered.typed.torch_ops == ()
