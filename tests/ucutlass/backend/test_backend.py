"""The torch.compile back end. Products are in fp32, whose kernels build in seconds."""

import itertools
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ucutlass
from ucutlass.backend import compiled_partition
from ucutlass.codegen.template import Rounding
from ucutlass.language import ir
from ucutlass.language.types import infer_types
from ucutlass.planner.plan import plan_graph
from ucutlass.reference import interpreter
from ucutlass.tuning import store as tuned

pytestmark = pytest.mark.kernel


@torch.library.custom_op("ucutlass_tests::reverse", mutates_args=())
def reverse(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1)


reverse.register_fake(torch.empty_like)


class Model(nn.Module):
    """`body` gets the module's `layer`, which is always the same kernel."""

    def __init__(self, body=lambda layer, x: layer(x)):
        super().__init__()
        self.fc, self.body = nn.Linear(24, 24), body

    def forward(self, x):
        return self.body(lambda value: self.fc(value).relu_(), x)


def compiled(model, **options):
    return torch.compile(model, backend="ucutlass", options={"precision": "fp32"}, **options)


def agree(ours, model, *inputs):
    with torch.no_grad():
        torch.testing.assert_close(ours(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)
    return ucutlass.placements()


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_model_matches_eager_at_several_batch_sizes(device, dynamic):
    model = Model(lambda layer, x: layer(layer(x)).view(len(x), 2, -1)).to(device)
    ours = compiled(model, dynamic=dynamic)
    placed = [
        each for rows in (5, 9, 12) for each in agree(ours, model, torch.randn(rows, 24, device=device))
    ]
    # Without `dynamic`, torch.compile makes a size a symbol once it has changed.
    assert [(each.launches, each.torch_ops) for each in placed] == [(2, ())] * (1 if dynamic else 2)


@pytest.mark.wide
def test_grouped_causal_attention_runs_on_our_kernels(device):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    q, k, v = (torch.randn(2, heads, 11, 8, device=device) for heads in (4, 2, 2))
    (placed,) = agree(compiled(attend), attend, q, k, v)
    assert placed.program.count("attention(") == 1 and placed.torch_ops == ()


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_layers_of_evaluation_mode_are_planned(monkeypatch, norm_first):
    """The programs are interpreted, to spare their kernels' builds."""

    def call(self, *inputs, params):
        return interpreter.execute(self.typed, inputs, params, lambda _: Rounding())

    def build(self, program):
        self.typed, self.launches = infer_types(program), len(program.stages)

    monkeypatch.setenv("UCUTLASS_EMULATE", "1")
    monkeypatch.setattr(ucutlass.Kernel, "__init__", build)
    monkeypatch.setattr(ucutlass.Kernel, "__call__", call)
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, norm_first=norm_first).eval()

    def model(x, padding, later):
        x = layer(layer(x, src_key_padding_mask=padding), later)
        return layer.self_attn(x, x, x, need_weights=False)[0]

    masks = torch.arange(5) > torch.tensor([[4], [2]]), torch.ones(5, 5).triu(1).bool()
    placed = agree(compiled(model), model, torch.randn(2, 5, 16), *masks)
    assert sum((each.program or "").count("softmax(") for each in placed) == 3


def test_optimize_builds_at_once_and_follows_the_weights(device):
    model, x = Model().to(device), torch.randn(5, 24, device=device)
    ours = ucutlass.optimize(model, (x,), precision="fp32")
    assert ucutlass.placements()[0].launches == 1
    model.load_state_dict(Model().state_dict())
    assert agree(ours, model, x) == []


@pytest.mark.wide
def test_a_hook_that_is_added_later_is_followed(device):
    model, x = Model().to(device), torch.randn(5, 24, device=device)
    ours = ucutlass.optimize(model, (x,), precision="fp32")
    with model.fc.register_forward_hook(lambda module, given, y: y.flip(0)):
        agree(ours, model, x)
    assert agree(ours, model, x) == []


def test_optimize_leaves_no_trace_of_its_example(device):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(24)).to(device)
    x = -torch.ones(5, 24, device=device)
    ucutlass.optimize(model, x)
    assert x.eq(-1).all() and model[1].num_batches_tracked == 0 and model[1].running_var.eq(1).all()


def broken(layer, x):
    x = layer(x)
    torch._dynamo.graph_break()
    return layer(x)


@pytest.mark.parametrize(
    ("body", "listed"),
    [
        (broken, "a graph break at test_backend.py"),
        (lambda layer, x: layer(reverse(layer(x))), "reverse.default; an op that the planner does not know"),
        (lambda layer, x: layer(layer(x).atan()), "left to PyTorch: aten.atan"),
        (lambda layer, x: (layer(x), x.nonzero()), "a shape that depends on a tensor's values"),
        (lambda layer, x: layer(torch.fft.fft(x).real.contiguous().atan()), "a torch.complex64 tensor"),
    ],
)
def test_what_stays_with_pytorch_is_listed(device, body, listed):
    model = Model(body).to(device)
    placed = agree(compiled(model, fullgraph=body is not broken), model, torch.randn(5, 24, device=device))
    assert listed in "\n".join(map(str, placed)) and any(each.launches for each in placed)


