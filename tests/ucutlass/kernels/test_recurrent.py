"""Recurrent layers, planned from torch's own modules and compared with them in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import ucutlass
from ucutlass.compiler.lowering import headers, lower
from ucutlass.emulator import EmulationError
from ucutlass.planner.plan import plan_graph

LSTM = """ucutlass 1
input gates: f32[T=512, B=10, D=2, 4, H=256]
input w: f32[D, 4, H, H]
input h: f32[D, B, H]
input c: f32[D, B, H]
y, last = lstm(gates, w, h, c){}
return y, last"""
GRU = """ucutlass 1
input gates: bf16[T=512, B=10, 1, 3, H=256]
input w: bf16[1, 3, H, H]
input h: bf16[1, B, H]
input bias: bf16[1, 3, H]
y = gru(gates, w, h, bias).with_rows(4)
return y"""


@pytest.mark.wide
@pytest.mark.parametrize(
    ("layer", "keywords"),
    [
        (nn.LSTM, {"num_layers": 3, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"bias": False}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (nn.RNN, {"num_layers": 2, "batch_first": True}),
        (nn.RNN, {"nonlinearity": "relu", "bidirectional": True}),
    ],
)
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_a_layer_is_a_gemm_and_a_walk_and_equals_torchs(layer, keywords, batch):
    torch.manual_seed(0)
    model = layer(6, 10, **keywords)
    x = torch.randn((batch, 7, 6) if model.batch_first else (7, batch, 6))
    first = torch.randn(2, model.num_layers * (1 + model.bidirectional), batch, 10)
    states = tuple(first.clone().unbind()) if layer is nn.LSTM else first[0]
    program = plan_graph(torch.export.export(model, (x, states))).program
    kinds = [stage.kind for stage in program.stages]
    assert kinds.count("gemm") == kinds.count("recurrent") == model.num_layers
    assert lower(program).typed.torch_ops == ()
    results = ucutlass.interpret(program, x, *tree_leaves(states), params=model.state_dict())
    exact = copy.deepcopy(model).double()(
        x.double(), tuple(first.double()) if layer is nn.LSTM else first[0].double()
    )
    torch.testing.assert_close(list(results), tree_leaves(exact))


def drawn(steps, batch, directions, gates, width, device, dtype=torch.float32):
    shapes = [
        (steps, batch, directions, gates, width),
        (directions, gates, width, width),
        (directions, batch, width),
    ]
    gates, weights, hidden = (torch.randn(shape, device=device) for shape in shapes)
    return gates.to(dtype), (weights / width**0.5).to(dtype), hidden.to(dtype)


@pytest.mark.kernel
@pytest.mark.parametrize(("steps", "batch", "width"), [(4, 2, 256), (1, 1, 3), (5, 3, 37), (3, 1, 390)])
def test_the_lstm_kernel_equals_the_interpreter(device, steps, batch, width):
    """The widest weights do not all fit in shared memory."""
    torch.manual_seed(0)
    inputs = drawn(steps, batch, 2, 4, width, device)
    inputs += (torch.randn_like(inputs[2]),)
    kernel = ucutlass.compile(LSTM.format(""))
    expected = ucutlass.interpret(LSTM.format(""), *inputs)
    torch.testing.assert_close(kernel(*inputs), expected, rtol=1e-5, atol=1e-5, check_dtype=False)
    assert [(each.spill_bytes, each.stack_bytes) for each in kernel.resources] == [(0, 0)]


@pytest.mark.kernel
def test_a_gru_in_bf16_runs_without_clusters_on_strided_gates():
    torch.manual_seed(0)
    gates, weights, hidden = drawn(6, 6, 1, 3, 150, "cpu", torch.bfloat16)
    inputs = gates.transpose(0, 1), weights, hidden, torch.randn(1, 3, 150).bfloat16()
    result = ucutlass.compile(GRU, emulator=ucutlass.Emulator(gpu="a100-sxm"))(*inputs)
    torch.testing.assert_close(result.double(), ucutlass.interpret(GRU, *inputs), rtol=2**-8, atol=1e-5)


@pytest.mark.kernel
def test_a_cluster_reads_weights_that_fit_once_and_a_missing_barrier_is_caught(monkeypatch):
    emulator, inputs = ucutlass.Emulator(), drawn(3, 1, 2, 4, 256, "cpu")
    ucutlass.compile(LSTM.format(""), emulator=emulator)(*inputs, inputs[2].clone())
    read, fit = emulator.counts.bytes_by_tensor["w"], 8 * emulator.gpu.shared_bytes > inputs[1][0].nbytes
    assert emulator.counts.launches == 1 and (read == inputs[1].nbytes) == fit
    barrier = "block.step(count);\n    sync_cluster<Config::kBlocks>();"
    planted = headers() | {"recurrent.cuh": headers()["recurrent.cuh"].replace(barrier, "block.step(count);")}
    monkeypatch.setattr("ucutlass.compiler.kernel.headers", lambda: planted)
    with pytest.raises(EmulationError):
        ucutlass.compile(LSTM.format(""), emulator=ucutlass.Emulator())(*inputs, inputs[2].clone())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("h, c)", "h)"), "cannot take 3 tensors"),
        (("D=2", "D=3"), "1 or 2 directions"),
        (("[D, 4, H, H]", "[D, 4, H, B]"), r"and not f32\[D, 4, H, H\]"),
        (("{}", " >> it * 2"), "has no steps"),
        (("{}", ".with_rows(3)"), "cannot walk 3 rows"),
        (("{}", ".with_cluster(1, 0)"), "no cluster"),
    ],
)
def test_a_faulty_stage_is_refused_with_its_place(change, message):
    with pytest.raises(ucutlass.ProgramError, match=message) as caught:
        lower(ucutlass.parse(LSTM.replace(*change).format("")))
    assert caught.value.span.line == 6
