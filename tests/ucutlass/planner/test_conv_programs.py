"""Convolutions in the language and the planner. Nothing here is compiled."""

import random

import pytest
import torch
from torch import nn

import ucutlass
from sol.predict import predict
from ucutlass.compiler.lowering import lower
from ucutlass.gpus import GPUS
from ucutlass.planner.plan import plan_graph

SIGNATURE = """ucutlass 1
input x: f32[B=8, C=32, H=20, W=20]
param w: f32[N=64, C, 3, 3]
param row: f32[W2=18]
"""
RESULT = "y: f32[B, N, P=18, W2] ="


@pytest.mark.parametrize(
    ("statement", "place", "words"),
    [
        ("y = conv(x, w)", "y", r"write y: f32\[B, N, P=18, Q=18\]"),
        (f"{RESULT} conv(x, w).stride(2)", "y", r"gives \[64, 9, 9\]"),
        (f"{RESULT} conv_transpose(x, w)", "w)", "do not fit the input"),
        (f"{RESULT} conv(x, w).groups(2)", "w)", "in 2 group"),
        (f"{RESULT} conv(x, row)", "row", "cannot convolve"),
        (f"{RESULT} conv(x, w).stride(1, 1, 1)", ".stride", "one for each"),
        (f"{RESULT} conv(x, w).stride(0)", ".stride", "no convolution"),
        (f"{RESULT} conv(x, w).dilation(10)", "y", "larger than its input"),
        (f"{RESULT} conv(x, w) >> it + x", "+", "cannot broadcast"),
        (f"{RESULT} conv(x, w).with_algorithm(im2col) >> it + row", ".with_algorithm", "each image"),
        (f"{RESULT} conv(x, w) >> sum(it)", "sum", "has no axes"),
        (f"{RESULT} conv(x, w).along(1) >> cumsum(it)", "cumsum", "map stage"),
        (f"{RESULT} conv(x, w).along(1)", ".along", "no step uses"),
        (f"{RESULT} conv(x, w) >> max_pool(it)", "max_pool", "no window"),
        (f"{RESULT} conv(x, w).window(3, 3) >> max_pool(it)", ".window", "1, 2, 4 or 8"),
        ("y = conv(x, w).window(2, 2) >> avg_pool(it)", "y", r"write y: f32\[B, N, P=9, Q=9\]"),
        ("y = map(x).window(2, 2) >> avg_pool(it)", "y", "must say so"),
        ("y = map(x) >> avg_pool(it)", "avg_pool", "only a conv stage"),
        (f"{RESULT} conv(x, w) >> convolve(triu(it))", "triu", "prologue cannot use triu"),
        (f"{RESULT} conv(x, w) >> convolve(it) + convolve(-it)", "convolve(-", "convolves once"),
        (f"{RESULT} conv(x, w).along(0, 2, 3) >> it - mean(it)", "y", "do the reduction in a map stage"),
        (f"{RESULT} conv(x, w).along(1).with_channels(32, 8) >> softmax(it)", ".with_channels", "larger box"),
        (f"{RESULT} conv(x, w).with_box(1, 1, 12, 16)", ".with_box", "powers of two"),
        (f"{RESULT} conv(x, w).with_box(1, 1, 32, 32).with_channels(64, 8)", ".with_box", "registers"),
        (f"{RESULT} conv(x, w).with_channels(20, 8)", ".with_channels", "multiple of 8"),
        (f"{RESULT} conv(x, w).with_split(4)", ".with_split", "only a reduction"),
        (f"{RESULT} conv(x, w).with_algorithm(box).with_stages(3)", ".with_stages", "box kernel has no"),
        (f"{RESULT} conv(x, w).with_cluster(2, 1)", ".with_cluster", "on sm_100a, and the target"),
        (f"{RESULT} conv(x, w).with_tile(128, 64, 24)", ".with_tile", "use one of 64, 32"),
        (f"{RESULT} conv(x, w).with_tile(256, 256, 64)", ".with_tile", "registers"),
        (f"{RESULT} conv(x, w).with_stages(30)", ".with_stages", "shared memory"),
        (f"{RESULT} conv(x, w).with_precision(fp32).with_stages(3)", ".with_stages", "CUDA cores"),
        ("y: f32[B, N, P=18, W2] channels_last = gemm(x, w.T)", "w.T", "cannot multiply"),
    ],
)
def test_a_mistake_is_located_and_explained(statement, place, words):
    with pytest.raises(ucutlass.ProgramError, match=words) as refusal:
        lower(ucutlass.parse(f"{SIGNATURE}{statement}\nreturn y"))
    assert refusal.value.span.line == 5
    assert statement[refusal.value.span.column - 1 :].startswith(place)


