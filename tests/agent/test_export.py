"""`model.py` as its user meets it: beside the reference, with none of our code in between."""

import ast
import copy
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from agent import ladder
from agent.checks.specialization import find_specialization
from agent.export import export
from agent.planning import plan
from agent.workload import Workload
from kernelbench_tasks.problem import load_problem
from kernelbench_tasks.tasks import task_path
from ucutlass.errors import InputError
from ucutlass.language.printer import format_program
from ucutlass.runtime.module import check_arguments, describe_argument

TASK = task_path("linear_bias_gelu")
STORED = Path(__file__).parents[1] / "programs" / "linear_gelu_format_1.ucl"
DEMO_SIZES = (1024, 8192, 8192)


def exported(problem, folder):
    workload = Workload(load_problem(problem))
    return export(plan(workload), workload, folder)


def classes(problem, model_file):
    return runpy.run_path(str(problem))["Model"], runpy.run_path(str(model_file))["ModelNew"]


def seeded(cls, *arguments, seed=42):
    torch.manual_seed(seed)
    return cls(*arguments)


def assert_agree(reference, candidate, x):
    with torch.no_grad():
        exact = copy.deepcopy(reference).double()(x.double())
    torch.testing.assert_close(candidate(x), exact, rtol=3e-5, atol=3e-5, check_dtype=False)


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    """From a program that was stored in the first version of the language."""
    workload = Workload(load_problem(TASK))
    verdict = ladder.check(STORED.read_text(), workload, "equivalent")
    assert verdict.failure is None
    return export(verdict.lowered, workload, tmp_path_factory.mktemp("exported"))


@pytest.fixture
def pair(model_file, device):
    reference, candidate = (seeded(cls, 72, 40).to(device) for cls in classes(TASK, model_file))
    return reference, candidate, torch.randn(24, 72, device=device)


def test_the_same_seed_draws_the_same_parameters(model_file):
    reference, candidate = (seeded(cls, 72, 40).state_dict() for cls in classes(TASK, model_file))
    assert list(candidate) == list(reference)
    torch.testing.assert_close(candidate, reference, rtol=0, atol=0)


@pytest.mark.kernel
def test_it_follows_its_weights_through_loading_editing_and_copying(pair):
    reference, candidate, x = pair
    assert_agree(*pair)
    before = candidate(x)
    reference.linear.reset_parameters()
    candidate.load_state_dict(reference.state_dict())
    assert_agree(*pair)
    with torch.no_grad():
        for model in (reference, candidate):
            model.linear.weight[3].mul_(-4)
    assert_agree(*pair)
    assert_agree(reference, copy.deepcopy(candidate), x)
    for model in (reference, candidate):
        model.linear.weight.data.add_(0.25)
    candidate.repack()
    assert_agree(*pair)
    assert not torch.allclose(before, candidate(x), atol=0.1)


