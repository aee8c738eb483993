"""Producers that store straight into their slices of a concatenation."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import ucutlass
from experiments.random_modules import agreed_plan
from ucutlass.compiler.lowering import lower
from ucutlass.compiler.targets import for_gpu
from ucutlass.gpus import find_gpu
from ucutlass.language.parser import parse
from ucutlass.language.printer import format_program
from ucutlass.transforms.options import with_configs
from ucutlass.tuning.tuner import candidates

H100 = find_gpu("h100-sxm")

# Each layer reads all that came before it. `first` is a run of `second`, which is a part of `y`.
DENSE = """ucutlass 1
input x: f32[M=512, N=1024]
a = map(x) >> softmax(it)
first = map(x, P=2048 from N + N) >> p = position(P, -1) >> where(lt(p, N), x[:, p], a[:, p - N])
b = map(first) >> softmax(it)
second = map(x, Q=4096 from N + N + P) >> q = position(Q, -1)
    >> where(lt(q, N), x[:, q], where(lt(q, 2 * N), a[:, q - N], b[:, q - P]))
c = map(second) >> softmax(it)
y = map(c, R=8192 from Q + Q) >> r = position(R, -1) >> where(ge(r, Q), c[:, r - Q], second[:, r])
return y"""

PRODUCTS = """ucutlass 1
input x: bf16[M=512, K=256]
param v: bf16[N={n}, K]
param w: bf16[L=256, K]
a = gemm(x, v.T) >> relu(it)
b = gemm(x, w.T) >> relu(it)
y = map(a, P={p} from N + L) >> p = position(P, -1) >> where(lt(p, N), a[:, p], b[:, p - N])
return y"""

BRANCHES = """ucutlass 1
input x: f32[B=8, C=16, H=64, W=64]{last}
param v: f32[N=32, C, 1, 1]
param w: f32[L=48, C, 3, 3]
a: f32[B, N, H, W]{last} = conv(x, v).with_precision({precision}).with_algorithm({algorithm})
b: f32[B, C, H, W]{last} = map(x).window(3, 3).stride(1, 1).padding(1, 1) >> amax(it)
c: f32[B, L, H, W]{last} = conv(x, w).padding(1, 1).with_precision({precision}).with_algorithm({algorithm})
y: f32[B, P=96, H, W]{last} = map(a, P from N + C + L) >> p = position(P, -3)
    >> where(lt(p, N), a[:, p, :, :], where(lt(p, N + C), b[:, p - N, :, :], c[:, p - N - C, :, :]))
return y"""

MIXED = """ucutlass 1
input x: f32[M=8192, N=8192]
input i: i32[M, K=8]
param token: f32[L=4]
a = map(x) >> softmax(it)
top = map(x) >> amax(it)
y = map(x, P=8208 from K + N + 1 + L + 3) >> p = position(P, -1)
    >> where(lt(p, K + N + 1), top, where(lt(p, K + N + 1 + L), token[p - (K + N + 1)], 0.5))
    >> where(lt(p, K), i[:, p] + p, where(lt(p, K + N), a[:, p - K], it))
return y"""

TWO = """ucutlass 1
input x: f32[M=512, N=1024]
input i: i64[M, 1]
a = map(x) >> softmax(it)
b = map(x) >> cumsum(it)
{before}
y{type} = map(a, P=2048 from {length}) >> p = position(P, -1) >> where(lt(p, N), a[:, p], b[:, {index}])
{after}
return {returns}"""


def two(before="", type="", length="N + N", index="p - N", after="", returns="y"):
    return TWO.format(**locals())


class Copies(TorchDispatchMode):
    """Counts the copies that the runtime has PyTorch make."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.overloadpacket in (torch.ops.aten.copy_, torch.ops.aten.clone)
        return op(*args, **(kwargs or {}))


