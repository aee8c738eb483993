"""A problem in KernelBench's format: a file with `Model`, `get_inputs` and `get_init_inputs`."""

import ast
import hashlib
import inspect
import linecache
import os
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_flatten_with_path, tree_map_only

from kernelbench_tasks.loading import formats, source
from kernelbench_tasks.loading.guard import guard
from kernelbench_tasks.loading.meta import drawn_floats, inputs_that_read, without_storage
from kernelbench_tasks.loading.siblings import Modules, sibling_texts
from ucutlass.errors import InputError

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
SEED = 42
TIME_LIMIT_S = 30.0

Device = str | torch.device


def _seed(seed: int) -> None:
    """Seeds every generator, since both sides of a comparison run the file and must draw the same values."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@dataclass(frozen=True)
class Problem:
    """A problem file and its settings, as plain data. Each method runs the file afresh."""

    path: Path
    name: str
    source: str = field(repr=False)
    dtype: str | None = None
    evaluation: bool = False
    overrides: Mapping[str, object] = field(default_factory=dict, hash=False)
    time_limit_s: float = field(default=TIME_LIMIT_S, compare=False)
    siblings_digest: str = field(default="", repr=False)
    # Set by shrinking: (index among the file's integer constants, new value).
    sizes: tuple[tuple[int, int], ...] = ()
    # Whether `get_inputs` reads the values of its own tensors.
    reads_inputs: bool = field(default=False, repr=False)
    # Whether integer and boolean inputs are cast to floats, as by KernelBench's harness.
    float_inputs: bool = field(default=False, repr=False)
    # For a definition: which of its workloads this is, and that workload's rtol and atol.
    workload: int | None = None
    tolerance: tuple[float, float] | None = None
    # Identifies the source and the settings, wherever the file lies. It tells the overrides 2 and 2.0 apart.
    digest: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        rare = filter(None, ("float inputs" * self.float_inputs, self.tolerance))
        settings = (self.dtype, self.evaluation, sorted(self.overrides.items()), self.sizes, *rare)
        text = repr((self.source, self.siblings_digest, settings))
        object.__setattr__(self, "digest", hashlib.sha256(text.encode()).hexdigest()[:16])

    def tree(self) -> ast.Module:
        """A new syntax tree of the file, with overrides and shrunken sizes in place."""
        tree = source.parse(self.source, self.path)
        source.override(tree, self.overrides, self.path)
        source.resize(tree, dict(self.sizes))
        return tree

    def init_inputs(self, device: Device = "cpu", seed: int = SEED) -> list[Any]:
        """The constructor's arguments."""
        with self._running(device) as module:
            return self._call(module, "get_init_inputs", seed)

    def model(
        self,
        device: Device = "cpu",
        seed: int = SEED,
        cls: type | None = None,
        arguments: Sequence[Any] | None = None,
    ) -> nn.Module:
        """`Model` or `cls`, by default with the file's arguments. It is built on the CPU, then moved."""
        with self._running(device) as module:
            if arguments is None:
                arguments = self._call(module, "get_init_inputs", seed)
            cls = cls or module.Model
            with user_code(self, f"{cls.__name__}'s constructor"):
                _seed(seed)
                model = cls(*arguments)
        with user_code(self, f"moving {cls.__name__} to {device}"):
            self._place(model, device)
            if self.evaluation:
                model.eval()
        return model

    def inputs(self, device: Device = "cpu", seed: int = SEED) -> list[Any]:
        """The arguments of `forward`. A GPU draws its own where it can: a CPU takes 2 s for each GiB."""
        kind = torch.device(device).type
        if kind == "meta" and self.reads_inputs:
            kept = _inputs_that_read(self, seed)
            return tree_map_only(torch.Tensor, lambda tensor: self._input(tensor.detach(), device), kept)
        with self._running(device) as module:
            values = None
            # What is read may decide a size or an argument, which must be those of the trace.
            if kind == "cuda" and not self.reads_inputs:
                with suppress(InputError), torch.device(device):
                    values = self._call(module, "get_inputs", seed)
            if values is None:
                values = self._call(module, "get_inputs", seed)
        return tree_map_only(torch.Tensor, lambda tensor: self._input(tensor, device), values)

    @contextmanager
    def _running(self, device: Device) -> Iterator[ModuleType]:
        kind = torch.device(device).type
        if self.workload is not None:
            # An error quotes the line of the reference, and not that of the JSON around it.
            linecache.cache[str(self.path)] = (0, None, self.source.splitlines(True), str(self.path))
        modules = Modules(self.path, f"_problem_{self.digest}", None if kind == "cuda" else kind)
        with ExitStack() as stack, without_storage() if kind == "meta" else nullcontext():
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            with user_code(self, "importing the file"):
                # Module-level draws must come out alike in every execution.
                _seed(SEED)
                module = modules.execute("__problem__", self.path, self.tree())
            self._check_format(module)
            yield module

    def _check_format(self, module: ModuleType) -> None:
        for name in ("Model", "get_inputs", "get_init_inputs"):
            if not callable(getattr(module, name, None)):
                raise InputError(f"{self.path} does not define {name}", source.FORMAT_HINT)
        if not (isinstance(module.Model, type) and issubclass(module.Model, nn.Module)):
            raise InputError(f"{self.path}: Model is not a subclass of torch.nn.Module", source.FORMAT_HINT)
        if module.Model.forward is nn.Module.forward:
            raise InputError(f"{self.path}: Model has no forward method", "define forward(self, ...)")

    def _call(self, module: ModuleType, name: str, seed: int) -> list[Any]:
        with user_code(self, f"{name}()"):
            _seed(seed)
            values = getattr(module, name)()
        if not isinstance(values, list | tuple):
            raise InputError(
                f"{self.path}: {name}() returned {type(values).__name__}, not a list",
                "return a list of arguments, such as [x] or []",
            )
        return list(values)

    def _cast(self, tensor: torch.Tensor, device: Device) -> torch.Tensor:
        dtype = DTYPES[self.dtype] if self.dtype and tensor.is_floating_point() else tensor.dtype
        return tensor.to(device=device, dtype=dtype)

    def _input(self, tensor: torch.Tensor, device: Device) -> torch.Tensor:
        is_cast = self.float_inputs and not (tensor.is_floating_point() or tensor.is_complex())
        return self._cast(tensor.float() if is_cast else tensor, device)

    def _place(self, model: nn.Module, device: Device) -> None:
        # Unlike Module.to, this leaves complex tensors alone.
        model._apply(lambda tensor: self._cast(tensor, device))
        for module in model.modules():
            for name, value in list(vars(module).items()):
                # A 0-d CPU tensor mixes with any device, and so keeps its value in a trace.
                if isinstance(value, torch.Tensor) and value.dim():
                    setattr(module, name, self._cast(value, device))


