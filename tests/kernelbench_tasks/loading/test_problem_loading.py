import pickle
import signal
import sys
from dataclasses import replace

import pytest
import torch

from kernelbench_tasks.problem import load_problem, named_inputs, parse_overrides, user_code
from kernelbench_tasks.trace import trace
from ucutlass.errors import InputError

CLEAN = """\
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc = nn.Linear(width, 3)

    def forward(self, x):
        return self.fc(x)

rows, width = 2, 4
hidden = width * 2

def get_inputs():
    return [torch.rand(rows, hidden)]

def get_init_inputs():
    return [hidden]
"""
SPIN = "while True:\n{0}    try: sum(range(99))\n{0}    except Exception: pass"


def write(folder, text=CLEAN, name="problem.py"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def output(problem):
    return problem.model()(*problem.inputs())


def ops(problem):
    return [str(node.target) for node in trace(problem).graph.nodes if node.op == "call_function"]


def test_the_seed_is_set_just_before_the_constructor(tmp_path):
    problem = load_problem(
        write(tmp_path, CLEAN.replace("return [hidden]", "torch.rand(9); return [hidden]"))
    )
    torch.manual_seed(7)
    expected = torch.nn.Linear(8, 3).weight
    assert torch.equal(problem.model(seed=7).fc.weight, expected)
    assert torch.equal(problem.model(seed=7, cls=lambda width: torch.nn.Linear(width, 3)).weight, expected)


def test_dtype_casts_floats_alone_and_evaluation_reaches_the_model(tmp_path):
    text = CLEAN.replace("(self, x)", "(self, x, ids)").replace("hidden)]", "hidden), torch.arange(3)]")
    problem = load_problem(write(tmp_path, text), dtype="bf16", evaluation=True)
    model = problem.model()
    dtypes = {name: tensor.dtype for name, tensor in named_inputs(model, problem.inputs()).items()}
    assert dtypes == {"x": torch.bfloat16, "ids": torch.int64}
    assert model.fc.weight.dtype == torch.bfloat16
    assert not model.training


def test_an_override_replaces_one_name_of_a_tuple_and_derived_constants_follow(tmp_path):
    problem = load_problem(write(tmp_path), overrides=parse_overrides(["width = 5"]))
    assert problem.inputs()[0].shape == (2, 10)
    assert problem.init_inputs() == [10]


def test_an_unknown_override_lists_the_constants(tmp_path):
    with pytest.raises(InputError, match="rows, width, hidden"):
        load_problem(write(tmp_path), overrides={"depth": 1})


@pytest.mark.parametrize("setting", ["rows", "=3", "rows=", "rows=big", "a b=1"])
def test_a_malformed_setting_is_refused(setting):
    with pytest.raises(InputError, match="--set"):
        parse_overrides([setting])


def test_the_digest_survives_pickling_and_follows_settings_and_siblings(tmp_path):
    write(tmp_path, "a = 1", "side.py")
    path = write(tmp_path, "import side\n" + CLEAN)
    problem = load_problem(path)
    assert pickle.loads(pickle.dumps(problem)).digest == problem.digest
    others = [
        load_problem(path, **s) for s in ({"dtype": "fp16"}, {"evaluation": True}, {"overrides": {"rows": 3}})
    ]
    write(tmp_path, "a = 2", "side.py")
    assert len({p.digest for p in [problem, *others, load_problem(path)]}) == 5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"\x89PNG\r\n\x1a\n\x00", "is not text"),
        ("x = 1\ndef f(:\n", r"problem.py:2: syntax error"),
        ("x = 1\nimport no_such_thing\n", r"(?s)problem.py:2: .*install no_such_thing"),
        ("", "does not define Model"),
        (CLEAN.replace("def get_inputs", "def inputs"), "does not define get_inputs"),
        (CLEAN.replace("def forward", "def run"), "no forward"),
        (CLEAN.replace("return [hidden]", "return hidden"), "returned int"),
        (CLEAN.replace("(self, x)", "(self, x, y)"), "missing a required argument: 'y'"),
        (CLEAN.replace("nn.Linear(width, 3)", "1 / 0"), r"problem.py:7: Model's constructor .*ZeroDivision"),
        ("import sys\nsys.exit(0)\n", r"problem.py:2: .*sys.exit\(0\)"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "binary",
)
def test_a_bad_file_is_refused_with_its_line_and_a_hint(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as refusal:
        load_problem(write(tmp_path, text))
    assert refusal.value.hint


def test_a_missing_file_and_a_directory_are_refused(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        load_problem(tmp_path / "absent.py")
    with pytest.raises(InputError, match="is a directory"):
        load_problem(tmp_path)


@pytest.mark.parametrize(
    ("line", "indent"),
    [("hidden = width * 2", 0), ("super().__init__()", 8), ("return [torch.rand(rows, hidden)]", 4)],
)
def test_endless_code_is_stopped_even_if_it_catches_exceptions(tmp_path, monkeypatch, line, indent):
    monkeypatch.setenv("UCUTLASS_TIME_LIMIT", "0.3")
    handler = signal.getsignal(signal.SIGALRM)
    with pytest.raises(InputError, match=r"problem.py:\d+: .* did not return within 0.3 s"):
        load_problem(write(tmp_path, CLEAN.replace(line, SPIN.format(" " * indent))))
    assert signal.getsignal(signal.SIGALRM) == handler


def test_an_endless_forward_is_stopped_when_traced_and_when_run(tmp_path):
    trace(load_problem(write(tmp_path)))
    text = CLEAN.replace("return self.fc(x)", "while True: x = x + 1")
    problem = load_problem(write(tmp_path, text), time_limit_s=0.5)
    with pytest.raises(InputError, match="did not return"):
        trace(problem)
    with pytest.raises(InputError, match=r"problem.py:10: forward did not"), user_code(problem, "forward"):
        output(problem)


def test_what_the_file_prints_goes_to_stderr(tmp_path, capfd):
    load_problem(write(tmp_path, "import os\nprint('one')\nos.write(1, b'two')\n" + CLEAN))
    captured = capfd.readouterr()
    assert captured.out == ""
    assert "one" in captured.err and "two" in captured.err


VARIANTS = {
    "bom and crlf": b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
    "coding line": b"# coding: latin-1\n# caf\xe9\n" + CLEAN.encode(),
    "non-ascii": "# 矩阵 μ\n" + CLEAN,
    "main block": CLEAN + "if __name__ == '__main__':\n    raise SystemExit(1)\n",
    "dataclass": "from __future__ import annotations\nimport dataclasses\n"
    "@dataclasses.dataclass\nclass Config:\n    size: int = 3\n" + CLEAN,
    "cuda calls": CLEAN.replace("3)", "3).cuda()").replace("fc(x)", "fc(x.to('cuda'))"),
    "cuda keyword": CLEAN.replace("rows, hidden)", "rows, hidden, device=torch.device('cuda:0'))"),
    "item in constructor": CLEAN.replace("(width, 3)", "(width, int(torch.linspace(0, 3, 2)[1].item()))"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_untidy_file_works_like_a_clean_one(tmp_path, variant):
    problem = load_problem(write(tmp_path / "a folder", VARIANTS[variant], "my problem.py"))
    assert torch.equal(output(problem), output(load_problem(write(tmp_path))))
    assert ops(problem) == ["aten.linear.default"]


def test_the_meta_device_allocates_nothing(tmp_path):
    text = CLEAN + "table = torch.rand(10**7, 10**7, device='cpu')\n"
    problem = load_problem(write(tmp_path, text), overrides={"rows": 10**9, "width": 10**6})
    assert problem.inputs("meta")[0].shape == (10**9, 2 * 10**6)


def test_siblings_are_private_to_their_problem_and_leave_no_litter(tmp_path):
    text = "from sol import gain\n" + CLEAN.replace(
        "return self.fc(x)", "import agent.parts\n        return x * 0 + gain + agent.parts.offset"
    )
    ours = sys.modules.get("agent"), sys.modules.get("sol")
    problems = []
    for number in (1, 2):
        folder = tmp_path / str(number)
        write(folder, f"gain = {number}", "sol.py")
        write(folder, f"base = {number}0", "agent/__init__.py")
        write(folder, "from . import base as offset", "agent/parts.py")
        problems.append(load_problem(write(folder, text)))
    models = [problem.model() for problem in problems]
    assert [model(torch.ones(1)).item() for model in models] == [11, 22]
    assert (sys.modules.get("agent"), sys.modules.get("sol")) == ours
    assert not list(tmp_path.rglob("__pycache__"))


@pytest.mark.parametrize(
    "body",
    ["x if x.sum() > 0 else -x", "x[: x.argmax().item()]", "torch.from_numpy(x.numpy() * 2)", "x[x > 0]"],
)
def test_a_forward_that_reads_values_is_refused_at_its_line(tmp_path, capfd, body):
    problem = load_problem(write(tmp_path, CLEAN.replace("self.fc(x)", body)))
    with pytest.raises(InputError, match=r"problem.py:10: "):
        trace(problem)
    assert capfd.readouterr() == ("", "")


def test_a_scalar_tensor_keeps_its_value_in_the_trace(tmp_path):
    text = CLEAN.replace("self.fc(x)", "torch.min(x, torch.tensor(0.25, device=x.device))")
    (literal,) = (n for n in trace(load_problem(write(tmp_path, text))).graph.nodes if "full" in n.name)
    assert literal.args[1] == 0.25


def test_forward_may_make_tensors_on_the_default_device(tmp_path):
    problem = load_problem(write(tmp_path, CLEAN.replace("self.fc(x)", "x + torch.ones(hidden)")))
    assert ops(problem) == ["aten.ones.default", "aten.add.Tensor"]


def test_a_trace_is_cached_by_source_and_settings(tmp_path):
    path = write(tmp_path)
    assert trace(load_problem(path)) is trace(load_problem(path))
    assert trace(load_problem(path)) is not trace(load_problem(path, dtype="fp16"))


def test_draws_from_numpy_and_random_come_out_alike_each_time(write_problem):
    inputs = "torch.tensor(__import__('numpy').random.rand(M, K) + __import__('random').random())"
    problem = load_problem(write_problem("return x", inputs=inputs, sizes=(2, 3, 4)))
    assert torch.equal(problem.inputs()[0], problem.inputs()[0])


def test_a_files_defaults_for_torch_do_not_reach_the_rest_of_the_process(write_problem):
    path = write_problem("return self.fc(x)", sizes=(2, 3, 4))
    path.write_text(
        path.read_text() + "torch.set_default_device('cuda')\ntorch.set_default_dtype(torch.half)\n"
    )
    assert load_problem(path).model("meta").fc.weight.dtype == torch.half
    assert (torch.ones(1).dtype, torch.ones(1).device.type) == (torch.float32, "cpu")


def test_a_forward_under_no_grad_is_traced_like_any_other(write_problem):
    path = write_problem("return self.fc(x).relu()")
    plain = [node.target for node in trace(load_problem(path)).graph.nodes]
    path.write_text(path.read_text().replace("    def forward", "    @torch.no_grad()\n    def forward"))
    assert [node.target for node in trace(load_problem(path)).graph.nodes] == plain


def test_a_time_limit_is_reported_even_if_the_clean_up_after_it_fails(write_problem):
    problem = replace(load_problem(write_problem("return x")), time_limit_s=0.02)
    with pytest.raises(InputError, match="did not return"), user_code(problem, "forward"):
        try:
            while True:
                pass
        finally:
            raise AssertionError("the clean-up failed")