def run(text, *inputs, params=None, gpu="h100-sxm"):
    """The result, and the counts and copies of a later call, which is replayed and must give the same."""
    emulator = ucutlass.Emulator(gpu=gpu)
    kernel = ucutlass.compile(text, emulator=emulator)
    first = kernel(*inputs, params=params)
    emulator.counts = type(emulator.counts)()
    with Copies() as copies:
        second = kernel(*inputs, params=params)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert kernel.launches == emulator.counts.launches
    return second, emulator.counts, copies.count


@pytest.mark.kernel
@pytest.mark.parametrize("shape", [(5, 64), (3, 37), (1, 1)])
def test_nested_concatenations_share_one_allocation_and_only_the_input_is_copied(shape):
    x = expected = torch.randn(shape)
    for _ in range(3):
        expected = torch.cat([expected, expected.softmax(1)], 1)
    y, counts, copies = run(DENSE, x)
    torch.testing.assert_close(y, expected)
    assert (counts.launches, counts.global_bytes_written, copies) == (4, y.nbytes, 0)
    assert y.is_contiguous() and y._base is None


@pytest.mark.wide
@pytest.mark.kernel
@pytest.mark.parametrize("gpu", ["h100-sxm", "a100-sxm", "b200"])
@pytest.mark.parametrize(("planned", "n"), [(128, 72), (128, 37), (125, 37)])
def test_gemms_store_their_slices_also_where_those_are_not_aligned(gpu, planned, n):
    x, v, w = (torch.randn(rows, 72).bfloat16() for rows in (150, n, 136))
    y, counts, copies = run(PRODUCTS.format(n=planned, p=planned + 256), x, params={"v": v, "w": w}, gpu=gpu)
    torch.testing.assert_close(y, torch.cat([x @ v.T, x @ w.T], 1).relu(), rtol=2e-2, atol=2e-2)
    assert (counts.launches, counts.global_bytes_written) == (2, y.nbytes)
    # A kernel that was chosen for aligned rows stores others through a copy.
    assert not copies or planned % 8 != n % 8


@pytest.mark.wide
@pytest.mark.kernel
@pytest.mark.parametrize(
    ("last", "algorithm", "precision", "gpu"),
    [
        (" channels_last", "box", "tf32", "a100-sxm"),
        (" channels_last", "im2col", "tf32", "a100-sxm"),
        (" channels_last", "im2col", "tf32", "b200"),
        ("", "direct", "fp32", "a100-sxm"),
    ],
)
def test_convolutions_and_pools_store_their_slices(last, algorithm, precision, gpu):
    x, v, w = torch.randn(2, 12, 9, 11), torch.randn(7, 12, 1, 1), torch.randn(10, 12, 3, 3)
    x = x.to(memory_format=torch.channels_last) if last else x
    text = BRANCHES.format(last=last, algorithm=algorithm, precision=precision)
    y, counts, copies = run(text, x, params={"v": v, "w": w}, gpu=gpu)
    expected = torch.cat([F.conv2d(x, v), F.max_pool2d(x, 3, 1, 1), F.conv2d(x, w, padding=1)], 1)
    torch.testing.assert_close(y, expected, rtol=2e-2, atol=5e-2)
    assert (counts.launches, counts.global_bytes_written, copies) == (3, y.nbytes, 0)
    assert y.stride() == expected.stride()


@pytest.mark.wide
@pytest.mark.kernel
@pytest.mark.parametrize("k", [5, 0])
def test_a_part_that_is_computed_or_broadcast_is_stored_by_a_map_of_its_own(k):
    x, i, token = torch.randn(7, 45), torch.randint(99, (7, k), dtype=torch.int32), torch.randn(6)
    emulator = ucutlass.Emulator()
    kernel = ucutlass.compile(MIXED, emulator=emulator)
    parts = [i + torch.arange(k), x.softmax(1), x.amax(1, True), token.expand(7, 6), torch.full((7, 3), 0.5)]
    for calls in (1, 2):
        y = kernel(x, i, params={"token": token})
        torch.testing.assert_close(y, torch.cat(parts, 1))
        assert emulator.counts.global_bytes_written == calls * y.nbytes


