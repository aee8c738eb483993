"""A forward that reads values in Python: those of constants, single numbers, and counts."""

import pytest
import torch

from agent.workload import Workload
from kernelbench_tasks.problem import load_problem
from kernelbench_tasks.trace import trace
from ucutlass.errors import InputError
from ucutlass.language.types import infer_types
from ucutlass.reference.interpreter import interpret

PROBLEM = """import torch
class Model(torch.nn.Module):
    def forward(self, x, ids):
        {}
def get_inputs():
    return [torch.randn(6, 8), torch.randint(5, (40,))]
def get_init_inputs():
    return []
"""
TRACED = {
    "a branch on a constant": """p = torch.tensor(0.2, device=x.device)
        y = torch.zeros_like(p)
        for mask, gain in ((p < 0.1, 2), (p >= 0.1, 3)):
            if mask.any():
                y[mask] = p[mask].exp() * gain
        return x * y""",
    "a constant that is updated": """p = torch.tensor(0.2)
        p += 1
        return x * 2 if p > 1 else -x""",
    "a constant beside an activation": """p = torch.tensor(0.2)
        y = torch.nn.functional.relu(x)
        return y * 2 if p > 0 else y""",
    "a constant that data is added to": """p = torch.tensor(0.0, device=x.device)
        p = p + x.sum()
        if p > 0:
            x = x * 2
        return x + 1""",
    "a float": """top = first = x.max().item()
        top += 1
        return first * x / (2 - top * 3)""",
    "a truth": """y = x + 1
        if (x.sum() > 0).item():
            half = 0.5
            y = y * half
        return y""",
    "arithmetic on a truth": "return ids * (1 - (x.sum() > 0).item())",
    "the type of a float": "return x * 2 if isinstance(x.max().item(), float) else x",
    "the class of a float": "return x * 2 if type(x.max().item()) is float else x",
    "a slice of integers in a side": """y = ids[:8]
        if x.sum() > 0:
            y = ids[8:16]
        return x * y""",
    "two sides": """gain = 2.0
        if x.mean() > 0:
            x = x.exp()
            gain = 3.0
        else:
            x = x - gain
        return x * gain""",
    "assignments through masks": """y = torch.empty_like(x)
        y[x > 0] = 1
        y[x <= 0] = x.mean()
        y[x[:, 0] > 1] = -2
        return y""",
    "counts": "return torch.bincount(ids, minlength=7).cumsum(0)",
}


def problem_of(tmp_path, body):
    (path := tmp_path / "problem.py").write_text(PROBLEM.format(body))
    return load_problem(path)


@pytest.mark.parametrize("name", TRACED)
def test_the_program_agrees_with_the_model_for_either_sign(tmp_path, name):
    problem = problem_of(tmp_path, TRACED[name])
    (x, ids), program = problem.inputs(), Workload(problem).draft
    assert not infer_types(program).torch_ops
    for shifted in (x + 1, x - 1):
        expected = problem.model()(shifted, ids)
        torch.testing.assert_close(interpret(program, shifted, ids).to(expected.dtype), expected)


@pytest.mark.parametrize(
    "body",
    [
        "return x, x.max().item()",
        "return x[: ids.max().item()]",
        "return x * int(torch.tensor(0.29) * 100)",
        "return x * (torch.tensor(0.07) * 100).ceil().item()",
        "p = torch.tensor([0.1]) * 3; p[p > 0.3] = 0; return x * p",
        "p = torch.tensor(1.0); p.double().mul_(3); return x * p.item()",
        "return x * 2 if torch.bernoulli(torch.tensor(0.5), generator=torch.Generator()) else x",
        "return x * 2 if (x.sum() > 0).item() is True else x",
        "return x * {True: 2.0}.get((x.sum() > 0).item(), 3.0)",
        "return x * 2 if torch.rand_like(torch.tensor(0.5)) > 0.5 else x",
        "p = torch.tensor(0.0, device=x.device); p.add_(x.sum()); return x * 2 if p > 0 else x",
        "if x.sum() > 0: x = x.relu_()\n        return x",
        "if ids.max() < 2: x = x[:2][ids[:6]]\n        return x",
        "if ids.max() < 2: x = torch.nn.functional.embedding(ids[:6], x[:2])\n        return x",
        "if x.sum() > 0: x = x[:1]\n        return x",
        "if x.sum() > 0: x = torch.nn.functional.relu(x, True)\n        return x",
        "y = x * 2\n        if x.sum() > 0: y = x\n        y += 1; return x + y",
        "y = x * 2\n        if x.sum() > 0: y = x\n        x[0] = 1; return x + y",
        "p = torch.tensor(0.0); torch.ops.aten.add_.Tensor(p, x.sum()); return x * 2 if p > 0 else x",
    ],
)
def test_what_cannot_be_selected_is_refused(tmp_path, body):
    with pytest.raises(InputError, match=r"problem\.py"):
        trace(problem_of(tmp_path, body))


def test_a_count_beyond_the_least_length_is_an_error(tmp_path):
    problem = problem_of(tmp_path, TRACED["counts"])
    x, ids = problem.inputs()
    with pytest.raises(IndexError):
        interpret(Workload(problem).draft, x, ids + 7)


def test_a_number_does_not_widen_a_half_scalar(tmp_path):
    graph = trace(problem_of(tmp_path, "return x.sum().half() * x.max().item()")).graph
    assert graph.output_node().all_input_nodes[0].meta["val"].dtype == torch.float16


def test_arithmetic_on_a_truth_gives_an_integer(tmp_path):
    graph = trace(problem_of(tmp_path, TRACED["arithmetic on a truth"])).graph
    assert graph.output_node().all_input_nodes[0].meta["val"].dtype == torch.int64


@pytest.mark.parametrize("module", ["import random", "from numpy import random"])
def test_a_draw_in_python_is_refused_unless_it_is_seeded_or_changes_nothing(tmp_path, module):
    body = "return x * 2 if random.random() < 0.01 else x"
    with pytest.raises(InputError, match="Python's or NumPy's generator"):
        trace(problem_of(tmp_path, f"{module}; {body}"))
    with pytest.raises(InputError, match="Python's or NumPy's generator"):
        trace(problem_of(tmp_path, f"{module}; {body.replace('< 0.01', '> 0.99')}"))
    trace(problem_of(tmp_path, f"{module}; random.seed(1); {body}"))
    trace(problem_of(tmp_path, f"{module}; random.randint(0, 5); {body.replace('0.01', '0.0')}"))
