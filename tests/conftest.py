"""What all tests share: where kernels run, and small problems to run them on."""

import gc
import itertools
import json
import os
import shlex
import signal
import sys
import textwrap
from dataclasses import replace
from functools import partialmethod
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ucutlass.compiler.targets import for_gpu
from ucutlass.driver import Properties
from ucutlass.emulator import Emulator
from ucutlass.gpus import find_gpu
from ucutlass.language import ir
from ucutlass.language.kinds.conv_geometry import Conv
from ucutlass.language.kinds.gemm_operands import Gemm
from ucutlass.runtime.toolchain import find_nvcc

HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
NO_BUILD = "builds a kernel, which make test-quick leaves out"
NVCC_CALLED = pytest.StashKey[Path]()

# The test processes and the compilers already fill the cores.
torch.set_num_threads(1)
# A test process comes to hold millions of objects, and each full collection walks through them all.
gc.set_threshold(20_000, 20, 100)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the kernel tests on the GPU, not the emulator")
    parser.addoption("--card", help="compile the kernel tests' programs for this GPU, such as a100-sxm")
    parser.addoption("--no-build", action="store_true", help="skip each test that would run nvcc")


def pytest_collection_finish():
    """A checkout that is not installed has no entry point for the back end."""
    if "ucutlass.backend" in sys.modules and not entry_points(group="torch_dynamo_backends", name="ucutlass"):
        torch._dynamo.register_backend(sys.modules["ucutlass.backend"].backend, "ucutlass")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("--gpu"):
        pytest.skip("needs a GPU: make test-gpu")
    if item.get_closest_marker("hopper") and item.config.getoption("--card"):
        pytest.skip("tests what only Hopper's kernels have")