@pytest.mark.kernel
def test_an_awkward_tensor_is_read_rightly_and_a_wrong_one_refused(pair):
    reference, candidate, x = pair
    assert_agree(reference, candidate, x.T.contiguous().T)
    assert_agree(reference, candidate, x.flatten()[1:721].view(10, 72))
    for wrong, words in [
        (x[:, :64], "has shape"),
        (x[None], "has shape"),
        (x.half(), "made for torch.float32"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            candidate(wrong)


def test_cpu_tensors_are_refused_unless_emulation_is_asked_for(model_file, monkeypatch):
    monkeypatch.delenv("UCUTLASS_EMULATE", raising=False)
    with pytest.raises(RuntimeError, match=r"need CUDA tensors[\s\S]*UCUTLASS_EMULATE=1"):
        classes(TASK, model_file)[1](8, 8)(torch.ones(2, 8))


@pytest.mark.kernel
def test_it_runs_in_the_references_namespace_and_disturbs_nothing_there(model_file, device):
    namespace = {}
    exec(TASK.read_text(), namespace)
    before = dict(namespace)
    exec(model_file.read_text(), namespace)
    assert all(namespace[name] is before[name] for name in before)
    assert [name for name in namespace if name not in before and "_ucutlass" not in name.lower()] == [
        "ModelNew"
    ]
    models = (seeded(namespace[name], 72, 40).to(device) for name in ("Model", "ModelNew"))
    assert_agree(*models, torch.randn(24, 72, device=device))


def test_it_is_python_3_10_and_imports_only_torch_and_the_standard_library(model_file):
    nodes = list(ast.walk(ast.parse(model_file.read_text(), feature_version=(3, 10))))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names == {"torch"}
    assert not modules & {"__future__", "dataclasses", "tomllib"}


def test_kernelbenchs_static_checker_accepts_it(model_file, kernelbench):
    checker = runpy.run_path(str(kernelbench / "src" / "kernelbench" / "kernel_static_checker.py"))
    validate, text = checker["validate_kernel_static"], model_file.read_text()
    assert validate(text, backend="cute")[:2] == (True, [])
    assert not validate(text + "try:\n    1\nexcept Exception:\n    2\n", backend="cute")[0]


def test_an_argument_that_is_written_into_the_program_cannot_change(write_problem, tmp_path):
    problem = write_problem("return self.fc(x) * self.scale")
    new = classes(problem, exported(problem, tmp_path / "out"))[1]
    assert new(16, out_features=24, scale=1.5).fc.weight.shape == (24, 16)
    with pytest.raises(RuntimeError, match=r"made for scale = 1\.5, not 2\.0"):
        new(16, 24, 2.0)


def test_a_mode_that_computes_something_else_is_refused(write_problem, tmp_path):
    problem = write_problem("return self.fc(x) * (2 if self.training else 3)")
    model = classes(problem, exported(problem, tmp_path / "out"))[1](16, 24, 1.5)
    with pytest.raises(RuntimeError, match="made for training mode"):
        model.eval()(torch.ones(2, 16))


@pytest.mark.wide
@pytest.mark.kernel
def test_a_fallback_op_runs_in_pytorch_and_the_result_keeps_its_structure(write_problem, tmp_path, device):
    forward = "y = F.gelu(self.fc(x))\nreturn {'y': y, 'sorted': (torch.sort(y)[0],)}"
    problem = write_problem(forward, sizes=DEMO_SIZES)
    models = (
        seeded(cls, 72, 40, 1.5).to(device) for cls in classes(problem, exported(problem, tmp_path / "out"))
    )
    assert_agree(*models, torch.randn(24, 72, device=device))


@pytest.mark.wide
@pytest.mark.kernel
def test_sizes_and_draws_outside_the_arguments_are_verified_small_and_shipped_whole(write_problem, tmp_path):
    init = "self.fc = nn.Linear(in_features, 8192)\nself.fc.bias = nn.Parameter(BIAS)"
    problem = write_problem("return F.gelu(self.fc(x))", init, sizes=DEMO_SIZES)
    problem.write_text(problem.read_text() + "BIAS = torch.randn(8192)\n")
    workload = Workload(load_problem(problem))
    verdict = ladder.check(format_program(plan(workload).program), workload, "emulate")
    assert verdict.failure is None
    namespace = {}
    exec(verdict.model_source, namespace)
    assert namespace["ModelNew"](8, 8192, 1.5).fc.weight.shape == (8192, 8)


def test_an_export_replaces_an_earlier_one_and_nothing_else(tmp_path):
    (tmp_path / "kernels").mkdir()
    own = tmp_path / "kernels" / "mine.cu"
    own.write_text("// mine")
    model_file = exported(TASK, tmp_path)
    assert exported(TASK, tmp_path) == model_file and own.read_text() == "// mine"
    model_file.write_text("precious")
    with pytest.raises(InputError, match="is not an exported model"):
        exported(TASK, tmp_path)
    assert model_file.read_text() == "precious"


@pytest.mark.kernel
def test_forward_keeps_its_defaults_its_keys_and_its_named_results(write_problem, tmp_path, device):
    problem = write_problem(
        "return Result(F.gelu(self.fc(batch['a'])), torch.cummax(batch['b'], 1)[0])",
        inputs="{'a': torch.rand(M, K), 'b': torch.rand(M, K)}, None",
        arguments="batch, mask=None",
        sizes=DEMO_SIZES,
    )
    problem.write_text(
        problem.read_text() + "import collections\nResult = collections.namedtuple('R', 'y z')\n"
    )
    batch = {key: torch.randn(24, 72, device=device) for key in "ba"}
    both = classes(problem, exported(problem, tmp_path / "out"))
    expected, result = (seeded(cls, 72, 40, 1.5).to(device)(batch) for cls in both)
    torch.testing.assert_close((result.y, result.z), (expected.y, expected.z), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("forward", ["x.softmax(1)", "F.max_pool1d(x, 3, 2).relu()"], ids=["map", "pool"])
def test_kernelbenchs_static_checker_accepts_a_model_without_a_product(
    write_problem, tmp_path, kernelbench, forward
):
    checker = runpy.run_path(str(kernelbench / "src" / "kernelbench" / "kernel_static_checker.py"))
    text = exported(write_problem(f"return {forward}"), tmp_path / "out").read_text()
    assert "Left to PyTorch: nothing" in text and "sm90_gemm.cuh':" not in text
    assert checker["validate_kernel_static"](text, backend="cute")[:2] == (True, [])


@pytest.mark.parametrize("kind", [dict, SimpleNamespace])
def test_the_contents_of_a_config_argument_are_compared(kind):
    def constructor(self, config):
        """Only its signature is read."""

    made_for = {"config": [describe_argument(kind(scale=2, sizes=(3, 4), inner=kind(eps=0.5)))]}
    check_arguments(constructor, [kind(inner=kind(eps=0.5), sizes=[3, 4], scale=2.0)], {}, made_for)
    with pytest.raises(InputError, match="made for config"):
        check_arguments(constructor, [kind(scale=2, sizes=(3, 4), inner=kind(eps=0.25))], {}, made_for)


def test_a_config_that_refers_to_itself_can_be_described():
    config = SimpleNamespace(scale=2)
    config.parent = config
    assert describe_argument(config) != describe_argument(SimpleNamespace(scale=3, parent=config))


def test_a_length_that_a_view_divides_is_pinned(write_problem):
    problem = write_problem("return F.pad(x[:, ::3], (1, 2))", init="del self.fc", sizes=(6, 4800, 8))
    workload = Workload(load_problem(problem))
    pinned = find_specialization(plan(workload).typed, [workload.problem, workload.small]).dims
    assert 4800 in [sizes[0] for sizes in pinned.values()]
