"""plan, check, export, doctor, and optimize without a model: their JSON, exit statuses and bad input."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from agent.ladder import emulate
from kernelbench_tasks.process.worker import run_in_worker
from kernelbench_tasks.tasks import task_path
from ucutlass.runtime.toolchain import included

TASK = task_path("linear_bias_gelu")
STORED = Path(__file__).parents[2] / "programs" / "linear_gelu_format_1.ucl"
CLEAN = TASK.read_text()
GELU = "F.gelu(self.linear(x))"


@pytest.fixture(autouse=True)
def no_gpu_and_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.chdir(tmp_path)


def write(name, content):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def assert_refused(run, status, words):
    assert (run.status, list(run.json)) == (status, ["error"])
    assert words in run.json["error"] and "hint: " in run.json["error"]
    assert run.err.count("error: " + run.json["error"]) == 1 and "Traceback" not in run.err


@pytest.mark.kernel
def test_optimize_delivers_a_verified_model_from_an_untidy_file_with_siblings_named_like_ours(cli):
    write("my models/agent.py", "from sol import activation\nprint('imported')\n")
    write("my models/sol.py", "from torch.nn.functional import gelu as activation\n")
    text = "# μ 矩阵\nimport agent\n" + CLEAN.replace(GELU, "agent.activation(self.linear(x.cuda()))")
    text += "if __name__ == '__main__':\n    raise SystemExit(1)\n"
    problem = write("my models/my problem.py", ("\ufeff" + text).replace("\n", "\r\n"))
    run = cli("optimize", problem, "--json")
    expected = {"verified": "emulator", "precision": "bf16x3", "launches": 2, "torch_ops": [], "attempts": 1}
    expected |= {"time_ms": None, "speedup": None, "tokens": {"input": 0, "output": 0}, "cost_usd": 0}
    assert run.status == 0 and {key: run.json[key] for key in expected} == expected
    # Three bf16 products at the datasheet's 989.4 TFLOP/s.
    assert run.json["sol_ms"] == pytest.approx(3 * 2 * 1024 * 8192 * 8192 / 989.4e9, rel=0.01)
    assert run.json["estimate_ms"] > run.json["sol_ms"] and run.json["stopped"]
    assert any("h100-sxm" in warning for warning in run.json["warnings"])
    folder = Path(run.json["run_dir"])
    assert Path(run.json["model_file"]) == folder / "model.py"
    assert "class ModelNew" in (folder / "model.py").read_text()
    assert (folder / "best.ucl").read_text() == run.json["program"]
    (record,) = map(json.loads, (folder / "attempts.jsonl").read_text().splitlines())
    assert (record["version"], record["verified"]) == (1, "emulator")
    assert_refused(cli("optimize", problem, "--out", folder, "--json"), 2, "already holds")


@pytest.mark.wide
@pytest.mark.kernel
@pytest.mark.parametrize(
    ("fault", "words"),
    [("import os; os.abort()", "SIGABRT"), ("import signal; signal.pause()", "did not finish")],
    ids=["crash", "hang"],
)
def test_a_crashed_or_hung_kernel_is_a_failed_attempt_and_the_run_ends_in_order(
    cli, monkeypatch, fault, words
):
    limit_s = 0.5 if "pause" in fault else 60
    monkeypatch.setattr(
        emulate, "run_in_worker", lambda *_, **__: run_in_worker(exec, fault, time_limit_s=limit_s)
    )
    run = cli("optimize", TASK, "--trials", "0", "--out", "run", "--json")
    assert (run.status, run.json["verified"], run.json["model_file"]) == (1, None, None)
    (error,) = json.loads(Path("run/attempts.jsonl").read_text())["errors"]
    assert error["stage"] == "emulate" and words in error["message"]


@pytest.mark.wide
@pytest.mark.kernel
def test_ctrl_c_keeps_the_best_result_so_far(cli, monkeypatch):
    def interrupt_once_verified(text, *_):
        if "verified" in text:
            raise KeyboardInterrupt

    monkeypatch.setattr("agent.cli.commands.tell", interrupt_once_verified)
    run = cli("optimize", TASK, "--out", "run", "--json")
    assert (run.status, run.json["verified"], run.json["stopped"]) == (0, "emulator", "interrupted")
    assert json.loads(Path("run/result.json").read_text()) == run.json and Path("run/model.py").is_file()


def test_a_problem_with_nothing_for_a_kernel_is_a_no(cli):
    run = cli("optimize", write("p.py", CLEAN.replace(GELU, "torch.cummax(x, 1)[0]")), "--json")
    assert (run.status, run.json["verified"], run.json["program"]) == (1, None, None)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "p.py: no such file"),
        (b"\x80\x00\xff", "is not text"),
        ("", "does not define Model"),
        (CLEAN + "def broken(:\n", "p.py:27: syntax error"),
        ("import absent_module\n" + CLEAN, "install absent_module"),
        (CLEAN.replace(GELU, "x if x.sum() > 0 else -x"), "p.py:18: tracing forward"),
        (CLEAN.replace(f"return {GELU}", "while True: x = x"), "did not return within"),
    ],
    ids=["missing", "binary", "no model", "syntax", "import", "untraceable", "endless"],
)
def test_a_bad_problem_gets_one_message_and_leaves_no_run_folder(cli, monkeypatch, text, words):
    if "return" in words:
        monkeypatch.setenv("UCUTLASS_TIME_LIMIT", "1")
    assert_refused(
        cli("optimize", "p.py" if text is None else write("p.py", text), "--out", "run", "--json"), 2, words
    )
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["optimise", TASK], 2, "optimise"),
        (["optimize"], 2, "PROBLEM.py"),
        (["optimize", TASK, "--trials", "many"], 2, "--trials"),
        (["optimize", TASK, "--rtol", "nan"], 2, "--rtol"),
        (["optimize", TASK, "--out", TASK], 2, "is a file"),
        (["plan", TASK, "--gpu", "h1000"], 2, "h100-sxm"),
        (["plan", TASK, "--precision", "fp8"], 2, "bf16x3"),
        (["plan", TASK, "--dtype", "int8"], 2, "bf16"),
        (["plan", TASK, "--set", "batch=2"], 2, "batch_size"),
        (["check", "absent.ucl"], 2, "absent.ucl"),
        (["check", STORED, "--until", "linking"], 2, "emulate"),
        (["check", STORED, "--until", "equivalent"], 2, "--problem"),
        (["check", STORED, "--problem", TASK, "--until", "gpu"], 3, "needs a supported GPU"),
        (["check", STORED], 3, "nvcc was not found"),
        (["optimize", TASK], 3, "nvcc was not found"),
        (["export", STORED, "--problem", TASK, "--out", TASK], 2, "--out"),
    ],
)
def test_bad_usage_is_2_and_a_lacking_machine_3(cli, no_compiler, arguments, status, words):
    assert_refused(cli(*arguments, "--json"), status, words)
    assert not Path("runs").exists()


@pytest.mark.parametrize("command", [["predict"], ["check"], ["export", "--problem", TASK, "--out", "out"]])
@pytest.mark.parametrize(
    ("name", "problem"), [("my p.py", "'my p.py'"), ("p", "p"), ("m.onnx", "PROBLEM.py")]
)
def test_a_command_that_needs_a_program_says_to_run_plan_first(cli, command, name, problem):
    run = cli(*command, write(name, CLEAN), "--json")
    assert_refused(run, 2, f"first run `ucutlass-agent plan {problem} > kernel.ucl`")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("m.onnx", None, "is an ONNX model"),
        ("m.PT", None, "is a saved checkpoint"),
        ("m.ipynb", None, "nbconvert"),
        ("m.json", None, "is JSON"),
        ("m.cu", None, "is CUDA"),
        ("m.yaml", None, "does not look like Python"),
        ("m.ucl", None, "is a μCUTLASS program"),
        ("m", b"\x7fELF\0\nimport x", "does not look like Python"),
        ("m.py", '{"cells": [], "nbformat": 4}', "is a Jupyter notebook"),
        ("m.py", "# tuned\n" + STORED.read_text(), "is a μCUTLASS program"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_in_another_format_is_named_and_never_run(cli, name, content, words):
    path = write(name, content or "open('ran', 'w')")
    assert_refused(cli("plan", path, "--json"), 2, words)
    assert_refused(cli("audit", TASK, path, "--json"), 2, "a kernel to audit must be a Python file")
    assert not Path("ran").exists()


def test_a_problem_or_a_program_is_known_by_its_content_whatever_its_suffix(cli):
    assert cli("sol", write("problem.txt", CLEAN)).status == 0
    assert cli("predict", write("program.py", STORED.read_text())).status == 0


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("x[torch.where(x[:, 0] == 1)[0]]", "shape of this result"),
        ("x[x > 0]", "shape of this result"),
        ("x if len(torch.where(x == 1)[0]) else -x", "with a mask"),
        ("x * x.argmax().item()", "no .item()"),
    ],
)
def test_a_shape_that_depends_on_values_is_not_sent_to_torch_where(cli, body, words):
    run = cli("plan", write("p.py", CLEAN.replace(GELU, body)), "--json")
    assert_refused(run, 2, words)
    assert "torch.where" not in run.json["error"].partition("hint: ")[2]


def test_a_missing_key_is_3_before_any_work(cli, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    assert_refused(cli("optimize", TASK, "--model", "openai/gpt-4o", "--json"), 3, "OPENAI_API_KEY")
    assert not Path("runs").exists()


def test_what_plan_prints_can_be_checked_and_exported_without_a_compiler(cli, no_compiler):
    program = write("plan.ucl", cli("plan", TASK).out)
    checked = cli("check", program, "--problem", TASK, "--until", "equivalent", "--json")
    assert (checked.status, checked.json["ok"], checked.json["reached"]) == (0, True, "equivalent")
    assert checked.json["errors"] == []
    assert cli("export", program, "--problem", TASK, "--out", "out").status == 0
    files = {path.name: path.read_text() for path in Path("out/kernels").iterdir()}
    sources = [text for name, text in files.items() if name.endswith(".cu")]
    sources += included("".join(sources), files).values()
    assert files["sm90_gemm.cuh"] in sources
    held = runpy.run_path("out/model.py")
    assert set(sources) == {*held["_ucutlass_sources"].values(), *held["_ucutlass_headers"].values()}


@pytest.mark.parametrize(
    ("flags", "launches", "words"),
    [
        ([], 2, "with_precision(bf16x3)"),
        (["--rtol", "1e-2", "--atol", "1e-2"], 1, "with_precision(tf32)"),
        (["--dtype", "bf16", "--set", "batch_size=32"], 1, "x: bf16[M=32,"),
    ],
)
def test_plan_follows_the_workload(cli, flags, launches, words):
    run = cli("plan", TASK, "--json", *flags)
    assert (run.status, run.json["launches"], run.json["torch_ops"]) == (0, launches, [])
    assert words in run.json["program"]


@pytest.mark.parametrize(("flags", "sol_ms"), [([], 0.4167), (["--rtol", "1e-2", "--atol", "1e-2"], 0.2778)])
def test_plan_gives_its_gap_to_the_bound_that_the_tolerance_allows(cli, flags, sol_ms):
    planned = cli("plan", TASK, "--json", *flags).json
    predicted = cli("predict", write("p.ucl", planned["program"]), "--json").json
    assert planned["sol_ms"] == pytest.approx(sol_ms, rel=1e-3)
    assert planned["gap"] == pytest.approx(predicted["estimate_ms"] / sol_ms, rel=1e-3)
    assert all(planned[key] == predicted[key] for key in ("estimate_ms", "dram_bytes"))
    said = cli("plan", TASK, *flags).err
    assert f"{planned['gap']:.2f}x the bound" in said and "y (gemm) holds 100% of the gap" in said


def test_plan_lists_what_is_left_to_pytorch(cli):
    (fallback_op,) = cli("plan", write("p.py", CLEAN.replace(GELU, f"{GELU}.cummax(1)[0]")), "--json").json[
        "torch_ops"
    ]
    assert "cummax" in fallback_op


def test_a_wrong_program_is_not_exported(cli):
    program = write("p.ucl", STORED.read_text().replace("gelu", "relu"))
    run = cli("export", program, "--problem", TASK, "--out", "out", "--json")
    assert (run.status, run.json["model_file"], run.json["errors"][0]["stage"]) == (1, None, "equivalent")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "encode", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["lf", "windows"]
)
def test_check_locates_a_broken_rule(cli, encode):
    program = write("p.ucl", encode(STORED.read_text().replace("with_stages(4)", "with_stages(9)")))
    run = cli("check", program, "--json")
    assert (run.status, run.json["ok"], run.json["reached"]) == (1, False, "parse")
    (error,) = run.json["errors"]
    assert (error["stage"], error["line"], error["column"]) == ("legal", 8, 7)
    assert "shared memory" in error["message"] and "4" in error["hint"]
    assert "p.ucl:8:7: " in cli("check", program).out


@pytest.mark.parametrize(
    "text",
    [
        "",
        STORED.read_text() + "# padding\n" * 10**5,
        STORED.read_text().replace("gelu(it)", "(" * 5000 + "it" + ")" * 5000),
    ],
    ids=["empty", "long", "deep"],
)
def test_an_empty_or_oversized_program_fails_at_parse(cli, text):
    run = cli("check", write("p.ucl", text), "--json")
    assert (run.status, run.json["reached"], run.json["errors"][0]["stage"]) == (1, None, "parse")


@pytest.mark.wide
@pytest.mark.kernel
def test_check_without_a_problem_runs_the_kernel_and_says_what_it_left_out(cli):
    run = cli("check", STORED, "--json")
    assert (run.status, run.json["reached"]) == (0, "emulate") and "no problem" in run.json["warnings"][0]


def test_check_until_legal_does_not_import_torch():
    code = "import sys, agent.cli; sys.exit(agent.cli.run(sys.argv[1:]) or 'torch' in sys.modules)"
    run = subprocess.run(
        [sys.executable, "-c", code, "check", STORED, "--until", "legal"], capture_output=True
    )
    assert (run.returncode, run.stdout) == (0, b"ok: reached legal\n")


def test_a_files_name_cannot_steer_the_terminal(cli):
    assert "[red]?[2J.ucl" in cli("check", "[red]\x1b[2J.ucl").err


def test_doctor_is_content_without_a_gpu_and_names_keys_without_showing_them(cli, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "planted")
    run = cli("doctor", "--json")
    assert (run.status, run.json["ok"]) == (0, True) and "SOME_API_KEY" in run.out
    assert [check["name"] for check in run.json["checks"] if not check["ok"]] == ["gpu"]
    assert "planted" not in run.out + run.err


@pytest.mark.parametrize("name", ["nvcc", "cutlass", "cache"])
def test_doctor_says_what_is_missing_and_how_to_get_it(cli, monkeypatch, name):
    monkeypatch.setenv(f"UCUTLASS_{name.upper()}", str(TASK / "below a file"))
    run = cli("doctor", "--json")
    (missing,) = [check for check in run.json["checks"] if check["required"] and not check["ok"]]
    assert (run.status, missing["name"]) == (3, name) and missing["hint"]
    assert f"MISSING {name}" in cli("doctor").out
