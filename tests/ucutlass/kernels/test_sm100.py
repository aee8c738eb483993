"""Blackwell's targets, on the emulator. `pytest --card b200` runs the other files of kernel tests on them."""

import re
import shutil

import pytest
import torch
import torch.nn.functional as F

import ucutlass
from ucutlass.compiler.lowering import headers, lower
from ucutlass.compiler.targets import for_gpu
from ucutlass.emulator import EmulationError
from ucutlass.gpus import GPUS
from ucutlass.language.printer import format_program
from ucutlass.reference.interpreter import simulate
from ucutlass.runtime import executor
from ucutlass.runtime.toolchain import build_all
from ucutlass.tuning.tuner import candidates

B200 = GPUS["b200"]


def product(options="", dtype="bf16", m=4096, n=4096, k=4096):
    signature = f"input x: {dtype}[M={m}, K={k}] param w: {dtype}[N={n}, K]"
    return f"ucutlass 1 {signature}\ny = gemm(x, w.T){options}\nreturn y"


def experts():
    """A pair, groups, parts of K, and a B that is not K-major, in panels of 16 columns."""
    return """ucutlass 1 input x: bf16[M=1024, K=512] input w: bf16[G=3, K, N=8192] input ends: i32[G]
    y: f32[M, N] = gemm(x, w, ends).with_tile(128, 96, 64).with_cluster(2, 1).with_stages(2).with_split(3)
        >> it * 2 return y"""


def long_sums():
    """One block of 64 rows, promotion, an A that is not K-major, and a batch that shares B."""
    return """ucutlass 1 input x: f16[B=2, K=8192, M=1024] input w: f16[N=1024, K]
    y: f32[B, M, N] = gemm(x.T, w.T).with_tile(64, 32, 64).with_promotion(256).with_split(1) return y"""


def lowered(text, gpu=B200):
    return lower(for_gpu(ucutlass.parse(text), gpu))


def emulated(text, gpu="b200"):
    return ucutlass.compile(lowered(text, GPUS[gpu]).program, emulator=ucutlass.Emulator(gpu=gpu))


def run_experts(counts, n=200, k=200):
    torch.manual_seed(sum(counts))
    x, w = torch.randn(sum(counts), k).bfloat16(), torch.randn(len(counts), k, n).bfloat16()
    exact = 2 * torch.cat([a @ b for a, b in zip(x.double().split(counts), w.double(), strict=True)])
    return emulated(experts())(x, w, torch.tensor(counts).cumsum(0).int()).double(), exact


@pytest.mark.parametrize(
    ("counts", "n", "k"), [((100, 0, 301), 200, 520), ((0, 0, 5, 1, 256, 0), 99, 70), ((7,), 1, 1)], ids=str
)
def test_a_pair_multiplies_ragged_and_empty_groups_in_parts_of_k(counts, n, k):
    torch.testing.assert_close(*run_experts(counts, n, k), rtol=0, atol=2e-4)


@pytest.mark.wide
def test_promoted_sums_have_the_bias_that_the_simulation_predicts():
    torch.manual_seed(0)
    x, w = torch.rand(2, 4100, 72).half(), torch.rand(40, 4100).half()
    exact = x.double().mT @ w.double().T

    def bias(result):
        return (result / exact - 1).mean().item()

    found = bias(emulated(long_sums())(x, w))
    predicted, unpromoted = (
        bias(simulate(lowered(text), [x, w], {})[0])
        for text in (long_sums(), long_sums().replace("256", "0"))
    )
    assert found == pytest.approx(predicted, rel=0.2) and unpromoted < 10 * found < 0


@pytest.mark.parametrize("text", [experts(), long_sums()], ids=["pair", "single"])
def test_the_kernel_runs_on_tcgen05_and_tma_without_a_spill(text):
    (folder,) = build_all(list(lowered(text).builds.values()), headers())
    ptx = (folder / "kernel.ptx").read_text()
    assert "tcgen05.mma" in ptx and "cp.async.bulk.tensor" in ptx and "mma.sync" not in ptx
    assert [(each.spill_bytes, each.stack_bytes) for each in emulated(text).resources] == [(0, 0)]


