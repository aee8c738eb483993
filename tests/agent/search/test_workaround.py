"""A fault of ours costs the user the ops at fault, and is reported as ours. Each is planted here."""

import pytest
import torch

from agent.cli import commands
from agent.search import workaround
from ucutlass.backend import compiled_partition, placement
from ucutlass.planner import reading
from ucutlass.planner.algebra import call

FORWARD = "return (x * 2).sigmoid().tanh() * 2"


def wrong_sign(arguments):
    return call("neg", call("sigmoid", arguments["self"]))


def crash(arguments):
    raise KeyError("planted")


@pytest.fixture
def plant(monkeypatch):
    def plant(rule):
        right = reading.converter_for
        monkeypatch.setattr(reading, "converter_for", lambda name: rule if name == "sigmoid" else right(name))

    return plant


@pytest.mark.wide
@pytest.mark.kernel
@pytest.mark.parametrize("rule", [wrong_sign, crash])
def test_optimize_leaves_the_op_at_fault_to_pytorch(cli, write_problem, tmp_path, plant, monkeypatch, rule):
    plant(rule)
    command = ("optimize", write_problem(FORWARD, sizes=(8, 24, 24)), "--out", tmp_path / "run", "--json")
    first = cli(*command)
    assert first.status == 0 and first.json["verified"] and first.json["torch_ops"] == ["aten.sigmoid"]
    assert sum(workaround.OUR_FAULT in warning for warning in first.json["warnings"]) == 1
    monkeypatch.setattr("agent.optimize.find_workaround", None)
    again = cli(*command, "--resume").json
    assert [again[key] for key in ("program", "attempts")] == [
        first.json[key] for key in ("program", "attempts")
    ]


def test_with_nothing_left_for_a_kernel_the_fault_is_still_ours(cli, write_problem, tmp_path, plant):
    plant(wrong_sign)
    run = cli("optimize", write_problem("return x.sigmoid()", sizes=(8, 24, 24)), "--out", tmp_path / "run")
    assert run.status == 1 and "No kernel" in run.out and workaround.OUR_FAULT in run.out


def test_a_precision_that_the_user_chose_is_no_fault_of_ours(cli, write_problem, tmp_path):
    problem = write_problem("return self.fc(x).tanh()", sizes=(8, 256, 24))
    run = cli("optimize", problem, "--precision", "bf16", "--out", tmp_path / "run")
    assert run.status == 1 and "miss the tolerance" in run.out and workaround.OUR_FAULT not in run.out


def test_plan_goes_round_a_crash(cli, write_problem, plant):
    plant(crash)
    run = cli("plan", write_problem(FORWARD, sizes=(8, 24, 24)), "--json")
    assert run.json["torch_ops"] == ["aten.sigmoid"] and "KeyError: 'planted'" in run.json["warnings"][0]


@pytest.mark.kernel
def test_the_back_end_goes_round_a_crash_and_hides_no_error_of_the_model(plant, device, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(placement, "_warned", set())
    monkeypatch.setattr(compiled_partition, "time_ms", lambda function, tensors: None)
    plant(crash)
    x = torch.randn(8, 24, device=device)
    with pytest.warns(UserWarning, match="a fault of ucutlass, not of the model"):
        assert torch.equal(torch.compile(lambda x: x.sigmoid() * 2, backend="ucutlass")(x), x.sigmoid() * 2)
    if device == "cpu":
        with pytest.raises(IndexError):
            torch.compile(lambda x, at: x[at] * 2, backend="ucutlass")(x, torch.tensor([8]))


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (RecursionError("too deep"), 1, "a fault of ucutlass-agent, in agent.cli.commands at line"),
        (MemoryError(), 3, "ran out of memory"),
        (ModuleNotFoundError("No module named 'lark'"), 3, "doctor"),
    ],
)
def test_any_error_ends_in_a_message_and_in_json(cli, monkeypatch, error, status, words):
    def fail(*_):
        raise error

    monkeypatch.setattr(commands, "_workload", fail)
    run = cli("plan", "problem.py", "--json")
    assert run.status == status and words in run.json["error"] and "Traceback" not in run.err


@pytest.mark.wide
@pytest.mark.kernel
def test_decays_that_miss_the_tolerance_in_fp32_are_computed_in_f64(cli, write_problem, tmp_path):
    forward = "sums = (x * 8 - 4.5).cumsum(-1) * 0.5\nreturn (sums[:, :1] - sums).exp()"
    problem = write_problem(forward, sizes=(64, 128, 8))
    run = cli("optimize", problem, "--rtol", "1e-6", "--atol", "0", "--out", tmp_path / "run", "--json").json
    assert run["verified"] and not run["torch_ops"] and "to_f64" in run["program"]
    assert workaround.IN_F64 in run["warnings"] and workaround.OUR_FAULT not in str(run["warnings"])