@pytest.mark.wide
@pytest.mark.kernel
def test_a_store_into_a_concatenation_does_not_reach_the_readers_of_its_parts():
    text = two(after="done = map(i) >> y[:, i] := 7.0\nz = map(a) >> it + 1", returns="y, z")
    x, i = torch.randn(6, 21), torch.randint(42, (6, 1))
    (y, z), counts, _ = run(text, x, i)
    torch.testing.assert_close(y, torch.cat([x.softmax(1), x.cumsum(1)], 1).scatter(1, i, 7.0))
    torch.testing.assert_close(z, x.softmax(1) + 1)
    assert counts.bytes_by_tensor["y:part0"] == x.nbytes


def stored_in_place(text):
    steps = lower(parse(text)).plan["steps"]
    return "".join(
        r["name"] for step in steps for r in step["results"] if "within" in r and r["name"] in "ab"
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (two(), "ab"),
        (two(after="z = map(a) >> it + 1", returns="y, z"), "ab"),
        (two(after="done = map(i) >> y[:, i] := 7.0"), "ab"),
        (two(returns="y, a"), "b"),
        (two(after="z: f32[Z=524288] = aten.view(b, [-1])", returns="y, z"), "a"),
        (two(after="done = map(i) >> a[:, i] := 7.0"), "b"),
        (two(after="z: f32[M, P] = aten.relu_(y)\nw = map(b) >> it + 1", returns="z, w"), "a"),
        (two(type=": bf16[M, P]"), ""),
        (two(index="p - 1024"), "a"),
        (two(index="N - 1 - (p - N)"), "a"),
        (two(length="2048"), ""),
        (two(index="i"), ""),
    ],
    ids=[
        "both",
        "a part has another reader",
        "the whole is overwritten",
        "a part is returned",
        "PyTorch views a part",
        "a part is overwritten",
        "the whole is overwritten before a part is read",
        "the parts are converted",
        "an offset fits only the program's sizes",
        "a part is flipped",
        "the length fits only the program's sizes",
        "an index is checked",
    ],
)
def test_a_part_keeps_its_own_memory_where_sharing_could_be_noticed(text, expected):
    assert stored_in_place(text) == expected


def test_a_part_is_copied_if_its_kernel_cannot_take_the_strides_of_its_slice():
    """A GEMM takes [B, T] as one axis of rows, and the slice has a gap after each T."""
    text = """ucutlass 1
input x: bf16[B=8, T=512, K=256]
param w: bf16[K, K]
a = gemm(x, w)
b = map(x) >> softmax(it)
y = map(a, P=1024 from T + T) >> p = position(P, -2) >> where(lt(p, T), a[:, p, :], b[:, p - T, :])
return y"""
    assert stored_in_place(text) == "b"


def test_the_estimate_has_no_copy_and_a_tuned_program_keeps_its_slices():
    lowered = lower(for_gpu(parse(DENSE), H100))
    moved = sum(each.cost(H100).dram_bytes for each in lowered.scheduled)
    assert moved == 2 * 512 * 8192 * 4
    for program in (with_configs(lowered.program, lowered.configs), *candidates(lowered, H100)):
        assert lower(program).absorbed.keys() == {"first", "second", "y"}


@pytest.mark.parametrize(
    ("source", "inputs", "launches"),
    [
        ("torch.cat([x.softmax(1), y.cumsum(1)], 1)", {"x": "MK", "y": "MN"}, 2),
        ("torch.cat([x.amax(1, True), y.mean(1, True)], 1)", {"x": "MK", "y": "MN"}, 2),
        ("torch.stack([x.softmax(1), y.cumsum(1)])", {"x": "MK", "y": "MK"}, 2),
        ("torch.cat([x, y], 1)", {"x": "MK", "y": "MN"}, 1),
    ],
)
def test_the_planner_writes_concatenations_that_need_no_launch(source, inputs, launches):
    program = agreed_plan(source, **inputs).program
    assert lower(program).launches == launches, format_program(program)