@pytest.mark.parametrize(
    ("pattern", "planted", "kind"),
    [
        (r"(tcgen05\.alloc.*\], )%r\d+", r"\g<1>128", "tensor_memory"),
        (r"(tcgen05\.commit.*\[%r\d+)\]", r"\1+8]", "deadlock|barrier|race"),
    ],
    ids=["too few columns", "the next barrier"],
)
def test_a_fault_that_is_planted_in_the_kernel_is_reported(pattern, planted, kind, tmp_path, monkeypatch):
    (folder,) = build_all(list(lowered(experts()).builds.values()), headers())
    faulty = shutil.copytree(folder, tmp_path / "faulty", ignore=shutil.ignore_patterns("emulated-*"))
    for machine in folder.parent.glob("emulator-*.o"):
        shutil.copy(machine, tmp_path)
    ptx = faulty / "kernel.ptx"
    ptx.write_text(re.sub(pattern, planted, ptx.read_text(), count=1))
    monkeypatch.setattr(executor, "build_all", lambda *_: [faulty])
    with pytest.raises(EmulationError) as caught:
        run_experts((300,))
    assert re.fullmatch(kind, caught.value.kind)


@pytest.mark.wide
def test_an_rtx_5090_runs_the_kernels_of_sm_80():
    x, w = torch.randn(70, 100).bfloat16(), torch.randn(50, 100).bfloat16()
    kernel = emulated(product(".with_tile(64, 64, 32).with_output(f32)"), "rtx-5090")
    torch.testing.assert_close(kernel(x, params={"w": w}), x.float() @ w.float().T)
    assert all("sm80_gemm.cuh" in source and "ARCH 120a" in source for source in kernel.sources.values())


@pytest.mark.parametrize(
    ("dtype", "options"),
    [("f32", ""), ("f32", ".with_precision(tf32)"), ("f16", ""), ("bf16", ""), ("e4m3", ""), ("i8", "")],
)
def test_a_large_product_gets_a_pair_in_every_precision(dtype, options):
    stage = lowered(product(options, dtype, 8192, 8192, 8192)).stages["y"]
    assert type(stage.template).__name__ == "Sm100Gemm"
    assert (stage.config.tile[:2], stage.config.cluster, stage.config.split) == ((128, 256), (2, 1), 1)
    assert stage.config.promotion == 512 * (dtype == "f32")


def test_a_small_result_with_a_long_k_fills_the_card():
    stage = lowered(product(m=256, n=256, k=2**19)).stages["y"]
    assert stage.template.launches(stage.config) == 2 and stage.cost(B200).details["wave_efficiency"] > 0.9


def test_few_rows_get_the_gemm_with_the_better_estimate():
    def schedule(m, n, k):
        chosen, swapped = (
            lowered(product(options, m=m, n=n, k=k)).stages["y"]
            for options in ("", ".with_schedule(swapped)")
        )
        assert chosen.cost(B200).seconds <= swapped.cost(B200).seconds
        return chosen.config.options.schedule

    assert (schedule(16, 512, 4096), schedule(64, 8192, 8192)) == ("swapped", None)


def test_an_epilogue_is_hidden_behind_a_long_mainloop_and_not_behind_a_short_one():
    def slowdown(k):
        stages = (lowered(product(steps, m=16384, k=k)).stages["y"] for steps in (" >> mish(gelu(it))", ""))
        fused, plain = (stage.cost(B200).seconds for stage in stages)
        return fused / plain

    assert slowdown(8192) < 1.02 and slowdown(64) > 1.5