def _draw(problem: Problem, seed: int, device: str, mode: AbstractContextManager[Any]) -> list[Any]:
    with problem._running(device) as module, mode:
        return problem._call(module, "get_inputs", seed)


@lru_cache(maxsize=64)
def _inputs_that_read(problem: Problem, seed: int) -> list[Any]:
    draw = partial(_draw, problem, seed)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), inputs_that_read(draw))


def user_code(problem: Problem, doing: str, hint: str = "") -> AbstractContextManager[None]:
    """Guards a call into the problem's code. `doing` is the subject of the message, such as "forward"."""
    return guard(problem.path, doing, problem.time_limit_s, hint)


def named_inputs(model: nn.Module, inputs: Iterable[Any]) -> dict[str, torch.Tensor]:
    """The input tensors by `forward`'s argument names. Those inside a list or `*args` are `name_0`, ..."""
    arguments = inspect.signature(model.forward).bind(*inputs).arguments
    return {
        "_".join(str(getattr(step, "key", getattr(step, "idx", step))) for step in path): leaf
        for path, leaf in tree_flatten_with_path(dict(arguments))[0]
        if isinstance(leaf, torch.Tensor)
    }


def parse_overrides(settings: Iterable[str]) -> dict[str, object]:
    """Parses the values of `--set`, each NAME=VALUE with a Python literal."""
    overrides: dict[str, object] = {}
    for setting in settings:
        name, equals, text = (part.strip() for part in setting.partition("="))
        if not (equals and name.isidentifier()):
            raise InputError(f"--set {setting!r} is not NAME=VALUE", "for example: --set batch_size=32")
        try:
            overrides[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise InputError(
                f"--set {name}: {text!r} is not a Python literal",
                "write a number, a tuple or a quoted string: 32, 0.5, (3, 3), \"'tanh'\"",
            ) from None
    return overrides


def _default_time_limit() -> float:
    text = os.environ.get("UCUTLASS_TIME_LIMIT") or str(TIME_LIMIT_S)
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0
    if not seconds > 0:
        raise InputError(f"UCUTLASS_TIME_LIMIT is {text!r}", "set it to a positive number of seconds")
    return seconds


def _of_file(path: Path, workload: int | None) -> Problem:
    if workload is not None:
        raise InputError(f"{path} is no {formats.DEFINITION}, and has no workloads", "leave out --workload")
    formats.require_python(path, "a problem")
    text = source.read_source(path)
    siblings = sorted(sibling_texts(path, source.parse(text, path)).items())
    return Problem(path, path.stem, text, siblings_digest=hashlib.sha256(repr(siblings).encode()).hexdigest())


def _of_definition(path: Path, workload: int, drawn: Sequence[int] = ()) -> Problem:
    # Only these need pydantic.
    from kernelbench_tasks.loading import definition_source, definitions

    definition, cases = definitions.read_definition(path), definitions.read_cases(path)
    if not 0 <= workload < len(cases):
        raise InputError(f"{path} has no workload {workload}", f"give --workload 0 to {len(cases) - 1}")
    text = definition_source.problem_source(definition, cases[workload], path, drawn)
    allowed = cases[workload].tolerance or definitions.Tolerance()
    name = re.sub(r"[^\w.-]+", "_", definition.name)[:100].strip(".") or path.parent.name
    return Problem(path, name, text, workload=workload, tolerance=(allowed.max_rtol, allowed.max_atol))


def load_problem(
    path: str | Path,
    *,
    dtype: str | None = None,
    evaluation: bool = False,
    overrides: Mapping[str, object] = MappingProxyType({}),
    time_limit_s: float | None = None,
    workload: int | None = None,
) -> Problem:
    """Reads a problem, and builds its model and inputs on the meta device to prove that it can be used.

    `path` is a Python file, or a definition or its folder. `workload` counts a definition's workloads from 0.
    """
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"unknown dtype {dtype!r}", f"use one of {', '.join(DTYPES)}")
    path = Path(path).absolute()
    definition = formats.definition_at(path)
    problem = replace(
        _of_definition(definition, workload or 0) if definition else _of_file(path, workload),
        dtype=dtype,
        evaluation=evaluation,
        overrides=dict(overrides),
        time_limit_s=_default_time_limit() if time_limit_s is None else time_limit_s,
    )
    model = problem.model("meta")
    try:
        inputs = problem.inputs("meta")
    except InputError as error:
        # torch has no one class for reading a meta tensor's values, but each message names the device.
        if "meta" not in str(error.__cause__).lower():
            raise
        problem = replace(problem, reads_inputs=True)
        if definition and (drawn := drawn_floats(partial(_draw, problem, SEED))):
            problem = replace(problem, source=_of_definition(definition, workload or 0, drawn).source)
        inputs = problem.inputs("meta")
    with user_code(problem, "matching get_inputs() to forward", "return one value for each of its arguments"):
        named_inputs(model, inputs)
    return problem
