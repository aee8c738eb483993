import math
from dataclasses import replace

import pytest
import torch

from agent.workload import Workload
from kernelbench_tasks.evaluation.draws import POOL_SIZE, sample_values
from kernelbench_tasks.problem import load_problem
from kernelbench_tasks.shrinking.shape_trace import ShapeTrace, meta_run, shapes_of
from kernelbench_tasks.shrinking.shrink import shrink
from kernelbench_tasks.shrinking.size_constants import stored_shapes
from kernelbench_tasks.trace import trace
from ucutlass.errors import InputError
from ucutlass.reference.interpreter import interpret

TEMPLATE = """\
import math
import torch
from torch import nn
{constants}
class Model(nn.Module):
    def __init__(self, a, b, c=None):
        super().__init__()
        self.fc = nn.Linear(a, b)
        self.c = c
        {layers}
    def forward(self, x):
        return {forward}
def get_inputs():
    return [{inputs}]
def get_init_inputs():
    return [{arguments}]
"""


@pytest.fixture
def make(tmp_path):
    def make(
        constants="M, K, N = 512 * 2, 8192, 8192",
        layers="",
        forward="self.fc(x)",
        inputs="torch.rand(M, K)",
        arguments="K, N",
    ):
        path = tmp_path / "problem.py"
        parts = {"layers": layers, "forward": forward, "inputs": inputs, "arguments": arguments}
        path.write_text(TEMPLATE.format(constants=constants, **parts))
        return load_problem(path)

    return make


def sizes(problem):
    """M, K and N, of a problem that has been shown to run."""
    model, inputs = problem.model(), problem.inputs()
    model(*inputs)
    return inputs[0].shape[0], model.fc.in_features, model.fc.out_features


@pytest.mark.parametrize(
    "parts",
    [
        {},
        {"constants": "", "inputs": "torch.rand(8192, 8192)", "arguments": "8192, 8192"},
        {
            "constants": "def size(n=4096): return n",
            "inputs": "torch.rand(999, size())",
            "arguments": "size(), 4096",
        },
        {"forward": "self.fc(x.view(-1, 8192))"},
    ],
    ids=["named", "inline", "default argument", "within forward"],
)
def test_sizes_become_small_ragged_and_different(make, parts):
    found = sizes(shrink(make(**parts)))
    assert len(set(found)) == 3
    assert all(136 <= size <= 330 and size % 32 for size in found)


def test_remainders_by_eight_are_kept_and_small_sizes_stay(make):
    m, k, n = sizes(shrink(make("M, K, N = 48, 8205, 2949")))
    assert (m, k % 8, n % 8) == (48, 8205 % 8, 2949 % 8)
    assert max(k, n) <= 330


def test_sizes_that_must_be_equal_stay_equal(make):
    m, k, n = sizes(shrink(make(forward="self.fc(x) + x")))
    assert m != k == n <= 330


def test_divisibility_is_kept(make):
    problem = make("M, K, N = 1024, 4096, 6144", layers="self.norm = nn.GroupNorm(96, b)")
    assert sizes(shrink(problem))[2] in (192, 288)


def test_groups_that_fit_an_epilogue_keep_their_width(make):
    norm = {"layers": "self.norm = nn.GroupNorm(96, b)", "forward": "self.norm(self.fc(x))"}
    small = shrink(make("M, K, N = 1024, 6144, 6144", **norm))
    _, k, n = sizes(small)
    assert n == 64 * small.model("meta").norm.num_groups and k != n and max(k, n) <= 330


def test_sizes_tied_by_a_ratio_shrink_together(make):
    problem = make("M, K, N = 1024, 4096, 12288", forward="self.fc(x) + torch.cat([x, x, x], 1)")
    _, k, n = sizes(shrink(problem))
    assert n == 3 * k < 1000


@pytest.mark.parametrize("forward", ["self.fc(x) / self.c", "(self.fc(x) + x) / self.c"])
def test_a_divisor_that_equals_a_size_does_not_change(make, forward):
    small = shrink(make(forward=forward, arguments="K, N, 8192"))
    assert small.init_inputs()[2] == 8192
    assert max(sizes(small)) <= 330


def test_a_scalar_may_follow_a_dimension_by_a_power(make):
    assert max(sizes(shrink(make(forward="self.fc(x) / math.sqrt(K)")))) <= 330


def test_a_size_that_a_scalar_follows_otherwise_stays_full(make):
    m, k, n = sizes(shrink(make(forward="self.fc(x) / (K - 1)")))
    assert k == 8192
    assert max(m, n) <= 330


DEEP = {
    "constants": "M, K, N, C = 1024, 2048, 4096, 4096",
    "layers": "self.rest = nn.Sequential(*(nn.Linear(b, b) for _ in range(4)))",
    "forward": "self.rest(self.fc(x)) / self.c",
    "arguments": "K, N, C",
}


def test_a_deep_model_is_exported_only_at_its_full_and_its_final_sizes(make, monkeypatch):
    exported, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *a, **k: exported.append(a) or export(*a, **k))
    small = shrink(make(**DEEP))
    assert len(exported) == 2 and small.init_inputs()[2] == 4096 and max(sizes(small)) <= 330


