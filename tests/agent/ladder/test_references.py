"""What `emulate` compares a kernel with, and that each comparison can fail."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from agent import ladder
from agent.checks.verdict import AGAINST_EAGER
from agent.ladder.gpu import job_for
from agent.planning import plan
from agent.workload import Workload
from kernelbench_tasks.evaluation.compare import Tolerance, is_no_worse
from kernelbench_tasks.evaluation.evaluate import check_at_full_size
from kernelbench_tasks.evaluation.full_size import WrongResult
from kernelbench_tasks.evaluation.references import held_to_best
from kernelbench_tasks.evaluation.trials import both_references, own_trial
from kernelbench_tasks.problem import load_problem
from ucutlass.compiler.lowering import headers
from ucutlass.language.printer import format_program

TOLERANCE = Tolerance(1e-4, 1e-4)
TENTHS = "(torch.randint(5, (M, K)) / 10).bfloat16()"


@pytest.fixture
def planned(write_problem):
    def planned(forward, inputs, arguments="x"):
        problem = write_problem(f"return {forward}", inputs=inputs, arguments=arguments, sizes=(24, 72, 8))
        workload = Workload(load_problem(problem))
        return format_program(plan(workload).program), workload

    return planned


@pytest.mark.wide
@pytest.mark.kernel
def test_a_program_that_skips_eagers_rounding_is_not_verified(planned):
    text, workload = planned("torch.where(x == 0.1, x + 5, x)", TENTHS)
    right = ladder.check(text, workload, "emulate")
    assert (right.verified, right.allclose, right.reference) == ("emulator", True, "float64")
    # In float64 this is the model itself.
    wrong = ladder.check(text.replace("to_bf16(0.1)", "0.1"), workload, "emulate")
    assert wrong.failure.stage == "emulate" and "not closer to the exact value" in wrong.failure.message


@pytest.mark.wide
@pytest.mark.kernel
def test_a_mask_that_swallows_the_scores_is_held_to_eager(planned):
    inputs = "torch.randn(M, K), torch.rand(M, 1) > 0.5"
    text, workload = planned("torch.softmax(x + m * -1e9, -1)", inputs, "x, m")
    right = ladder.check(text, workload, "emulate")
    assert (right.verified, right.reference, right.warnings) == ("emulator", "eager", (AGAINST_EAGER,))
    assert right.relative_error < 1e-6
    sources = {
        name: s._replace(code=s.code.replace(".scale;", ".scale * 1.01f;"))
        for name, s in right.lowered.builds.items()
    }
    planted = replace(right, reached="compile", lowered=replace(right.lowered, builds=sources))
    assert "0.01 against eager" in ladder.advance(planted, workload, "emulate").failure.message


@pytest.mark.parametrize(
    ("fault", "words"),
    [("", None), (" * 1.01", "at full size the error is"), (".abs()", "on signed inputs")],
    ids=["right", "wrong scale", "wrong on negative scores"],
)
def test_at_full_size_a_mask_that_swallows_the_scores_excuses_nothing(planned, write_problem, fault, words):
    forward = "torch.softmax((x @ x.T / 9){} + m * -1e9, -1)"
    inputs = "torch.rand(M, K), torch.rand(M, 1) > 0.5"
    text, workload = planned(forward.format(""), inputs, "x, m")
    candidate = write_problem(f"return {forward.format(fault)}", arguments="x, m", name="model.py")
    candidate.write_text(candidate.read_text().replace("class Model", "class ModelNew"))
    job = job_for(ladder.check(text, workload, "equivalent"), workload, candidate)
    assert job.error_limit < 0.01
    if words:
        with pytest.raises(WrongResult, match=words):
            check_at_full_size(job, "cpu")
    else:
        assert check_at_full_size(job, "cpu") == (True, 0)


@pytest.mark.wide
@pytest.mark.kernel
def test_a_rounding_error_that_is_the_result_is_held_to_eager(planned):
    text, workload = planned("x - x.half().float()", "100 * torch.randn(M, K)")
    right = ladder.check(text, workload, "emulate")
    assert (right.verified, right.relative_error, right.warnings) == ("emulator", 0, (AGAINST_EAGER,))
    zeros = ladder.check("ucutlass 1 input x: f32[M=24, K=72] y = map(x) >> it - it return y", workload)
    assert zeros.failure.stage == "emulate" and "differs from eager" in zeros.failure.message


@pytest.mark.wide
@pytest.mark.kernel
def test_a_variance_far_from_zero_is_verified(planned):
    verdict = ladder.check(*planned("x.var(-1)", "torch.randn(M, K) + 1e5"), "emulate")
    assert (verdict.failure, verdict.allclose) == (None, True)


def test_the_exact_value_takes_eagers_decisions_unless_they_are_on_a_sum(write_problem):
    forward = "return (x + 8).argmax(1), (x + 8).cumsum(1).floor()"
    problem = load_problem(write_problem(forward, inputs="torch.rand(M, K).bfloat16()", sizes=(24, 72, 8)))
    trial = own_trial(problem, 0)
    (x,), (eager, exact) = trial.inputs, both_references(problem, trial)
    assert torch.equal(exact[0], eager[0]) and not torch.equal(exact[0], x.double().argmax(1))
    assert torch.equal(exact[1], (x.double() + 8).cumsum(1).floor())


def test_eager_on_the_cpu_rounds_a_convolution_as_cudnn_does_when_asked(write_problem):
    path = write_problem("return self.conv(x)", "self.conv = nn.Conv1d(8, 8, 3)", "torch.randn(2, 8, 40)")
    problem = load_problem(path)
    errors = [
        F.mse_loss(eager[0].double(), exact[0]).sqrt()
        for eager, exact in (both_references(problem, own_trial(problem, 0), tf32=on) for on in (False, True))
    ]
    assert errors[0] < 1e-6 and 5e-5 < errors[1] < 1e-3


@pytest.mark.parametrize(
    ("result", "passes"),
    [
        ([9, 1.5, 1.5, 1.5], True),
        ([1, 1.1, 1.1, 1.1], True),
        ([1, 1.6, 1.6, 1.6], False),
        ([20, 1.1, 1.1, 1.1], False),
        ([torch.nan, 1.1, 1.1, 1.1], False),
    ],
    ids=["eager's", "closer", "closer in norm alone", "closer in most alone", "NaN"],
)
def test_a_result_that_differs_from_eager_must_be_closer_to_the_exact_value(result, passes):
    eager, exact = torch.tensor([9, 1.5, 1.5, 1.5]), torch.ones(4).double()
    assert is_no_worse(torch.tensor(result), eager, exact, TOLERANCE) == passes


def test_the_noise_of_a_sum_need_not_be_eagers():
    ours, eager = 1e-5 * torch.randn(2, 100, generator=torch.Generator().manual_seed(0))
    exact = torch.zeros(100).double()
    assert held_to_best(ours, eager, eager, exact, TOLERANCE).passes
    assert not held_to_best(ours + 1e-3, eager, eager, exact, TOLERANCE).passes


@pytest.mark.kernel
@pytest.mark.wide
def test_tf32_that_misses_on_short_sums_is_checked_on_longer_ones_or_else_given_up(
    write_problem, cli, tmp_path, monkeypatch
):
    problem = write_problem(
        "return x @ w", "del self.fc", "torch.rand(M, K), torch.rand(K, N)", "x, w", (4096, 1024, 4096)
    )
    arguments = "optimize", problem, "--gpu", "a100-sxm", "--no-memory", "--json"
    longer = cli(*arguments, "--out", tmp_path / "longer").json
    assert (longer["verified"], longer["precision"], longer["allclose"]) == ("emulator", "tf32", True)
    monkeypatch.setattr("agent.ladder.emulate._with_longer_sums", lambda *_: ())
    exact = cli(*arguments, "--out", tmp_path / "exact").json
    assert (exact["verified"], exact["precision"], exact["attempts"]) == ("emulator", "bf16x3", 2)


@pytest.mark.wide
@pytest.mark.kernel
def test_a_group_norm_that_shrinks_to_pairs_is_checked_on_longer_groups(write_problem):
    norm = "self.norm = nn.GroupNorm(256, out_features)"
    workload = Workload(
        load_problem(write_problem("return self.norm(self.fc(x))", norm, sizes=(1024, 8192, 8192)))
    )
    verdict = ladder.check(format_program(plan(workload).program), workload, "emulate")
    assert (verdict.failure, verdict.precision, verdict.allclose) == (None, "bf16x3", True)


def test_the_noise_of_a_sum_that_cancels_is_held_to_eagers_noise():
    exact, predicted, eager = (torch.tensor([x, -x], dtype=torch.float64) for x in (1e-17, 2e-9, 3e-8))
    assert held_to_best(1.2 * -eager, predicted, eager, exact, TOLERANCE).passes
    assert not held_to_best(30 * eager, predicted, eager, exact, TOLERANCE).passes


@pytest.mark.wide
@pytest.mark.kernel
def test_a_model_whose_result_is_noise_is_checked_by_regions_and_a_fault_still_shows(
    write_problem, monkeypatch
):
    layer = "h = torch.sin(self.w * (h + h.cumsum(1).flip(1).cumsum(1).flip(1) / 512))\n"
    init = "self.w = nn.Parameter(torch.rand(in_features) + 40)"
    workload = Workload(load_problem(write_problem(f"h = x\n{layer * 5}return h", init, sizes=(24, 72, 8))))
    text = format_program(plan(workload).program)
    right = ladder.check(text, workload, "emulate")
    assert (right.failure, right.allclose) == (None, False) and right.relative_error < 1e-4
    assert any("region by region" in warning for warning in right.warnings)
    sound = "return __float2int_rn(k) & 1 ? -sine : sine;"
    assert headers()["scalar.cuh"].count(sound) == 1
    faulty = headers()["scalar.cuh"].replace(sound, sound.replace("-sine", "-1.01f * sine"))
    monkeypatch.setitem(headers(), "scalar.cuh", faulty)
    assert "relative error" in ladder.check(text, workload, "emulate").failure.message
