"""Dynamic sizes, CUDA graphs and training through the back end."""

import copy
import logging
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ucutlass
from ucutlass.backend import cuda_graphs
from ucutlass.compiler.lowering import lower
from ucutlass.reference.interpreter import simulate

FP32 = {"precision": "fp32"}


@pytest.fixture
def simulated(monkeypatch):
    """Programs run on the model of the kernels' rounding, which other tests hold to the kernels."""

    class Simulated:
        def __init__(self, program):
            self.lowered = lower(program)
            self.launches = self.lowered.launches

        def __call__(self, *inputs, params):
            return simulate(self.lowered, inputs, params)

    monkeypatch.setenv("UCUTLASS_EMULATE", "1")
    monkeypatch.setattr("ucutlass.backend.compiled_partition.Kernel", Simulated)
    monkeypatch.setattr("ucutlass.backend.graphs.device_for", lambda *_: None)


def placements_over(function, shapes, device="cpu"):
    ours = torch.compile(function, backend="ucutlass", dynamic=True, options=FP32)
    for shape in shapes:
        x = torch.randn(shape, device=device)
        with torch.no_grad():
            result, expected = ours(x), function(x)
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4, check_stride=True)
    return ucutlass.placements()


@pytest.mark.kernel
def test_one_plan_serves_more_lengths_than_a_graph_has_plans(device):
    def scaled(x):
        return (x / math.sqrt(x.shape[1])).softmax(-1).view(x.shape[0] * x.shape[1], -1)

    (placed,) = placements_over(scaled, [(2 + n % 3, n, 24) for n in range(12, 84)], device)
    assert (placed.launches, placed.torch_ops) == (1, ())


def test_sizes_far_from_the_first_get_a_plan_of_their_own(simulated):
    assert len(placements_over(lambda x: x.sum(1), [(4, 24), (30, 24), (400, 24), (900, 24), (5, 24)])) == 2


@pytest.mark.parametrize(
    ("function", "plans"),
    [
        (lambda x: x * (x.shape[0] - 1) / x.shape[1], 1),
        (lambda x: (x.T * 2)[1:].unsqueeze(0).expand(x.shape[0], -1, -1), 1),
        (lambda x: x * 2 + torch.ones(20, 20)[: x.shape[0], : x.shape[1]], 1),
        (lambda x: x * (x.shape[0] // 16), 3),
        (lambda x: x * min(x.shape[0], 7), 3),
        (lambda x: x * (x.shape[0] + x.shape[1]), 3),
    ],
    ids=["products", "views", "a table", "a quotient", "a minimum", "a sum"],
)
def test_a_number_that_follows_the_sizes_is_an_expression_or_is_planned_for_each(simulated, function, plans):
    placed = placements_over(function, [(9, 5), (6, 4), (18, 7)])
    assert len([each for each in placed if each.program]) == plans


@pytest.mark.parametrize(
    "function",
    [lambda x: torch.cat(x.chunk(2, -1)[::-1], -1) * x, lambda x: F.pad(x[:, ::2][:, ::3], (1, 2)) * 2],
    ids=["halves", "steps"],
)
def test_a_plan_for_a_quotient_serves_only_the_sizes_with_its_remainder(simulated, function):
    assert len(placements_over(function, [(3, 24), (3, 25), (3, 48), (3, 26), (3, 36)])) < 5


@pytest.mark.parametrize(
    ("how", "plans"), [(lambda x: F.interpolate(x, 46), 2), (lambda x: F.interpolate(x, None, 2), 1)]
)
def test_nearest_resampling_picks_pytorchs_neighbours_at_every_size(simulated, how, plans):
    assert len(placements_over(how, [(2, 3, 24), (2, 3, 14)])) == plans


def test_a_pool_takes_any_remainder(simulated):
    assert len(placements_over(lambda x: F.avg_pool2d(x, 2) * 2, [(3, 6, n) for n in (24, 25, 26)])) == 1


def packed_attention(x):
    q, k, v = x.view(*x.shape[:2], 3, 2, 16).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def test_a_batch_that_is_smaller_than_another_axis_does_not_prevent_a_range(simulated):
    project = nn.Linear(24, 96)
    assert (
        len(placements_over(lambda x: packed_attention(project(x)), [(2, n, 24) for n in (40, 41, 47)])) == 1
    )


def test_a_width_that_only_a_fused_op_fixes_is_pinned_without_a_log(simulated, caplog):
    layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True).eval()
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.addHandler(caplog.handler)
    try:
        assert len(placements_over(layer, [(3, 9, 32), (4, 17, 32), (3, 40, 32)])) == 1
    finally:
        logger.removeHandler(caplog.handler)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_a_size_that_gets_no_range_does_not_keep_later_ones_from_it(simulated):
    def shifted(x):
        return torch.cat([x[:, 1:], x[:, :1] * 2], 1).flip(1) + x.roll(3, 1)

    assert len(placements_over(shifted, [(3, n, 24) for n in (2, 9, 10, 11, 2)])) == 2


def test_a_fusion_that_pays_only_at_some_sizes_does_not_prevent_a_range(simulated, monkeypatch):
    monkeypatch.setattr("ucutlass.planner.conv_review._pays", lambda conv, _: conv.batch < 8)
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2))
    assert len(placements_over(model, [(2, 8, 12, 12), (3, 8, 14, 14), (9, 8, 20, 20)])) == 1