def test_a_meta_run_that_misses_a_change_is_overruled_by_the_export(make, monkeypatch):
    def blind(problem):
        return ShapeTrace(tuple(replace(step, scalars=()) for step in meta_run(problem).steps))

    monkeypatch.setattr("kernelbench_tasks.shrinking.size_constants.meta_run", blind)
    assert sizes(shrink(make(**DEEP | {"forward": "self.rest(self.fc(x)) / (K - 1)"})))[1] == 2048


def test_requested_sizes_are_honoured_up_to_the_true_size(make):
    wanted = {("x", 0): 5000, ("x", 1): 400, ("fc.weight", 1): 520, ("fc.weight", 0): 290}
    assert sizes(shrink(make(), wanted)) == (1024, 520, 296)


def test_many_small_axes_shrink_when_their_product_is_huge(make):
    small = shrink(make("K = N = 64", inputs="torch.rand(64, 48, 56, 40, K)"))
    assert math.prod(stored_shapes(small)["x"]) < 1 << 21


def test_a_small_problem_is_unchanged(make):
    problem = make("M, K, N = 256, 128, 300")
    assert shrink(problem) == problem


def test_a_problem_that_will_not_shrink_is_kept_or_refused_by_its_size(make):
    problem = make("M = K = N = int(6e2)")
    assert shrink(problem) == problem
    with pytest.raises(InputError, match="--set"):
        shrink(make("M = K = N = int(6e4)"))


def test_pools_follow_the_full_size_without_building_it(make):
    problem = make(
        "M, K, N = 10**6, 10**6, 10**6",
        layers="self.w = nn.Parameter(torch.randn(a, b).T / math.sqrt(a) + 2)",
        inputs="torch.rand(M, K).softmax(-1)",
    )
    pools = sample_values(problem, seed=1)
    assert {name: pool.shape for name, pool in pools.items()} == dict.fromkeys(
        ["x", "w", "fc.weight", "fc.bias"], (POOL_SIZE,)
    )
    assert pools["fc.weight"].abs().max() == pytest.approx(1e-3, rel=0.01)
    assert (pools["w"].mean(), pools["w"].std()) == pytest.approx((2, 1e-3), rel=0.02)
    assert pools["x"].mean() == pytest.approx(1e-6, rel=0.02)


def test_pools_depend_on_the_seed_alone(make):
    problem = make()
    first, again, other = (sample_values(problem, seed)["x"] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_what_cannot_be_replayed_takes_the_shrunken_values(make):
    problem = make(layers="nn.init.trunc_normal_(self.fc.weight, std=0.3)", inputs="torch.rand(M, K).triu()")
    pools = sample_values(problem, seed=1)
    assert pools["fc.weight"].std() == pytest.approx(0.3, rel=0.05)
    assert 0.1 < (pools["x"] == 0).float().mean() < 0.9


@pytest.mark.parametrize("forward", ["x[0].index_add(0, x[1], x[2])", "x[0].index_put((x[1],), x[2])"])
def test_stored_rows_shrink_with_their_indices_and_their_table(make, forward):
    inputs = "[torch.zeros(1024, 4096), torch.randint(0, 1024, (8192,)), torch.rand(8192, 4096)]"
    small = shrink(make(forward=forward, inputs=inputs, arguments="2, 2"))
    assert small.model()(*small.inputs()).numel() < 2**20


def test_channels_shrink_with_the_size_that_they_are_flattened_to(make):
    layers = "self.convs = nn.Sequential(nn.Conv2d(3, 512, 16, 16), nn.ReLU(), nn.Conv2d(512, 512, 1))"
    forward, inputs = "self.fc(self.convs(x).flatten(1))", "torch.rand(4, 3, 112, 112)"
    small = shrink(make("", layers, forward, inputs, "512 * 7 * 7, 1000"))
    model = small.model()
    assert model.fc.in_features == 49 * model.convs[2].out_channels < 49 * 256


def test_a_recurrent_layer_costs_a_product_in_each_step_and_shrinks_as_a_deep_model(make):
    layers, inputs = "self.rnn = nn.LSTM(a, b, 2)", "torch.rand(512, 10, 128)"
    problem = make("", layers, "self.rnn(x)[0]", inputs, "128, 256")
    products = 512 * 10 * 4 * 256 * (128 + 3 * 256)
    assert shapes_of(trace(problem)).work == pytest.approx(products, rel=0.05)
    assert shapes_of(trace(shrink(problem))).work < products / 10


def test_a_deep_model_whose_channels_cannot_shrink_gets_small_images(make):
    blocks = "*(layer for _ in range(int(11.0)) for layer in (nn.Conv2d(c, c, 1), *[nn.ReLU()] * int(3e1)))"
    stuck = "".join(f"nn.Conv2d(int({a}.0), {b}, 1), " for a, b in ((3, 512), (512, 384), (384, 256)))
    layers = f"c = int(256.0); self.convs = nn.Sequential({stuck}{blocks})"
    small = shrink(make("", layers, "self.convs(x)", "torch.rand(4, 3, 96, 96)", "8, 8"))
    assert small.inputs()[0].shape == (2, 3, 40, 40)


def test_a_length_that_a_factor_resamples_keeps_a_program_that_serves_both_sizes(write_problem):
    forward = "return F.interpolate(x, scale_factor=0.7, mode='linear')"
    workload = Workload(load_problem(write_problem(forward, inputs="torch.rand(M, N, K)")))
    (x,) = workload.small.inputs()
    assert x.numel() < 2**24
    torch.testing.assert_close(interpret(workload.draft, x), workload.small.model()(x.double()))