def test_results_share_memory_and_have_strides_as_in_eager(device):
    def body(layer, x):
        y = layer(x)
        row = y[0]
        y[:, 0] = 7
        return row, y.T, x.T

    model, x = Model(body).to(device), torch.randn(5, 24, device=device)
    agree(ours := compiled(model), model, x)
    with torch.no_grad():
        row, transposed, same = ours(x)
    assert row.data_ptr() == transposed.data_ptr() and transposed.stride() == (1, 24) and same._base is x


def test_a_forward_that_turns_gradients_off_runs_on_our_kernels(device):
    model = Model(torch.no_grad()(lambda layer, x: layer(x))).to(device)
    result = compiled(model)(torch.randn(5, 24, device=device))
    assert ucutlass.placements()[0].launches == 1 and not result.requires_grad and torch.is_grad_enabled()


def test_cpu_tensors_stay_with_pytorch_without_the_emulator(monkeypatch):
    monkeypatch.delenv("UCUTLASS_EMULATE", raising=False)
    with pytest.warns(UserWarning, match="UCUTLASS_EMULATE=1"):
        (placed,) = agree(compiled(model := Model()), model, torch.randn(5, 24))
    assert placed.program is None


def test_a_wrong_result_is_never_delivered(device, monkeypatch):
    monkeypatch.setattr(ucutlass.Kernel, "__call__", lambda self, x, params: x * 0)
    model = Model().to(device)
    with pytest.warns(UserWarning, match="differs from PyTorch's"):
        assert agree(compiled(model), model, torch.randn(5, 24, device=device))[0].program is None


def with_clock(monkeypatch, *times_ms):
    script = iter(times_ms)
    monkeypatch.setattr(compiled_partition, "time_ms", lambda function, tensors: next(script))


@pytest.mark.parametrize(("eager_ms", "launches"), [(3.0, 1), (1.0, 0)])
def test_the_faster_side_gets_the_work(device, monkeypatch, eager_ms, launches):
    with_clock(monkeypatch, 2.0, eager_ms)
    model = Model().to(device)
    (placed,) = agree(compiled(model), model, torch.randn(5, 24, device=device))
    assert placed.launches == launches and ("1 ms against 2 ms" in str(placed)) != launches


def test_only_the_slower_region_goes_to_pytorch(device, monkeypatch):
    pairs = itertools.pairwise([8] + [24] * 9)
    model = nn.Sequential(*(part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU()))).to(device)
    # Ours; the first layer with PyTorch; the eight equal ones too; eager.
    with_clock(monkeypatch, 5.0, 4.0, 6.0, 7.0)
    (placed,) = agree(compiled(model), model, torch.randn(5, 8, device=device))
    assert (placed.launches, placed.torch_ops) == (8, ("aten.linear", "aten.relu"))
    assert "runs it faster" in placed.notes[0]


def test_the_tuning_of_an_earlier_run_is_reused(device):
    model, x = nn.Softmax(-1), torch.randn(40, 24, device=device)
    draft = plan_graph(torch.export.export(model, (x,))).program
    best = replace(draft, statements=(replace(draft.statements[0], options=ir.Options(threads=64)),))
    tuned.remember(draft, best, compiled_partition._gpu_name(), measured=False)
    (placed,) = agree(compiled(model), model, x)
    assert placed.tuned and ".with_threads(64)" in placed.program


def test_bad_arguments_are_refused_with_the_fix():
    with pytest.raises(ucutlass.InputError, match="use one of auto, fp32"):
        ucutlass.optimize(Model(), torch.ones(1, 24), precision="fp4")
    with pytest.raises(ucutlass.InputError, match="in a tuple"):
        ucutlass.optimize(Model(), {"x": torch.ones(1, 24)})
    with pytest.raises(RuntimeError, match="has no option mode=max-autotune"):
        torch.compile(Model(), backend="ucutlass", mode="max-autotune")(torch.ones(1, 24))


def test_the_back_end_imports_no_other_package_of_ours():
    code = "import sys, ucutlass.backend; print({'agent', 'sol', 'kernelbench_tasks'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_a_compiled_model_draws_what_eager_draws_from_the_same_seed(device):
    model = Model(lambda layer, x: layer(x) + torch.randn_like(x) * F.dropout(torch.rand_like(x))).to(device)
    x, results = torch.randn(5, 24, device=device), []
    for each in (model, compiled(model)):
        torch.manual_seed(0)
        with torch.no_grad():
            results.append(each(x))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert any("random numbers" in note for each in ucutlass.placements() for note in each.notes)