def test_every_candidate_can_be_spelled_out_and_read_back():
    programs = list(candidates(lowered(product(m=512, n=512, k=8192)), B200))
    assert len(set(programs)) > 20
    for program in programs:
        assert lowered(format_program(program)).configs["y"].options == program.stages[0].options


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (".with_schedule(pingpong)", "sm_100a has with_tile, with_cluster, with_stages, with_split"),
        (".with_scheduler(stream_k)", "an option of sm_90a, and the target is sm_100a"),
        (".with_raster(along_m)", "an option of sm_90a"),
        (".with_swizzle(2)", "an option of sm_90a"),
        (".with_tile(256, 128, 64)", "no 256x128x64 tile"),
        (".with_tile(0, 0, 0)", "no 0x0x0 tile"),
        (".with_tile(128, 128, 32)", "a k of 64"),
        (".with_tile(128, 96, 64).window(64) >> it - mean(it)", "no whole number of windows"),
        (".with_cluster(1, 2)", "no 1x2 cluster"),
        (".with_cluster(2, 1).with_tile(64, 64, 64)", "no 2x1 cluster of 64x64x64 tiles"),
        (".with_stages(8).with_tile(128, 256, 64)", "use 2 to 7 stages"),
        (".with_promotion(100)", "whole number of k-tiles"),
        (".with_split(0)", "split 0 ways"),
    ],
)
def test_an_option_that_the_b200_lacks_is_a_located_error(options, words):
    with pytest.raises(ucutlass.ProgramError, match=words) as refusal:
        lowered(product(options))
    assert (refusal.value.span.line, refusal.value.span.column) == (2, 17)


@pytest.mark.wide
def test_a_result_with_the_mean_and_variance_of_its_columns_does_not_spill():
    steps = ".along(0).with_output(f32) >> z = it + 100 >> m = mean(z) >> v = var(z) >> z"
    kernel = emulated(product(steps, m=8192, n=8192).replace("\ny =", "\ny, m, v =") + ", m, v")
    assert "kN = 256" in "".join(kernel.sources.values())
    assert not any(each.spill_bytes or each.stack_bytes for each in kernel.resources)
    x, w = torch.randn(299, 70).bfloat16(), torch.randn(277, 70).bfloat16()
    z = x.double() @ w.double().T + 100
    found = [each.double() for each in kernel(x, params={"w": w})]
    exact = [z, z.mean(0, keepdim=True), z.var(0, correction=0, keepdim=True)]
    torch.testing.assert_close(found, exact, rtol=1e-5, atol=0)


def convolution(options="", inputs=64, outputs=128, layout="channels_last"):
    return f"""ucutlass 1 input x: f32[B=64, C={inputs}, H=56, W=56] {layout} \
param w: f32[N={outputs}, C, 3, 3]
y: f32[B, N, H, W] = conv(x, w){options}.with_precision(tf32).padding(1) >> relu(it)\nreturn y"""


def upsampling():
    """A pair, phases of unequal depth, promotion, and k-tiles of 64 bytes, the last half empty."""
    return """ucutlass 1 input x: bf16[B=5, C=48, H=9, W=9] channels_last
    param w: bf16[C, N=100, 3, 3] param b: f32[N, 1, 1]
    y: f32[B, N, P=17, Q=17] = conv_transpose(x, w).stride(2).padding(1)
        .with_tile(128, 64, 32).with_cluster(2, 1).with_stages(3).with_promotion(96)
        >> relu(it + b) return y"""


