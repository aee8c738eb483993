"""Problems in the format of SOL-ExecBench and FlashInfer-Bench, and one export for several sizes."""

import json
import runpy

import pytest
import torch

from agent.report.metrics import sol_score
from agent.sweep.selection import find_problems
from agent.workload import Workload
from kernelbench_tasks.problem import load_problem
from ucutlass.errors import InputError
from ucutlass.reference.interpreter import interpret

REFERENCE = """import torch
import torch.nn.functional as F


def get_inputs(given, device):
    return {"gain": torch.full((given["F"],), 2.0, device=device)}


@torch.no_grad()
def run(x, out_weight, gain, eps):
    return F.softmax(x * gain + out_weight[0] + eps, -1)
"""
DEFINITION = {
    "name": "gained/softmax",
    "axes": {
        "F": {"type": "expr", "expression": "half * 2"},
        "rows": {"type": "var"},
        "half": {"type": "const", "value": 500},
    },
    "custom_inputs_entrypoint": "get_inputs",
    "inputs": {
        "x": {"shape": ["rows", "F"], "dtype": "float32"},
        "out_weight": {"shape": ["1", "F"], "dtype": "float32"},
        "gain": {"shape": ["F"], "dtype": "float32"},
        "eps": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"y": {"shape": ["rows", "F"], "dtype": "float32"}},
    "reference": REFERENCE,
}


def case(rows, eps=0.5, **more):
    inputs = {"x": {"type": "random"}, "gain": {"type": "custom"}, "eps": {"type": "scalar", "value": eps}}
    return {"uuid": str(rows), "axes": {"rows": rows}, "inputs": inputs, **more}


CASES = [
    case(4096, tolerance={"max_atol": 1e-5, "max_rtol": 0.05}),
    {"definition": "gained/softmax", "workload": case(1)},
    case(512, eps=0.25),
]


@pytest.fixture
def write(tmp_path):
    def write(name="7", cases=CASES, newline="\n", **changes):
        (folder := tmp_path / "problems" / name).mkdir(parents=True, exist_ok=True)
        (folder / "definition.json").write_text(json.dumps(DEFINITION | changes), encoding="utf-8-sig")
        (folder / "workload.jsonl").write_bytes("".join(json.dumps(c) + newline * 2 for c in cases).encode())
        (folder / "reference.py").write_text(REFERENCE)
        return folder

    return write


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_each_workload_has_its_sizes_scalars_and_tolerance(write, newline):
    folder = write(newline=newline)
    found = [load_problem(folder), *(load_problem(folder / "definition.json", workload=n) for n in (1, 2))]
    assert [(p.inputs("meta")[0].shape[0], p.inputs("meta")[3]) for p in found] == [
        (4096, 0.5),
        (1, 0.5),
        (512, 0.25),
    ]
    assert [str(Workload(p).tolerance) for p in found[:2]] == [
        "rtol=0.05, atol=1e-05",
        "rtol=0.01, atol=0.01",
    ]
    x, weight, gain, eps = found[2].inputs()
    assert 0.9 < x.std() < 1.1 and 0.9 < weight.std() * 1000**0.5 < 1.1 and (gain == 2).all()
    torch.testing.assert_close(found[2].model()(x, weight, gain, eps), (2 * x + weight).softmax(-1))
    assert load_problem(folder, overrides={"half": 8}).inputs("meta")[0].shape == (4096, 16)


@pytest.mark.parametrize(
    ("changes", "workload", "message"),
    [
        ({}, 3, "has no workload 3"),
        ({"cases": []}, 0, "holds no workload"),
        ({"cases": [{"axes": {}, "inputs": {}}]}, 0, "the axis rows has no value"),
        ({"cases": [case(-1)]}, 0, r"workload.jsonl:1: axes.rows"),
        ({"axes": {"a=1; b": {"type": "var"}}}, 0, "must be a Python identifier"),
        ({"axes": {"F": {"type": "expr", "expression": "open('x')"}}}, 0, "is not a size"),
        ({"reference": "x = 1", "custom_inputs_entrypoint": None}, 0, "does not define run"),
        (
            {"reference": REFERENCE.replace("2.0", "oops")},
            0,
            "(?s)definition.json:6: .*NameError.*torch.full",
        ),
    ],
)
def test_a_bad_definition_is_refused_with_its_cause(write, changes, workload, message):
    with pytest.raises(InputError, match=message):
        load_problem(write(**changes), workload=workload)