def test_a_result_of_another_type_is_a_fault(simulated, monkeypatch):
    monkeypatch.setattr("ucutlass.backend.compiled_partition._as_in_eager", lambda ys, *_: [ys[0].long()])
    with pytest.warns(UserWarning, match="fault of ucutlass"):
        assert not placements_over(lambda x: x > 0, [(3, 5)])[0].program


@pytest.fixture
def replays(monkeypatch):
    """Like a CUDA graph, a replay reads the captured addresses and fills the captured results."""
    replays = []

    def capture(run, device):
        results = run()

        def replay():
            replays.append(None)
            return [old.copy_(new) for old, new in zip(results, run(), strict=True)]

        return replay

    if not torch.cuda.is_available():
        monkeypatch.setattr(cuda_graphs, "capture", capture)
    return replays


@pytest.mark.kernel
def test_reduce_overhead_replays_a_capture_and_follows_inputs_and_weights(device, replays):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.u, self.v = (nn.Parameter(torch.randn(6, 40)) for _ in "uv")

        def forward(self, x):
            return x * (self.u * self.v + 1) + 1

    model = Scaled().to(device)
    ours, results, counts = torch.compile(model, backend="ucutlass", mode="reduce-overhead"), [], []
    with torch.no_grad():
        for call in range(8):
            if call == 3:
                model.u.mul_(2)
            if call == 6:
                model.v.data.add_(1)
                ucutlass.repack()
            x = torch.randn(6, 40, device=device)
            results.append((ours(x), model(x)))
            counts.append(len(replays))
    for result, expected in results:
        torch.testing.assert_close(result, expected)
    assert device == "cuda" or counts == [0, 1, 2, 2, 3, 4, 4, 5]


def test_reduce_overhead_also_replays_what_is_left_to_pytorch(simulated, replays):
    ours = torch.compile(lambda x: x.cumsum(0), backend="ucutlass", mode="reduce-overhead")
    for start in range(3):
        assert torch.equal(ours(x := torch.arange(start, start + 8)), x.cumsum(0))
    assert ucutlass.placements()[-1].torch_ops == ("aten.cumsum",)


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 48), nn.Linear(48, width)

    def forward(self, x):
        q, k, v = (
            part.unflatten(-1, (2, -1)).transpose(1, 2) for part in self.qkv(self.first(x)).chunk(3, -1)
        )
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


def gradients(model, parameters, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).square().sum(), [x, *parameters])


def test_a_transformer_blocks_gradients_come_from_our_products_within_the_error_of_bf16x3(simulated):
    torch.manual_seed(0)
    model, x = Block(), torch.randn(3, 20, 32)
    exact = copy.deepcopy(model).double()
    ours = gradients(torch.compile(model, backend="ucutlass"), model.parameters(), x)
    for result, expected in zip(ours, gradients(exact, exact.parameters(), x.double()), strict=True):
        assert (result - expected).norm() / expected.norm() < 2e-5
    placed = ucutlass.placements()
    assert sum((each.program or "").count("with_precision(bf16x3)") for each in placed) == 6 + 12
    assert {op for each in placed for op in each.torch_ops} <= {"aten.ones", "aten.all", "aten.cat"}


def test_a_float_attribute_does_not_cut_a_dynamic_training_graph(simulated):
    class Normed(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y * torch.rsqrt(y.square().mean(-1, True) + self.eps)

    model, x = Normed(24, 16), torch.randn(5, 24)
    ours = torch.compile(model, backend="ucutlass", dynamic=True, options=FP32)
    for model.eps in (0.1, 0.5):
        found, expected = (gradients(side, model.parameters(), x) for side in (ours, model))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        assert all(each.program and not each.torch_ops for each in ucutlass.placements())


@pytest.mark.wide
@pytest.mark.kernel
def test_training_follows_eager_step_by_step(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 24), nn.ReLU()).to(device)
    twin = copy.deepcopy(model)
    sides = (torch.compile(model, backend="ucutlass", options=FP32), twin)
    optimizers = [torch.optim.SGD(side.parameters(), lr=0.1, fused=True) for side in sides]
    for x in torch.randn(3, 5, 24, device=device):
        for side, optimizer in zip(sides, optimizers, strict=True):
            optimizer.zero_grad()
            side(x).sum().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-4)
    assert [bool(each.program) for each in ucutlass.placements()] == [True, True]


def test_a_cache_that_starts_empty_and_grows_leaves_nothing_to_pytorch(simulated):
    def step(x, keys, values):
        keys, values = torch.cat([keys, x.tanh()], -2), torch.cat([values, x], -2)
        return torch.nn.functional.scaled_dot_product_attention(x, keys, values), keys, values

    ours, caches = torch.compile(step, backend="ucutlass", options=FP32), torch.empty(2, 0).unbind()
    for _ in range(9):
        x = torch.randn(2, 3, 1, 16)
        with torch.no_grad():
            result, expected = ours(x, *caches), step(x, *caches)
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
        caches = result[1:]
    placed = ucutlass.placements()
    assert len(placed) < 5 and all(each.launches and not each.torch_ops for each in placed)
