"""The runs by regions: they excuse only noise, and count only where a fault would show."""

import pytest

from agent import ladder
from agent.planning import plan
from agent.workload import Workload
from kernelbench_tasks.evaluation.trials import is_chaotic
from kernelbench_tasks.problem import load_problem
from ucutlass.compiler.lowering import headers
from ucutlass.language.printer import format_program

LAYER = "h = torch.sin(self.w * (h + h.cumsum(1).flip(1).cumsum(1).flip(1) / 512))\n"
WEIGHT = "self.w = nn.Parameter(torch.rand(in_features) + 40)"
ROOT = 'asm("sqrt.approx.f32 %0, %1;" : "=f"(result) : "f"(x));'


def planned(path):
    workload = Workload(load_problem(path))
    return format_program(plan(workload).program), workload


def plant(monkeypatch, header, old, new):
    assert headers()[header].count(old) == 1
    monkeypatch.setitem(headers(), header, headers()[header].replace(old, new))


@pytest.mark.parametrize(
    ("buffer", "forward"),
    [
        ("torch.full((in_features,), -math.inf).masked_fill(some, 0)", "(x + self.mask).softmax(1)"),
        ("some.float()", "x * (self.mask == 1)"),
    ],
)
def test_a_mask_does_not_make_a_result_noise(write_problem, buffer, forward):
    init = f"some = torch.arange(in_features) % 2 == 0\nself.register_buffer('mask', {buffer})"
    assert not is_chaotic(load_problem(write_problem(f"return {forward}", init, sizes=(24, 72, 8))), 0)


@pytest.mark.wide
@pytest.mark.kernel
@pytest.mark.parametrize(
    ("forward", "inputs", "fault"),
    [
        (f"h = x\n{LAYER * 5}return h, x.abs().sqrt()", "1e6 * torch.rand(M, K)", "x > 1e5f ? 2.f : 1.f"),
        (f"h = x.abs().sqrt()\n{LAYER * 5}return h", "20 * torch.rand(M, K)", "x > 10.f ? 2.f : 1.f"),
        (f"h = x + x.sqrt().sum(1, True) / 64\n{LAYER * 5}return h", "torch.rand(M, K)", "2.f"),
        (f"h = x.abs().sqrt()\n{LAYER * 5}return h", "1e6 * torch.rand(M, K)", "x > 1e5f ? x * 3e38f : 1.f"),
    ],
    ids=[
        "in a result that is no noise",
        "on large values",
        "where signed values give NaN",
        "NaN on its own values",
    ],
)
def test_noise_does_not_hide_a_fault(write_problem, monkeypatch, forward, inputs, fault):
    text, workload = planned(write_problem(forward, WEIGHT, inputs, sizes=(24, 72, 8)))
    right = ladder.check(text, workload, "emulate")
    assert right.failure is None and any("region by region" in warning for warning in right.warnings)
    plant(monkeypatch, "scalar.cuh", ROOT, f"{ROOT} result *= {fault};")
    assert "relative error" in ladder.check(text, workload, "emulate").failure.message


@pytest.mark.wide
@pytest.mark.kernel
def test_equal_regions_may_have_different_kernels(write_problem):
    forward = f"h = x\n{LAYER * 5}return h"
    text, workload = planned(write_problem(forward, WEIGHT, sizes=(24, 72, 8)))
    before, _, after = text.rpartition("\n    >> cumsum")
    verdict = ladder.check(f"{before}.with_threads(64) >> cumsum{after}", workload, "emulate")
    assert verdict.failure is None and any("region by region" in warning for warning in verdict.warnings)


@pytest.mark.wide
@pytest.mark.kernel
def test_a_missed_path_is_not_run_on_nan_alone(write_problem, monkeypatch):
    # Two constants set the row's length, so neither follows a request for it.
    path = write_problem("return x.sqrt().sum(1)", inputs="torch.rand(M, K * N)", sizes=(64, 1024, 1000))
    text, workload = planned(path)
    step = "Config::kUnroll * kLanes"
    plant(monkeypatch, "map.cuh", f"first += {step}", f"first += 2 * {step}")
    assert "relative error" in ladder.check(text, workload, "emulate").failure.message


@pytest.mark.kernel
def test_the_error_is_not_taken_from_a_result_that_is_all_nan(write_problem):
    text, workload = planned(write_problem("return x.sqrt().sum(1)", sizes=(24, 72, 8)))
    verdict = ladder.check(text, workload, "emulate")
    assert 0 < verdict.relative_error < 1e-6
    assert any("all NaN" in warning for warning in verdict.warnings)
