"""Dropout, rand and randn in kernels: the generator, its statistics, and that the checks hold it fixed."""

import math
import runpy

import pytest
import torch

import ucutlass
from agent import ladder
from agent.settings import Settings
from agent.workload import Workload
from kernelbench_tasks.problem import load_problem
from ucutlass.language.printer import format_program
from ucutlass.planner.plan import OUR_DRAWS
from ucutlass.reference.draws import philox

TWICE = "return nn.functional.dropout(x, 0.25), nn.functional.dropout(x + 1, 0.5)"
NOISE = "return x + torch.randn_like(x), x + torch.randn(x.shape, device=x.device), x + torch.rand_like(x)"


@pytest.fixture
def workload(write_problem):
    return Workload(load_problem(write_problem(TWICE)), Settings("h100-sxm"))


def exported(workload, tmp_path, device):
    verdict = ladder.check(format_program(workload.draft), workload, "emulate")
    assert verdict.failure is None and not verdict.to_json()["torch_ops"]
    assert any("draws are not PyTorch's" in warning for warning in verdict.warnings)
    (tmp_path / "model.py").write_text(verdict.model_source)
    return runpy.run_path(str(tmp_path / "model.py"))["ModelNew"](8, 264, 1.5).to(device)


def test_the_generator_gives_the_known_answers_of_philox():
    # From Random123's kat_vectors. The counter's upper word comes as the upper half of the number.
    seeds, counters = torch.tensor([0, 0xFFFFFFFF, 0x13198A2E]), [0, -1, 0x85A308D3243F6A88 - 2**64]
    left, right = philox(seeds, torch.tensor(counters))
    assert left.tolist() == [0xFF1DAE59, 0x2C3F628B, 0xDD7CE038]
    assert right.tolist() == [0x6CD10DF2, 0xAB4FD7AD, 0xF62A4C12]


@pytest.mark.parametrize(
    ("old", "new"),
    [("0.25)", "0.5)"), ("keeps(seed2", "keeps(seed2 * 0 + seed"), ("* N + position", "* 0 + position")],
    ids=["another rate", "one seed for both", "one mask for every row"],
)
def test_a_program_with_other_masks_is_refused(workload, old, new):
    text = format_program(workload.draft)
    assert old in text
    assert (
        "differs from the model"
        in ladder.check(text.replace(old, new), workload, "equivalent").failure.message
    )


def test_a_program_may_still_leave_dropout_to_pytorch(workload):
    text = """ucutlass 1
    input x: f32[M=1024, K=4096]
    y: f32[M, K] = aten.dropout(x, 0.25, True)
    h = map(x) >> it + 1
    z: f32[M, K] = aten.dropout(h, 0.5, True)
    return y, z"""
    assert ladder.check(text, workload, "equivalent").failure is None


