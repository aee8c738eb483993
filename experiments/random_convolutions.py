"""Builds seeded random convolutions, with random prologues and epilogues, and compares them with float64.

    python -m experiments.random_convolutions [--seeds FIRST END] [--gpu NAME] [--separable | --im2col]

Each runs on the emulator at two sizes. The exit status is 1 if one is wrong, spills or serialises its wgmma.
With --separable, each is a pointwise convolution whose prologue starts with a depthwise one.
With --im2col, each runs on that kernel and not on the box kernel, in a random one of its configurations.
"""

import argparse
import random
import sys
from typing import NamedTuple

import torch

import ucutlass
from ucutlass.compiler.lowering import lower
from ucutlass.compiler.targets import for_gpu
from ucutlass.gpus import DEFAULT_GPU, find_gpu
from ucutlass.language.kinds.conv_geometry import SpatialAxis
from ucutlass.language.printer import format_program
from ucutlass.tuning.tuner import candidates

# The relative error of each precision, with room for the cancellation of a softmax.
LIMITS = {"fp32": 5e-6, "bf16x3": 5e-5, "tf32": 2e-3, "fp16": 2e-3, "bf16": 2e-2}
# The pool's side, the axes that the steps reduce, the shapes of the results, and the steps.
EPILOGUES = {
    "pointwise": (0, "", ("whole",), ">> relu(it + b) * 2"),
    "residual": (0, "", ("whole",), ">> it + b + r"),
    "max pool": (2, "", ("pooled",), ">> tanh(it + b) >> max_pool(it) * b"),
    "softmax": (0, "channels", ("whole",), ">> it + b >> softmax(it) + b"),
    "softmax, pool": (2, "channels", ("pooled",), ">> softmax(it + b) >> avg_pool(it)"),
    "pool, channels": (2, "channels", ("reduced",), ">> max_pool(it) >> log_softmax(it) * b >> amin(it)"),
    "mean": (0, "positions", ("reduced",), ">> gelu(it) >> mean(it) + b"),
    "pool, sum": (2, "image", ("reduced",), ">> avg_pool(it + b) >> sum(it * it)"),
    "statistics": (0, "batch", ("reduced", "whole", "reduced"), ">> y1 = it + b >> y2 = mean(it) >> var(y1)"),
    "first axis": (0, "first", ("reduced",), ">> logsumexp(it)"),
    "statistics, pool": (
        2,
        "positions",
        ("pooled", "reduced", "reduced"),
        ">> z = it + b >> y1 = mean(z) >> y2 = var(z) >> max_pool(z * b)",
    ),
    "channel norm": (0, "channels", ("whole",), ">> it + b >> (it - mean(it)) * rsqrt(var(it) + 0.1)"),
}