HEADS = """import torch


def run(x, cache):
    heads, width = 24, 96
    assert x.shape[1] == 2304
    a, b = x.view(-1, heads, width).chunk(2, -1)
    return torch.cat([cache, torch.cat([b, -a], -1).flatten(1) * width**-0.5])
"""


def with_heads(write, past):
    sizes = {"rows": {"type": "var"}, "past": {"type": "var"}, "hidden": {"type": "const", "value": 2304}}
    shapes = {"x": ["rows", "hidden"], "cache": ["past", "hidden"]}
    return write(
        cases=[{"axes": {"rows": 2304, "past": past}, "inputs": {}}],
        axes=sizes,
        inputs={name: {"shape": shape, "dtype": "float32"} for name, shape in shapes.items()},
        reference=HEADS,
        custom_inputs_entrypoint=None,
    )


def test_an_axis_shrinks_with_the_literals_that_it_is_a_product_of(write):
    x, cache = Workload(load_problem(with_heads(write, 500))).small.inputs("meta")
    assert x.shape[1] == cache.shape[1] < 2304 // 2 and x.shape[1] % 24 == 0
    assert len({len(x), len(cache), x.shape[1]}) == 3 and max(len(x), len(cache)) < 200


def own(write, reference, axes, shapes, **changes):
    """A definition of float32 inputs, whose axes are all constants."""
    custom = {name: {"type": "custom"} for name in shapes if changes}
    return write(
        cases=[{"axes": {}, "inputs": custom}],
        axes={name: {"type": "const", "value": value} for name, value in axes.items()},
        inputs={name: {"shape": shape, "dtype": "float32"} for name, shape in shapes.items()},
        reference=f"import torch\n{reference}",
        **{"custom_inputs_entrypoint": None} | changes,
    )


def test_a_definition_that_stays_large_is_divided_by_the_names_of_its_sizes(write):
    reference = """def run(x, y):
    DEPTH = 2048
    assert (x.shape[-1], y.shape[-1]) == (int("2048"), DEPTH)
    return x[..., None] * y[..., None, :] + 2048
"""
    axes, shapes = {"rows": 8, "width": 2048, "depth": 2048}, {"x": ["rows", "width"], "y": ["rows", "depth"]}
    x, y = Workload(load_problem(own(write, reference, axes, shapes))).small.inputs("meta")
    assert x.shape[-1] == 2048 > y.shape[-1] and y.shape[-1] % 8 == 0 and x.numel() * y.shape[-1] <= 2**21


def test_the_side_of_a_square_is_a_whole_size(write):
    reference = "def run(x):\n    side = int(len(x) ** 0.5)\n    return x.view(side, -1, 64).softmax(0) * 2"
    problem = load_problem(own(write, reference, {"side": 64}, {"x": ["side * side", "64"]}))
    x = torch.randn(9, 64)
    torch.testing.assert_close(interpret(Workload(problem).draft, x).float(), problem.model()(x))


SCALED = """def draw(given, device):
    x = torch.randn(given["rows"], 8, device=device)
    top = x.abs().max()
    if top == 0:
        top = top + 1
    return {"x": x / top, "scale": top.item(), "eps": 0.5}


def run(x, scale, eps):
    return x * torch.tensor(scale, device=x.device) + eps / scale
"""


def scaled(write):
    shapes = {"x": ["rows", "8"], "scale": None, "eps": None}
    return own(write, SCALED, {"rows": 40}, shapes, custom_inputs_entrypoint="draw")


def test_a_scalar_that_differs_in_each_draw_is_an_argument_of_the_kernels(write):
    workload = Workload(load_problem(scaled(write)))
    x, scale, eps = workload.problem.inputs()
    assert scale.shape == () and eps == 0.5
    torch.testing.assert_close(interpret(workload.draft, x, torch.tensor(4.0), eps).float(), 4 * x + 0.125)


@pytest.mark.wide
@pytest.mark.kernel
def test_a_solution_takes_such_a_scalar_as_a_float(write, cli, tmp_path, device):
    exported(cli, scaled(write), tmp_path / "out", "--workload", "0", "--format", "sol-execbench")
    source = json.loads((tmp_path / "out" / "solution.json").read_text())["sources"][0]["content"]
    (main := tmp_path / "main.py").write_text(source)
    run, x = runpy.run_path(str(main))["run"], torch.randn(40, 8, device=device)
    for scale in (4.0, 0.25):
        torch.testing.assert_close(run(x, scale, 0.5), x * scale + 0.5 / scale)