def planned(model, x):
    """The lowered program, once it is shown to agree with the model in float64."""
    program = plan_graph(torch.export.export(model, (x,), strict=False)).program
    assert ucutlass.parse(ucutlass.format_program(program)) == program
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with torch.no_grad():
        torch.testing.assert_close(ucutlass.interpret(program, x, params=state), model.double()(x.double()))
    return lower(program)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_random_convolution_is_planned_whole(seed):
    rng, count = random.Random(seed), 1 + seed % 3
    groups, stride = rng.choice([1, 1, 2, 5]), rng.randint(1, 3)
    inputs, outputs = groups * rng.choice([1, 3, 16]), groups * rng.choice([1, 2, 24])
    window = [rng.randint(1, 4) for _ in range(count)]
    options = {"dilation": rng.randint(1, 2), "groups": groups, "bias": rng.random() < 0.7}
    if seed % 2:
        options |= {"padding": rng.randint(0, 1), "output_padding": rng.randrange(stride)}
    else:
        options["padding"] = rng.choice([0, 2, "same", "valid"] if stride == 1 else [0, 1])
    conv = getattr(nn, f"Conv{'Transpose' * (seed % 2)}{count}d")(inputs, outputs, window, stride, **options)
    x = torch.randn(*rng.choice([(), (1,), (3,)]), inputs, *(rng.randint(7, 11) for _ in range(count)))
    lowered = planned(nn.Sequential(conv, nn.SiLU()), x)
    assert lowered.typed.torch_ops == () and len(lowered.program.stages) == 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Conv2d(32, 32, size, padding="same") for size in (3, 3, 1))
        self.norm = nn.BatchNorm2d(32)

    def forward(self, x):
        h = torch.relu(self.norm(self.first(x)))
        return self.third(torch.relu(self.second(h) + h))


def in_tf32(lowered):
    text = ucutlass.format_program(lowered.program).replace(".weight)", ".weight).with_precision(tf32)")
    return lower(ucutlass.parse(text))


@pytest.mark.parametrize(("training", "launches"), [(False, 3), (True, 5)])
def test_tensors_stay_channels_last_between_convolutions(training, launches):
    lowered = in_tf32(planned(Block().train(training), torch.randn(4, 32, 12, 12)))
    *inner, last = (
        stage for stage in lowered.program.stages if stage.kind == "conv" and not stage.geometry.along
    )
    assert (
        all(stage.results[0].type.channels_last for stage in inner) and not last.results[0].type.channels_last
    )
    kinds = [stage.kind for stage in predict(lowered, GPUS["h100-sxm"]).stages]
    assert (lowered.launches, kinds.count("copy"), kinds.count("conv")) == (launches, 0, 3 + training)


def test_a_channels_last_input_is_taken_as_it_is():
    x = torch.randn(4, 32, 12, 12).to(memory_format=torch.channels_last)
    lowered = in_tf32(planned(nn.Sequential(nn.Conv2d(32, 64, 3), nn.GELU()), x))
    assert lowered.launches == 1 and lowered.program.stages[0].results[0].type.channels_last


@pytest.mark.parametrize(
    ("conv", "precision"),
    [
        (nn.Conv2d(32, 32, 3, groups=32), "fp32"),
        (nn.Conv2d(3, 64, 3), "fp32"),
        (nn.Conv2d(32, 64, 3, groups=2), "bf16x3"),
    ],
)
def test_few_channels_stay_in_fp32_unless_a_precision_is_chosen(conv, precision):
    assert planned(conv, torch.randn(2, conv.in_channels, 9, 9)).precision == precision


def test_a_padding_mode_is_a_map():
    conv = nn.Conv2d(16, 16, 3, padding=1, padding_mode="reflect")
    assert planned(conv, torch.randn(2, 16, 9, 9)).typed.torch_ops == ()