@pytest.mark.wide
@pytest.mark.kernel
def test_the_kernel_is_verified_and_its_masks_are_fair_new_and_seeded(workload, device, tmp_path):
    model = exported(workload, tmp_path, device)

    def masks():
        return [(y != 0).double() for y in model(torch.ones(128, 256, device=device))]

    torch.manual_seed(0)
    (first, other), (second, _) = masks(), masks()
    pairs = [(first, other), (first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]
    # Each limit is five standard errors.
    assert abs(first.mean() - 0.75) < 0.012 and abs(other.mean() - 0.5) < 0.014
    assert all(abs(torch.stack(pair).flatten(1).corrcoef()[0, 1]) < 0.028 for pair in pairs)
    torch.manual_seed(0)
    assert torch.equal(masks()[0], first)


@pytest.fixture
def noisy(write_problem):
    return Workload(load_problem(write_problem(NOISE)), Settings("h100-sxm"))


def failed_statistics(model, device="cpu"):
    """Which statistics of two calls of NOISE on zeros are five standard errors from their closed forms."""
    torch.manual_seed(0)
    calls = [[y.double() for y in model(torch.zeros(256, 512, device=device))] for _ in range(2)]
    (z, other, u), (again, _, u_again) = calls
    centred = (u - 0.5) * math.sqrt(12)
    # Each has its samples, their mean and their variance.
    expected = {
        "mean": (z, 0, 1),
        "variance": (z**2, 1, 2),
        "kurtosis": (z**4, 3, 96),
        "uniform mean": (centred, 0, 1),
        "uniform variance": (centred**2, 1, 0.8),
        "two draws": (z * other, 0, 1),
        "sizes of two draws": (z**2 * other**2, 1, 8),
        "normal and uniform": (z**2 * centred, 0, 3),
        "two calls": (z * again, 0, 1),
        "two uniform calls": (centred * (u_again - 0.5) * math.sqrt(12), 0, 1),
        "rows": (z[1:] * z[:-1], 0, 1),
        "columns": (z[:, 1:] * z[:, :-1], 0, 1),
    }
    tails = {f"tail {k}": (z * k > k * k, math.erfc(abs(k) / math.sqrt(2)) / 2) for k in (-3, -1, 2, 3)}
    tails |= {"low end": (u < 0.01, 0.01), "high end": (u >= 0.99, 0.01)}
    expected |= {name: (found.double(), p, p * (1 - p)) for name, (found, p) in tails.items()}
    assert u.min() >= 0 and u.max() < 1
    return {
        name
        for name, (samples, mean, variance) in expected.items()
        if not abs(samples.mean() - mean) < 5 * math.sqrt(variance / samples.numel())
    }


@pytest.mark.parametrize(
    ("old", "new", "statistic"),
    [
        ("it + draw_normal(seed,", "it + 1.03 * draw_normal(seed,", "variance"),
        ("it + draw_normal(seed,", "it + 0.03 + draw_normal(seed,", "mean"),
        ("draw_normal(seed,", "-1.732 + 3.464 * draw_uniform(seed,", "tail 3"),
        ("draw_normal(seed2,", "draw_normal(seed2 * 0 + seed,", "two draws"),
        ("draw_uniform(seed3,", "draw_uniform(seed3 * 0 + seed,", "normal and uniform"),
        ("draw_normal(seed,", "draw_normal(seed * 0,", "two calls"),
        ("* N + position", "* 0 + position", "rows"),
    ],
)
def test_wrong_draws_fail_both_the_check_and_their_statistic(noisy, old, new, statistic):
    text = format_program(noisy.draft)
    wrong = text.replace(old, new)
    assert "differs from the model" in ladder.check(wrong, noisy, "equivalent").failure.message
    assert statistic in failed_statistics(lambda x: ucutlass.interpret(wrong, x))


def test_planned_draws_pass_both_and_are_said_not_to_be_pytorchs(noisy):
    text = format_program(noisy.draft)
    verdict = ladder.check(text, noisy, "equivalent")
    assert verdict.failure is None and not verdict.to_json()["torch_ops"] and OUR_DRAWS in verdict.warnings
    assert not failed_statistics(lambda x: ucutlass.interpret(text, x))


def test_a_program_may_still_leave_a_draw_to_pytorch(write_problem):
    workload = Workload(load_problem(write_problem("return x + torch.randn_like(x)")), Settings("h100-sxm"))
    text = """ucutlass 1
    input x: f32[M=1024, K=4096]
    z: f32[M, K] = aten.randn_like(x)
    y = map(x) >> it + z
    return y"""
    verdict = ladder.check(text, workload, "equivalent")
    assert verdict.failure is None and verdict.to_json()["torch_ops"] == ["aten.randn_like"]


def test_a_draw_refuses_a_number_that_is_a_float():
    text = "ucutlass 1 input x: f32[M=4] y = map(x) >> draw_normal(1, it) return y"
    with pytest.raises(ucutlass.ProgramError, match="draw_normal takes integers"):
        ucutlass.interpret(text, torch.zeros(4))


@pytest.mark.wide
@pytest.mark.kernel
def test_the_kernels_numbers_are_verified_fair_new_and_seeded(noisy, device, tmp_path):
    model, x = exported(noisy, tmp_path, device), torch.zeros(9, 50, device=device)
    assert not failed_statistics(model, device)
    runs = []
    for seed in (3, 3, 4):
        torch.manual_seed(seed)
        runs.append(torch.stack(model(x)))
    assert torch.equal(runs[0], runs[1]) and (runs[0] != runs[2]).all()


@pytest.mark.wide
@pytest.mark.kernel
def test_a_uniform_number_in_a_half_type_never_rounds_to_one(write_problem, device, tmp_path):
    problem = write_problem("return torch.rand_like(x)", inputs="torch.rand(M, K).bfloat16()")
    model = exported(Workload(load_problem(problem), Settings("h100-sxm")), tmp_path, device)
    # One in 512 would.
    assert model(torch.zeros(64, 512, dtype=torch.bfloat16, device=device)).max() == 1 - 2**-8