class Drawn(NamedTuple):
    """`program` gives the text for an input of these lengths. A large `batch` there leads to large boxes.

    If it `is_separable`, the `axes` are those of the depthwise convolution.
    """

    name: str
    dtype: str
    precision: str
    axes: tuple[SpatialAxis, ...]
    lengths: tuple[int, ...]
    channels: tuple[int, int, int]
    layouts: tuple[str, str]
    has_prologue: bool
    batch: int
    is_separable: bool = False
    algorithm: str = "box"

    def shapes(self, batch: int, lengths: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        groups, inputs, outputs = self.channels
        weights = (groups * inputs, outputs) if self.axes[0].transposed else (groups * outputs, inputs)
        ones, window = (1,) * len(lengths), tuple(axis.size for axis in self.axes)
        return {
            "x": (batch, groups * inputs, *lengths),
            "r": (batch, groups * outputs, *map(SpatialAxis.count, self.axes, lengths)),
            "w": (*weights, *(ones if self.is_separable else window)),
            "b": (groups * outputs, *ones),
            "s": (groups * inputs, *ones),
            **({"d": (inputs, 1, *window)} if self.is_separable else {}),
        }

    @property
    def program(self) -> str:
        def listed(items: object) -> str:
            return str(items).replace("'", "").strip("[](),")

        (side, over, results, steps), shapes = EPILOGUES[self.name], self.shapes(3, self.lengths)
        spatial = list(range(2, len(shapes["x"])))
        along = {"": [], "channels": [1], "positions": spatial, "image": [1, *spatial]}
        along |= {"batch": [0, *spatial], "first": [2]}
        source = [f"B={self.batch}", shapes["x"][1], *(f"L{n}={size}" for n, size in enumerate(self.lengths))]
        whole = ["B", shapes["r"][1], *(f"P{n}={size}" for n, size in enumerate(shapes["r"][2:]))]
        pooled = [*whole[:2], *(f"Q{n}={size // (side or 1)}" for n, size in enumerate(shapes["r"][2:]))]
        reduced = [1 if a in along[over] else dim for a, dim in enumerate(pooled if side else whole)]
        kinds = {"whole": whole, "pooled": pooled, "reduced": reduced}
        names = ["y", "y1", "y2"][: len(results)]
        types = [
            f"{name}: f32[{listed(kinds[kind])}] {self.layouts[1]}"
            for name, kind in zip(names, results, strict=True)
        ]
        fields = ("stride", "padding", "dilation", "extra")
        geometry = "".join(
            f".{name}({listed([getattr(axis, name) for axis in self.axes])})" for name in fields
        )
        geometry += f".window({listed([side] * len(spatial))})" * bool(
            side
        ) + f".along({listed(along[over])})" * bool(over)
        prologue = ">> depthwise(it, d) " * self.is_separable + ">> relu(it * s + 0.5) " * self.has_prologue
        return f"""ucutlass 1
input x: {self.dtype}[{listed(source)}] {self.layouts[0]}
{f"input r: f32[{listed(whole)}]" * (self.name == "residual")}
param w: {self.dtype}{list(shapes["w"])} param b: f32{list(shapes["b"])} param s: f32{list(shapes["s"])}
{f"param d: {self.dtype}{list(shapes['d'])}" if self.is_separable else ""}
{", ".join(types)} = conv{"_transpose" * self.axes[0].transposed}(x, w){geometry}.groups({self.channels[0]})
    .with_precision({self.precision}).with_algorithm({self.algorithm})
    {prologue and f"{prologue}>> convolve(it)"} {steps}
return {", ".join(names)}"""


def draw(seed: int) -> Drawn:
    rng, name = random.Random(seed), list(EPILOGUES)[seed % len(EPILOGUES)]
    count, transposed = rng.randint(1, 3), rng.random() < 0.4
    dtype, precision = rng.choice(
        [*(("f32", mode) for mode in (*LIMITS, "tf32", "tf32")), ("f16", "fp16"), ("bf16", "bf16")]
    )

    def axis() -> SpatialAxis:
        stride = rng.choice([1, 1, 2, 3 if count < 3 else 1])
        extra = rng.randrange(stride) if transposed else rng.randint(0, 1)
        return SpatialAxis(rng.randint(1, 4), stride, rng.randint(0, 2), rng.randint(1, 2), extra, transposed)

    axes = tuple(axis() for _ in range(count))
    lengths = tuple(
        rng.randint(12, (300, 40, 14)[count - 1]) // 4 * 4 + rng.choice([0, 0, 1, 3]) for _ in axes
    )
    groups = 1 if EPILOGUES[name][1] == "channels" else rng.choice([1, 1, 1, 2, 3])
    channels = groups, rng.choice([1, 3, 8, 13, 40]), rng.choice([5, 16, 37, 70][: 6 - count])
    if rng.random() < 0.15:
        channels, precision = (rng.choice([6, 24]), 1, 1), "fp32"
    layouts = rng.choice(["", "channels_last"]), rng.choice(["", "channels_last"])
    has_prologue, batch = rng.random() < 0.4, rng.choice([3, 1000, 1000])
    return Drawn(name, dtype, precision, axes, lengths, channels, layouts, has_prologue, batch)


def draw_separable(seed: int) -> Drawn:
    """Most have the windows of a MobileNet."""
    drawn, rng = draw(seed), random.Random(f"separable {seed}")
    axes = tuple(axis._replace(size=min(axis.size, 3), transposed=False) for axis in drawn.axes)
    if rng.random() < 0.6:
        size = rng.choice([3, 5])
        axes = (SpatialAxis(size, rng.randint(1, 2), size // 2),) * 2
    lengths = drawn.lengths if len(axes) != 2 else (rng.randint(12, 30), rng.choice([14, 21, 28, 40]))
    channels = 1, rng.choice([6, 13, 24, 40, 72]), rng.choice([5, 16, 37, 64, 96, 160])
    return drawn._replace(
        axes=axes, lengths=lengths, channels=channels, has_prologue=rng.random() < 0.8, is_separable=True
    )


def draw_im2col(seed: int) -> Drawn:
    drawn, rng = draw(seed), random.Random(f"im2col {seed}")
    return drawn._replace(
        name=rng.choice(["pointwise", "residual"]),
        precision="bf16x3" if drawn.precision == "fp32" else drawn.precision,
        dtype="f32" if drawn.precision == "fp32" else drawn.dtype,
        channels=(
            rng.choice([1, 1, 2, 3]),
            rng.choice([3, 8, 13, 40, 72]),
            rng.choice([5, 37, 70, 150, 270]),
        ),
        has_prologue=False,
        algorithm="im2col",
    )


def _tuned(drawn: Drawn, gpu: str) -> str:
    """The box kernel's program as it is, and im2col's with any options that the tuner would try."""
    if drawn.algorithm == "box":
        return drawn.program
    card = find_gpu(gpu)
    offered = candidates(lower(for_gpu(ucutlass.parse(drawn.program), card)), card)
    tiled = [each for each in offered if each.stages[0].options.tile]
    return format_program(random.Random(drawn.program).choice(tiled))


def worst_error(
    drawn: Drawn, kernel: ucutlass.Kernel, batch: int, lengths: tuple[int, ...], device: str = "cpu"
) -> float:
    """As a share of the precision's limit."""
    torch.manual_seed(0)
    tensors = {name: torch.randn(shape) for name, shape in drawn.shapes(batch, lengths).items()}
    tensors["w"] /= (tensors["w"].numel() / len(tensors["b"])) ** 0.5
    if drawn.is_separable:
        tensors["d"] /= tensors["d"][0].numel() ** 0.5
    for name in "xwd"[: 2 + drawn.is_separable]:
        tensors[name] = tensors[name].to(
            {"f32": torch.float32, "f16": torch.half, "bf16": torch.bfloat16}[drawn.dtype]
        )
    if drawn.layouts[0]:
        tensors["x"] = tensors["x"].movedim(1, -1).contiguous().movedim(-1, 1)
    inputs = [tensors[name] for name in "xr"[: 1 + (drawn.name == "residual")]]
    exact = ucutlass.interpret(drawn.program, *inputs, params=tensors)
    found = kernel(
        *(x.to(device) for x in inputs), params={name: x.to(device) for name, x in tensors.items()}
    )
    pairs = zip(found, exact, strict=True) if isinstance(exact, tuple) else [(found, exact)]
    errors = torch.stack([(ours.cpu() - theirs).norm() / theirs.norm() for ours, theirs in pairs])
    return float(errors.nan_to_num(torch.inf).max()) / LIMITS[drawn.precision]


def outcome(drawn: Drawn, gpu: str) -> str:
    try:
        kernel = ucutlass.compile(_tuned(drawn, gpu), emulator=ucutlass.Emulator(gpu=gpu), gpu=gpu)
    except ucutlass.ProgramError as error:
        return f"refused: {error.message}"
    sizes = (3, drawn.lengths), (1, tuple(length + 1 for length in drawn.lengths))
    if (used := max(worst_error(drawn, kernel, *size) for size in sizes)) > 1:
        return f"FAILED: {used:.3g} times the limit"
    if spills := [each for each in kernel.resources if each.spill_bytes or each.serialized]:
        return f"FAILED: {spills}"
    return "agrees"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 40), metavar=("FIRST", "END"))
    parser.add_argument("--gpu", default=DEFAULT_GPU)
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--separable", dest="draw", action="store_const", const=draw_separable, default=draw)
    kinds.add_argument("--im2col", dest="draw", action="store_const", const=draw_im2col)
    flags, failures = parser.parse_args(), 0
    for seed in range(*flags.seeds):
        drawn = flags.draw(seed)
        failures += (found := outcome(drawn, flags.gpu)).startswith("FAILED")
        print(f"{seed} ({drawn.name}, {len(drawn.axes)}-d, {drawn.precision}): {found}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