@pytest.fixture(autouse=True, scope="session")
def no_build(pytestconfig, tmp_path_factory):
    """With --no-build, the cache is empty, and nvcc is a script that notes each call and compiles nothing.

    Child processes inherit both. The script reports that it was killed, so that no search tries again.
    """
    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("--no-build"):
            folder = tmp_path_factory.mktemp("no-build")
            called = pytestconfig.stash[NVCC_CALLED] = folder / "called"
            (nvcc := folder / "nvcc").write_text(
                f'#!/bin/sh\n[ "$1" = --version ] && exec {shlex.quote(str(find_nvcc()))} --version\n'
                f": > {shlex.quote(str(called))}; echo 'killed: {NO_BUILD}'; exit 1\n"
            )
            nvcc.chmod(0o755)
            patch.setenv("UCUTLASS_NVCC", str(nvcc))
            patch.setenv("UCUTLASS_CACHE", str(folder / "cache"))
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A test that called that script is skipped, as is one whose shared fixture called it earlier."""
    report = yield
    called = item.config.stash.get(NVCC_CALLED, None)
    if called and (called.exists() or (report.when == "setup" and NO_BUILD in report.longreprtext)):
        called.unlink(missing_ok=True)
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, NO_BUILD)
    return report


@pytest.fixture(autouse=True)
def card(request, monkeypatch):
    """With --card, a product keeps only its precision, output and algorithm, and emulators are that card."""

    def portable(statement):
        if not isinstance(statement, Gemm | Conv):
            return statement
        kept = {name: getattr(statement.options, name) for name in ("precision", "output", "algorithm")}
        return replace(statement, options=ir.Options(**kept))

    def for_card(program, gpu=None):
        if gpu not in (None, find_gpu(card)):
            return for_gpu(program, gpu)
        return for_gpu(replace(program, statements=tuple(map(portable, program.statements))), find_gpu(card))

    if card := request.config.getoption("--card"):
        monkeypatch.setattr("ucutlass.compiler.kernel.for_present_card", for_card)
        monkeypatch.setattr("ucutlass.compiler.kernel.for_gpu", for_card)
        monkeypatch.setattr(Emulator, "__init__", partialmethod(Emulator.__init__, gpu=card))
    return card


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_interrupts():
    """A shell starts a background job with Ctrl-C ignored, and its children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def one_thread_in_subprocesses(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def private_tunings(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("UCUTLASS_TUNED", str(tmp_path_factory.mktemp("tuned")))


@pytest.fixture
def device(request, monkeypatch):
    """Where a kernel test puts its tensors."""
    if request.config.getoption("--gpu"):
        assert HAS_GPU, "--gpu needs a Hopper GPU"
        return "cuda"
    monkeypatch.setenv("UCUTLASS_EMULATE", "1")
    return "cpu"


@pytest.fixture
def plug_in(monkeypatch):
    """Makes torch and the driver report a card, by default with an H100's other properties."""

    def plug_in(name, sms, **changes):
        card = Properties(name, 9, 0, sms, 1.98, 50 * 2**20, 80 * 2**30, 227 * 1024, 3.35e12)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr("ucutlass.driver.properties", lambda _: replace(card, **changes))

    return plug_in


@pytest.fixture
def write_problem(tmp_path):
    """Writes a problem from the body of its forward. By default it has x [M, K] and `self.fc`, K to N."""

    def write(
        forward,
        init="",
        inputs="torch.rand(M, K)",
        arguments="x",
        sizes=(1024, 4096, 8192),
        name="problem.py",
    ):
        def block(text):
            return textwrap.indent(textwrap.dedent(text).strip(), " " * 8)

        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            f"""import math
import torch
import torch.nn as nn
import torch.nn.functional as F

class Model(nn.Module):
    def __init__(self, in_features, out_features, scale):
        super().__init__()
        self.fc = nn.Linear(in_features, out_features)
        self.scale = scale
{block(init)}

    def forward(self, {arguments}):
{block(forward)}

M, K, N = {sizes}
SCALE = 1.5

def get_inputs():
    return [{inputs}]

def get_init_inputs():
    return [K, N, SCALE]
""",
            encoding="utf-8",
        )
        return path

    return write


class ScriptedClock:
    """Runs what it is given, and reports the next time of its script, which repeats."""

    name = "scripted"

    def __init__(self, *times_ms):
        self.times_ms = itertools.cycle(times_ms)

    def time_ms(self, run):
        run()
        return next(self.times_ms)

    def megahertz(self):
        return 1234


@pytest.fixture
def scripted_clock():
    return ScriptedClock


@pytest.fixture
def scripted_gpu(monkeypatch):
    """Makes the `gpu` check run its own code here, shrunken and emulated, with the times that it is told."""
    from agent.ladder import gpu
    from kernelbench_tasks.shrinking.shrink import shrink

    def script(*times_ms):
        def here(function, job, **_):
            return function(replace(job, problem=shrink(job.problem)), "cpu", ScriptedClock(*times_ms))

        monkeypatch.setattr(gpu, "run_in_worker", here)
        monkeypatch.setattr("kernelbench_tasks.evaluation.timing.MAX_RUNS", 2)
        monkeypatch.setattr("kernelbench_tasks.evaluation.timing.BURST", 1)
        monkeypatch.setattr("kernelbench_tasks.evaluation.timing.WARM_UP_RUNS", 1)
        monkeypatch.setattr(torch, "compile", lambda model, **_: model)
        monkeypatch.setenv("UCUTLASS_EMULATE", "1")

    return script


@pytest.fixture
def cli(capfd):
    """Runs a command in this process. Gives its `status`, `out`, `err` and, with --json, `json`."""
    from agent.cli import run

    def cli(*arguments):
        capfd.readouterr()
        status = run([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        parsed = json.loads(out) if "--json" in arguments else None
        return SimpleNamespace(status=status, out=out, err=err, json=parsed)

    return cli


@pytest.fixture
def kernelbench():
    if not os.environ.get("KERNELBENCH"):
        pytest.skip("KERNELBENCH names no checkout")
    return Path(os.environ["KERNELBENCH"])


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    """Any build fails, even of a kernel that the real cache holds."""
    monkeypatch.setenv("UCUTLASS_NVCC", str(tmp_path / "no-nvcc"))
