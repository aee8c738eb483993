"""A scripted OpenAI-style server, so that the client and the loop are tested over real HTTP, and scripted
checks, so that the loop is tested without a compiler or a GPU.
"""

import contextlib
import copy
import functools
import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from agent.llm.client import Client
from agent.settings import Budget, Method, Settings
from ucutlass.errors import UcutlassError


class LlmServer(ThreadingHTTPServer):
    """Answers each request with the next step of its script; the last step repeats.

    A step is a reply's text, a function from the request's body to a step, or a dict. The dict's keys are
    `status`, `headers`, `delay` (seconds before answering), `trickle` (seconds of keep-alive spaces), and
    either `body` (JSON data or raw text) or the `content`, `finish_reason` and `usage` of a normal reply.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.headers = []
        self.closing = threading.Event()
        self._steps = [""]
        self._lock = threading.Lock()

    def script(self, *steps):
        self._steps = list(steps)

    def next_step(self, request, headers):
        with self._lock:
            self.requests.append(request)
            self.headers.append(headers)
            step = self._steps.pop(0) if len(self._steps) > 1 else self._steps[0]
        while callable(step):
            step = step(request)
        return step if isinstance(step, dict) else {"content": step}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        step = self.server.next_step(request, self.headers)
        body = step["body"] if "body" in step else completion(request, step)
        payload = (body if isinstance(body, str) else json.dumps(body)).encode()
        spaces = round(step.get("trickle", 0) / 0.05)
        self.server.closing.wait(step.get("delay", 0))
        # A client that has timed out is gone by now.
        with contextlib.suppress(ConnectionError):
            self.send_response(step.get("status", 200))
            headers = {"Content-Type": "application/json", "Content-Length": spaces + len(payload)}
            for name, value in (headers | step.get("headers", {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            for _ in range(spaces):
                self.wfile.write(b" ")
                self.server.closing.wait(0.05)
            self.wfile.write(payload)

    def log_message(self, format, *args):
        """Keeps the access log out of the output that tests inspect."""


def completion(request, step):
    message = {"role": "assistant", "content": step.get("content", "")}
    return {
        "id": "scripted",
        "object": "chat.completion",
        "created": 0,
        "model": request["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": step.get("finish_reason", "stop")}],
        "usage": step.get("usage", {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}),
    }


@pytest.fixture
def llm_server(monkeypatch):
    """A running `LlmServer`. Each normal reply reports 100 input and 20 output tokens."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    for variable in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(variable, "127.0.0.1")
    with LlmServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture(autouse=True)
def private_memory(monkeypatch, tmp_path):
    monkeypatch.setenv("UCUTLASS_MEMORY", str(tmp_path / "memory"))
    return tmp_path / "memory"


@functools.cache
def planned_task(name):
    from agent.planning import plan
    from agent.workload import Workload
    from kernelbench_tasks.problem import load_problem
    from kernelbench_tasks.tasks import task_path

    workload = Workload(load_problem(task_path(name)), Settings("h100-sxm"))
    return workload, plan(workload)


