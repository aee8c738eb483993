"""Random programs. One may or may not be legal: options range past what the rules allow."""

import math
import random
from collections.abc import Callable, Mapping, Sequence

from ucutlass.language.kinds.map import Window
from ucutlass.language.ops import OPS, TO_F64
from ucutlass.language.precisions import PRECISIONS
from ucutlass.language.reductions import REDUCTIONS

# Ops with a pole or a domain get an operand that keeps clear of it. A comparison flips under rounding, so it
# selects between two values that meet where it does.
GUARDED = {
    "div": "{0} / (abs({1}) + 1.5)",
    "pow": "pow(abs({0}) + 0.5, 1.5)",
    "exp": "exp(tanh({0}))",
    "exp2": "exp2(tanh({0}))",
    "expm1": "expm1(tanh({0}))",
    "clamp": "clamp({0}, -0.5, {1})",
    "where": "where(gt({0}, 0), {0}, {0} * {1})",
    **{name: f"{name}(abs({{0}}) + 0.25)" for name in ("sqrt", "rsqrt", "log", "log2", "log10", "log1p")},
    **{op.name: f"where({op.name}({{0}}, {{1}}), {{0}}, {{1}})" for op in OPS.values() if op.gives == "bool"},
}
ROW_STEPS = (
    *(f"{name}(it)" for name in ("sum", "mean", "amax", "amin", "logsumexp", "softmax", "log_softmax")),
    "var(it, 1)",
    "prod(1 + tanh(it) / 256)",
    "(it - mean(it)) * rsqrt(var(it) + 0.01)",
    "it * rsqrt(mean(it * it) + 0.01)",
    "it - amax(it)",
)
MOST_MAP_ELEMENTS = 40_000


def _pointwise(rng: random.Random, values: Sequence[str]) -> str:
    op = rng.choice([op for op in OPS.values() if op.name != TO_F64])
    operands = ", ".join(["{0}", "{1}"][: op.operands])
    plain = f"{{0}} {op.infix} {{1}}" if op.infix else f"{op.name}({operands})"
    return GUARDED.get(op.name, plain).format("it", f"({rng.choice(values)})")


def _options(rng: random.Random, options: Mapping[str, object], chances: Mapping[str, float]) -> str:
    return "".join(
        f".with_{name}({value})" for name, value in options.items() if rng.random() < chances[name]
    )


def _gemm_options(rng: random.Random, in_forms: bool) -> str:
    tile_n = rng.choice([4 * rng.randint(1, 70), 16 * rng.randint(1, 17), 64, 128, 256])
    options = {
        "precision": rng.choice(list(PRECISIONS)),
        "output": rng.choice(["f32", "f16", "bf16"]),
        "tile": (
            f"{rng.choice([32, 64, 128, 128, 192, 256])}, {tile_n}, "
            f"{rng.choice([8, 16, 24, 32, 48, 64, 96, 128, 256])}"
        ),
        "cluster": f"{rng.choice([1, 1, 2, 3, 4])}, {rng.choice([1, 1, 2, 4])}",
        "schedule": rng.choice(["cooperative", "pingpong"]),
        "stages": rng.choice([1, 2, 3, 4, 5, 7, 12]),
        "scheduler": rng.choice(["persistent", "stream_k", "stream_k"]),
        "raster": rng.choice(["along_m", "along_n"]),
        "swizzle": rng.choice([1, 2, 3, 4, 8]),
        "promotion": rng.choice([0, 64, 96, 192, 256]),
    }
    # Options that are left out are always legal, so the ones that rules refuse most must be given most.
    chances = dict.fromkeys(options, 0.5) | {"tile": 0.97, "cluster": 0.85, "precision": 0.7, "output": 0.25}
    if in_forms:
        options["split"] = rng.choice([1, 2, 3, 5])
        chances = {name: chance / 2 for name, chance in chances.items()} | {"split": 0.2}
    return _options(rng, options, chances)