def test_a_plan_for_an_empty_cache_still_reads_a_full_one(write):
    problem = load_problem(with_heads(write, 0))
    x, cache = torch.randn(3, 2304), torch.randn(2, 2304)
    for given in (cache, cache[:0]):
        result = interpret(Workload(problem).draft, x, given)
        torch.testing.assert_close(result.float(), problem.model()(x, given))


def test_a_sweep_finds_each_definition_once(write):
    folders = [write("12"), write("7")]
    assert [(entry.key, entry.id) for entry in find_problems(folders[0].parent).entries] == [
        ("7", 7),
        ("12", 12),
    ]
    assert [entry.key for entry in find_problems(folders[0]).entries] == ["12"]


def test_the_score_is_a_half_at_the_baseline_and_one_at_the_bound():
    assert [sol_score(ms, 3.0, 1.0) for ms in (3.0, 1.0, 0.9, 7.0)] == [0.5, 1, 1, 0.25]


def exported(cli, problem, out, *flags):
    (program := out.parent / "kernel.ucl").write_text(
        cli("plan", problem, "--json", *flags[:2]).json["program"]
    )
    return cli("export", program, "--problem", problem, "--out", out, "--json", *flags).json


@pytest.mark.wide
@pytest.mark.kernel
def test_one_solution_serves_every_workload(write, cli, tmp_path, device):
    folder = write()
    said = exported(cli, folder, tmp_path / "out", "--workload", "0", "--format", "flashinfer-bench")
    solution = json.loads((tmp_path / "out" / "solution.json").read_text())
    assert (solution["definition"], said["warnings"]) == ("gained/softmax", [])
    (main := tmp_path / solution["sources"][0]["path"]).write_text(solution["sources"][0]["content"])
    names = runpy.run_path(str(main))
    for rows, eps, plan in ((1, 0.5, 0), (3, 0.25, 1), (100, 0.5, -1)):
        x, weight, gain = torch.randn(rows, 1000, device=device), *torch.randn(2, 1000, device=device)
        torch.testing.assert_close(names["run"](x, weight[None], gain, eps), (x * gain + weight).softmax(-1))
        assert list(names["_ucutlass_executor"].chosen.values())[-1] == plan


def test_several_values_of_a_constant_give_one_model_if_only_its_tensors_differ(cli, tmp_path):
    (problem := tmp_path / "problem.py").write_text(
        "import torch\nrows, gain = 64, 2.0\n"
        "class Model(torch.nn.Module):\n"
        "    def __init__(self, gain):\n        super().__init__()\n        self.gain = gain\n"
        "    def forward(self, x):\n        return x.softmax(0) * self.gain\n"
        "def get_inputs():\n    return [torch.randn(rows, 40)]\n"
        "def get_init_inputs():\n    return [gain]\n"
    )
    sizes = exported(
        cli, problem, tmp_path / "out", "--set", "rows=64", "--set", "rows=90000", "--set", "rows=64"
    )
    executor = runpy.run_path(sizes["model_file"])["_ucutlass_executor"]
    assert sizes["warnings"] == [] and len(executor.for_sizes) == 1
    distances = [each.distance([torch.empty(50000, 40)], {}) for each in (executor, *executor.for_sizes)]
    assert distances[1] < 1 < distances[0] and executor.sources != executor.for_sizes[0].sources
    gains = exported(
        cli, problem, tmp_path / "out", "--set", "gain=2.0", "--set", "gain=3.0", "--set", "gain=2.0"
    )
    assert gains["warnings"] == [
        "there are no kernels for --set gain=3.0: the module differs in more than its tensors' sizes"
    ]


def test_values_that_a_call_cannot_tell_apart_get_one_plan_and_a_warning(cli, write_problem, tmp_path):
    problem = write_problem("return x * SCALE", sizes=(8, 16, 20))
    problem.write_text(problem.read_text().replace("N, SCALE]", "N, 1]"))
    flags = ("--set", "SCALE=3", "--set", "M=9", "--set", "SCALE=2", "--set", "M=8", "--set", "SCALE=3")
    said = exported(cli, problem, tmp_path / "out", *flags)
    assert [("SCALE=2" in warning) for warning in said["warnings"]] == [True, True]
    assert "The plan for --set SCALE=3 --set M=9 passed" in (tmp_path / "out" / "model.py").read_text()