class Loop:
    """Runs `optimize` against the server, with the real `parse` and `legal` and scripted checks after them.

    A program with tanh in it is wrong. On the scripted GPU, a program takes the time that `times` gives for
    a piece of its text, or else 1 ms, and PyTorch takes `eager_ms`. `built` lists what was compiled.
    """

    def __init__(self, server, monkeypatch, folder):
        self.server, self.monkeypatch, self.folder = server, monkeypatch, folder
        self.times, self.eager_ms, self.built, self.notes = {}, 3.0, [], []
        self.on_compile = lambda verdict: None
        monkeypatch.setattr("agent.checks.equivalent.check", self._equivalent)
        for name in ("compile", "emulate", "gpu"):
            monkeypatch.setattr(f"agent.ladder.{name}.check", getattr(self, f"_{name}"))
        monkeypatch.setattr("agent.search.tuning.build_all", lambda sources, headers: None)
        monkeypatch.setattr("agent.runners.profiler.find_nvcc", lambda: folder / "nvcc")
        monkeypatch.setattr("agent.optimize.find_nvcc", lambda: None)
        monkeypatch.setenv("PATH", str(folder.parent / "bin"))

    @staticmethod
    def program(options="", step="gelu(it + linear.bias)"):
        """A reply with a program for the demo's task."""
        return f"```ucl\ny = gemm(x, linear.weight.T){options} >> {step}\nreturn y\n```"

    @staticmethod
    def ideas(*rows):
        keys = ("idea", "speedup", "implementation_risk", "performance_risk")
        return json.dumps([dict(zip(keys, row, strict=True)) for row in rows])

    def _equivalent(self, verdict, workload):
        if "tanh" in verdict.text:
            raise UcutlassError("the program differs from the model")
        return replace(verdict, tolerance_used=0.1)

    def _compile(self, verdict, workload):
        from ucutlass.compiler.kernel import Resources

        self.on_compile(verdict)
        self.built.append(verdict.text)
        return replace(verdict, resources=(Resources("gemm_0.cu", 168, 0, 0, False),))

    def _emulate(self, verdict, workload):
        return replace(
            verdict, model_source=f"PROGRAM = {verdict.text!r}\n", relative_error=1e-6, allclose=True
        )

    def timed(self, text, baselines):
        from kernelbench_tasks.evaluation.evaluate import FullSizeResult
        from kernelbench_tasks.evaluation.times import Measured

        ms = next((ms for piece, ms in self.times.items() if piece in text), 1.0)
        others = {name: Measured(self.eager_ms, 0.01, "scripted") for name in baselines}
        return FullSizeResult(Measured(ms, 0.01, "scripted"), others, True, 1e-6, 1234, ())

    def _gpu(self, verdict, workload, baselines=()):
        return replace(verdict, full_size=self.timed(verdict.text, baselines))

    def workload(self, task="linear_bias_gelu", gpu=True):
        shared, planned = planned_task(task)
        self.monkeypatch.setattr("agent.search.workaround.plan", lambda workload: planned)
        workload = copy.copy(shared)
        workload.hardware = replace(shared.hardware, present=gpu)
        return workload

    def run(
        self, *replies, task="linear_bias_gelu", gpu=True, client=None, resume=False, probe=False, **flags
    ):
        """`flags` are fields of Method and Budget. By default the strategy is flat, and the tuner is off."""
        from agent.optimize import optimize
        from agent.search.state import Observer

        if replies:
            self.server.script(*replies)
        flags = {"strategy": "flat", "tuner": False, "attempts": len(replies)} | flags
        method = Method(**{name: flags.pop(name) for name in list(flags) if hasattr(Method, name)})
        made = Client(
            **{"model": "m", "api_base": self.server.url, "tries": 2, "backoff_s": 0.001} | (client or {})
        )
        observer = Observer(note=self.notes.append)
        return optimize(
            self.workload(task, gpu),
            Budget(**flags),
            made,
            self.folder,
            observer,
            method,
            resume=resume,
            probe=probe,
        )

    @staticmethod
    def settle():
        """Waits for a call that a run left behind, which a real kill would have ended."""
        for thread in threading.enumerate():
            if "wait_and_log" in thread.name:
                thread.join(1)

    @property
    def log(self):
        from agent.records import read_log

        return read_log(self.folder)

    @property
    def prompts(self):
        return ["\n".join(m["content"] for m in request["messages"]) for request in self.server.requests]


@pytest.fixture
def loop(llm_server, monkeypatch, tmp_path):
    return Loop(llm_server, monkeypatch, tmp_path / "run")


# Ray reads the token once in a process, so all the clusters that a test process joins share it.
RAY_TOKEN = secrets.token_hex(32)


@pytest.fixture
def ray_cluster(stand_in, monkeypatch):
    """The address of a local cluster, whose workers run the sitecustomize.py in the folder `stand_in`."""
    settings = {
        # This makes Ray take the loopback address for every node.
        "ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "USAGE_STATS_ENABLED": "0",
        "AUTH_MODE": "token",
        "AUTH_TOKEN": RAY_TOKEN,
        # A loaded machine must not look like a dead node, nor like one that is out of memory.
        "health_check_failure_threshold": "100",
        "raylet_start_wait_time_s": "300",
        "worker_register_timeout_seconds": "300",
        "memory_monitor_refresh_ms": "0",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"RAY_{name}", value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    pytest.importorskip("ray")
    # Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        monkeypatch.setenv("RAY_TMPDIR", scratch)
        command = [sys.executable, Path(__file__).with_name("two_nodes.py")]
        environment = os.environ | {"PYTHONPATH": f"{stand_in}:{Path(__file__).parents[2]}"}
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as cluster:
            address = cluster.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address