def _epilogue(rng: random.Random, lines: list[str], dtype: str, shapes: Sequence[str]) -> list[str]:
    """Declares the tensors that it reads in `lines`."""
    values, steps = ["0.75", "-1.25", "1 / sqrt(K)"], []
    for index in range(rng.randint(0, 4)):
        role, stored = rng.choice(["input", "param"]), rng.choice([dtype, dtype, "f32"])
        lines.append(f"{role} t{index}: {stored}[{rng.choice(shapes)}]")
        steps.append(f"it {rng.choice('+-*')} t{index}")
        values.append(f"t{index}")
    for index in range(rng.randint(0, 3)):
        steps.append(f"z{index} = {_pointwise(rng, values)}")
        values.append(f"z{index}")
    return steps


def _stage(head: str, steps: Sequence[str]) -> str:
    return "\n".join([head, *(f"    >> {step}" for step in steps)])


def draw_gemm(rng: random.Random, form: str = "") -> str:
    """One product. `form` names what it has beyond two matrices and an epilogue."""
    dtype = "e4m3" if form == "fp8" else rng.choice(["f32", "f32", "f16", "bf16"])
    m, n, k = (
        rng.choice([rng.randint(1, 600), 8 * rng.randint(1, 90), 8 * rng.randint(1, 900)]) for _ in "mnk"
    )
    a_transposed, b_transposed = rng.random() < 0.4, rng.random() < 0.6
    batch = f"B={rng.randint(1, 5)}, "
    batches = {"batched": rng.choice([(batch, batch), (batch, ""), ("", batch)]), "grouped": ("", batch)}
    a_batch, b_batch = batches.get(form, ("", ""))
    lines = [
        "ucutlass 1",
        f"input a: {dtype}[{a_batch}{f'K={k}, M={m}' if a_transposed else f'M={m}, K={k}'}]",
        f"param b: {dtype}[{b_batch}{f'N={n}, K' if b_transposed else f'K, N={n}'}]",
        *["input ends: i32[B]"] * (form == "grouped"),
        *[f"param c: {dtype}[J={rng.randint(1, 300)}, N]"] * (form == "chained"),
    ]
    shapes = ["", "N", "M, 1", "M, N", *["B, 1, N", "B, M, N"] * (form == "batched")]
    steps = _epilogue(rng, lines, "bf16" if form == "fp8" else dtype, shapes)
    a, b, geometry = "a", "b", ".with_precision(fp32)" if form == "fp32" else _gemm_options(rng, bool(form))
    if form == "triangular":
        a, b = "left", "right"
        lines += [
            f"{to} = map({of}) >> {rng.choice(['triu', 'tril'])}(it)" for to, of in ((a, "a"), (b, "b"))
        ]
        steps += rng.choice([[], ["triu(it)"], ["tril(it)"]])
    if form == "reduced":
        geometry = rng.choice(["", ".along(0)"]) + geometry
        steps.append(
            f"{rng.choice([r.name for r in REDUCTIONS.values() if r.nests and r.name != 'prod'])}(it)"
        )
    operands = f"{a}{'.T' * a_transposed}, {b}{'.T' * b_transposed}{', ends' * (form == 'grouped')}"
    lines.append(_stage(f"y = gemm({operands})\n      {geometry}", steps))
    return "\n".join([*lines, "z = gemm(y, c.T)\nreturn z\n" if form == "chained" else "return y\n"])


def draw_form(rng: random.Random) -> str:
    return draw_gemm(
        rng, rng.choice(["batched", "grouped", "fp8", "fp32", "triangular", "reduced", "chained"])
    )


def _map_sizes(rng: random.Random, rank: int) -> list[int]:
    while True:
        choices = ([1, rng.randint(2, 9), rng.randint(10, 70), 8 * rng.randint(1, 9)] for _ in range(rank))
        sizes = [rng.choice(geometry) for geometry in choices]
        sizes[rng.choice([-1, -1, 0])] *= rng.choice([1, 1, 7, 64])
        if 8 < math.prod(sizes) <= MOST_MAP_ELEMENTS:
            return sizes