def test_a_convolution_runs_on_tcgen05_and_im2col_tma_and_moves_the_estimated_bytes():
    program = lowered(upsampling())
    stage, emulator = program.stages["y"], ucutlass.Emulator(gpu="b200")
    (folder,) = build_all([program.builds[stage.kernel]], headers())
    ptx = (folder / "kernel.ptx").read_text()
    assert "tcgen05.mma.cta_group::2" in ptx and ".im2col.cta_group::2" in ptx and "mma.sync" not in ptx
    kernel = ucutlass.compile(program.program, emulator=emulator)
    assert not any(each.spill_bytes or each.stack_bytes for each in kernel.resources)

    x = torch.randn(5, 48, 9, 9).bfloat16().to(memory_format=torch.channels_last)
    params = {"w": torch.randn(48, 100, 3, 3).bfloat16(), "b": torch.randn(100, 1, 1)}
    exact = F.conv_transpose2d(x.double(), params["w"].double(), stride=2, padding=1) + params["b"]
    result = kernel(x, params=params)
    torch.testing.assert_close(result.double(), exact.relu(), rtol=0, atol=1e-4)
    assert emulator.counts.tma_bytes + result.nbytes == stage.cost(B200).l2_bytes


def test_a_convolution_gets_the_kernel_with_the_better_estimate():
    def template(**sizes):
        chosen, box, im2col = (
            lowered(convolution(options, **sizes)).stages["y"]
            for options in ("", ".with_algorithm(box)", ".with_algorithm(im2col)")
        )
        assert chosen.config == min(box, im2col, key=lambda each: each.cost(B200).seconds).config
        return type(chosen.template).__name__

    assert (template(), template(inputs=3, outputs=16, layout="")) == ("Sm100Conv", "BoxConv")


def test_every_candidate_of_a_convolution_can_be_spelled_out_and_read_back():
    programs = [each for each in candidates(lowered(convolution()), B200) if each.stages[0].options.tile]
    assert len(set(programs)) > 20
    for program in programs:
        assert lowered(format_program(program)).configs["y"].options == program.stages[0].options


@pytest.mark.parametrize(
    ("gpu", "options", "words"),
    [
        ("b200", ".with_schedule(pingpong)", "sm_100a has with_tile, with_cluster, with_stages and"),
        ("b200", ".with_tile(256, 64, 32)", "no 256x64x32 tile"),
        ("b200", ".with_tile(0, 0, 0)", "no 0x0x0 tile"),
        ("b200", ".with_tile(128, 64, 64)", "a k of 32 or 16 or 8"),
        ("b200", ".with_cluster(2, 1).with_tile(64, 64, 32)", "no 2x1 cluster"),
        ("b200", ".with_cluster(2, 1).with_algorithm(box)", "box kernel has no with_cluster"),
        ("b200", ".with_stages(1)", "2 to 16 stages"),
        ("b200", ".with_promotion(100).with_algorithm(im2col)", "whole number of k-tiles"),
        ("h100-sxm", ".with_cluster(2, 1)", "with_cluster on sm_100a"),
        ("a100-sxm", ".with_cluster(2, 1)", "the target is sm_80"),
    ],
)
def test_an_option_that_a_convolution_lacks_is_a_located_error(gpu, options, words):
    with pytest.raises(ucutlass.ProgramError, match=words) as refusal:
        lowered(convolution(options), GPUS[gpu])
    assert (refusal.value.span.line, refusal.value.span.column) == (2, 32)


@pytest.mark.kernel
def test_a_kernel_that_ptxas_fails_to_allocate_at_its_highest_level_is_built():
    kernel = emulated("""ucutlass 1 input x: bf16[M=16, K=4096] input w: bf16[N=28672, K]
    y: bf16[M, F=14336] = gemm(x, w.T).window(2).with_tile(128, 256, 64).with_cluster(1, 1).with_split(1)
    >> silu(take(it, 0)) * take(it, 1) return y""")
    torch.manual_seed(0)
    x, w = torch.randn(13, 72).bfloat16(), torch.randn(70, 72).bfloat16()
    gate, up = (x.float() @ w.float().T).unflatten(1, (-1, 2)).unbind(2)
    torch.testing.assert_close(kernel(x, w).float(), F.silu(gate) * up, rtol=1e-2, atol=1e-2)
    assert not any(each.spill_bytes for each in kernel.resources)