def _window(rng: random.Random, sizes: Sequence[int], dims: Sequence[str]) -> tuple[str, str]:
    """The geometry, and the result's shape."""
    ceil, axes, counts = rng.randint(0, 1), [], []
    for name, length in zip("PQR", sizes[-rng.randint(1, 3) :], strict=False):
        size, stride, dilation = rng.randint(1, 4), rng.randint(1, 3), rng.choice([1, 1, 2])
        axes.append((size, stride, rng.randint(0, size // 2), dilation))
        counts.append(f"{name}={max(0, Window(*axes[-1], bool(ceil)).count(length))}")
    named = zip(("window", "stride", "padding", "dilation"), zip(*axes, strict=True), strict=True)
    geometry = "".join(f".{name}({', '.join(map(str, values))})" for name, values in named)
    return f"{geometry}.ceil({ceil})", ", ".join([*dims[: -len(axes)], *counts])


def draw_map(rng: random.Random) -> str:
    """One map stage, over tensors that may be broadcast or permuted."""
    rank, kind = rng.randint(1, 4), rng.choice(["pointwise", "rows", "rows", "rows", "scan", "pool"])
    sizes, dtype = _map_sizes(rng, rank), rng.choice(["f32", "f32", "f16", "bf16"])
    dims = [
        name if size > 1 or rng.random() < 0.5 else "1" for name, size in zip("ABCD", sizes, strict=False)
    ]
    lines = ["ucutlass 1"]
    views: list[str] = []

    def declare(name: str, stored: str, present: Sequence[bool]) -> None:
        shape = [dim if kept else "1" for dim, kept in zip(dims, present, strict=True)]
        order = rng.sample(range(rank), rank) if rng.random() < 0.3 else list(range(rank))
        sized = ", ".join(f"{shape[axis]}={sizes[axis]}" if shape[axis] != "1" else "1" for axis in order)
        lines.append(f"input {name}{'0' * (order != sorted(order))}: {stored}[{sized}]")
        if order != sorted(order):
            back = [order.index(axis) for axis in range(rank)]
            views.append(f"{name}: {stored}[{', '.join(shape)}] = aten.permute({name}0, {back})")

    declare("x", dtype, [True] * rank)
    values, steps = ["0.75", "-1.25"], []
    for name in "uv"[: rng.randint(0, 2)]:
        declare(name, rng.choice([dtype, "f32", "bool", "i32"]), [rng.random() < 0.6 for _ in dims])
        steps.append(rng.choice([f"it * {name}", f"{name} + it"]))
    steps += [_pointwise(rng, values) for _ in range(rng.randint(0, 2))]
    results, geometry = "y", ""
    if kind == "rows":
        geometry = f".along({', '.join(map(str, rng.sample(range(rank), rng.randint(1, rank))))})"
        if rng.random() < 0.3:
            results, steps = "y, at", [f"at = {rng.choice(['argmax', 'argmin'])}(x * 1.0)", "x + 0", *steps]
        steps += rng.choices(ROW_STEPS, k=rng.randint(1, 2))
    elif kind == "scan":
        geometry = f".along({rng.randrange(rank)})"
        scan = rng.choice(["cumsum(it", "cumprod(1 + tanh(it) / 256"])
        steps.append(f"{scan}, {rng.randint(0, 1)}, {rng.randint(0, 1)})")
    elif kind == "pool":
        geometry, shape = _window(rng, sizes, dims)
        results = f"y: {rng.choice([dtype, 'f32'])}[{shape}]"
        steps.append(f"{rng.choice(['sum', 'mean', 'amax', 'amin'])}(it)")
    steps += [_pointwise(rng, values) for _ in range(rng.randint(0, 1))]
    options = {
        "threads": rng.choice([32, 64, 96, 128, 512, 1024]),
        "vector": rng.choice([1, 2, 3, 4, 8]),
        "rows": rng.choice([1, 2, 4, 8, 32, 64]),
        "split": rng.choice([1, 2, 3, 7]),
    }
    geometry += _options(rng, options, dict.fromkeys(options, 0.35))
    stage = _stage(f"{results} = map(x){geometry}", steps)
    return "\n".join([*lines, *views, stage, f"return {results.partition(':')[0]}\n"])


KINDS: dict[str, Callable[[random.Random], str]] = {"gemm": draw_gemm, "forms": draw_form, "map": draw_map}
