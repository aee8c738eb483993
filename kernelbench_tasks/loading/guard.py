"""Runs a user's code: its failures become located messages, its output goes to stderr, and it must return."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import FrameType
from typing import NoReturn

from ucutlass.errors import InputError, UcutlassError

_TICK_S = 0.1
# A library's call that is under way at the limit gets this many ticks to return.
_PATIENT_TICKS = 5
# Tracing one LSTM call can take torch a minute. Such time is not the user's, but must end too.
_LIBRARY_WEIGHT = 0.1
_LIBRARIES = ("torch", "importlib", "kernelbench_tasks")


class _OutOfTime(BaseException):
    """Not an Exception, so that a user's `except Exception` lets it through."""


def _interrupt(*_: object) -> NoReturn:
    """A trace function. Python ends the tracing when it raises."""
    raise _OutOfTime


def _is_users(filename: str, path: Path) -> bool:
    if filename == str(path):
        return True
    ours = filename.startswith(str(Path(__file__).parents[1])) or "site-packages" in filename
    return not ours and filename.startswith(f"{path.parent}{os.sep}")


class _Clock:
    """A SIGALRM handler that adds up the time spent, and interrupts once it passes the limit."""

    def __init__(self, path: Path, limit_s: float) -> None:
        self.path = path
        self.left_s, self.patience = limit_s, _PATIENT_TICKS
        self.last_tick = time.monotonic()
        self.last_callee: FrameType | None = None

    def __call__(self, _signal: int, frame: FrameType | None) -> None:
        callee = None
        while frame is not None and not _is_users(frame.f_code.co_filename, self.path):
            callee, frame = frame, frame.f_back
        library = "" if callee is None else callee.f_globals.get("__name__", "")
        in_one_call = callee is self.last_callee and library.startswith(_LIBRARIES)
        now = time.monotonic()
        self.left_s -= (now - self.last_tick) * (_LIBRARY_WEIGHT if frame is None or in_one_call else 1)
        self.last_tick, self.last_callee = now, callee
        if self.left_s > 0 or (callee is not None and library in (__name__, "contextlib")):
            return
        if frame is None or callee is None or self.patience <= 0:
            raise _OutOfTime
        # An error amid torch's bookkeeping can break its dispatcher, so the user's next line raises it.
        self.patience -= 1
        frame.f_trace = _interrupt
        sys.settrace(lambda *_: None)


@contextmanager
def _time_limit(path: Path, limit_s: float) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or isinstance(signal.getsignal(signal.SIGALRM), _Clock):
        yield
        return
    started = time.monotonic()
    handler = signal.signal(signal.SIGALRM, _Clock(path, limit_s))
    delay, interval = signal.setitimer(signal.ITIMER_REAL, _TICK_S, _TICK_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        if delay:
            signal.setitimer(signal.ITIMER_REAL, max(delay - (time.monotonic() - started), 1e-3), interval)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Covers the descriptor as well as `sys.stdout`, for child processes and C libraries."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _locate(error: BaseException, path: Path) -> tuple[str, str]:
    """The innermost `file:line` of the user's code that an error came through, and that line's text."""
    if isinstance(error, SyntaxError) and error.filename and _is_users(error.filename, path):
        return f"{error.filename}:{error.lineno}", ""
    frames = traceback.extract_tb(error.__traceback__)
    # Whoever called us may live beside the problem too; their frame comes first and is not the culprit.
    for frame in reversed(frames[2:]):
        if _is_users(frame.filename, path):
            return f"{frame.filename}:{frame.lineno}", frame.line or ""
    cause = error.__cause__ or error.__context__
    return _locate(cause, path) if cause else (str(path), "")


def caused_by(error: BaseException | None, kind: type[BaseException]) -> bool:
    """Whether the error is of that kind, or was raised while one was being handled."""
    while error and not isinstance(error, kind):
        error = error.__cause__ or error.__context__
    return error is not None


def _explain(error: BaseException, limit_s: float) -> tuple[str, str]:
    # If torch is interrupted in its own bookkeeping, its clean-up raises an error of its own.
    if caused_by(error, _OutOfTime):
        hint = "look for an endless loop; if it is only slow, set UCUTLASS_TIME_LIMIT to more seconds"
        return f"did not return within {limit_s:g} s", hint
    if isinstance(error, SystemExit):
        return f"called sys.exit({error.code!r})", 'move script code under `if __name__ == "__main__":`'
    summary = str(error).strip().partition("\n")[0][:300]
    what = f"failed with {type(error).__name__}: {summary}".removesuffix(": ")
    if isinstance(error, ModuleNotFoundError):
        return what, f"install {error.name}, or put it beside the problem file"
    return what, ""


@contextmanager
def guard(path: Path, doing: str, limit_s: float, hint: str = "") -> Iterator[None]:
    """Turns whatever goes wrong inside into an InputError. The time limit needs the main thread."""
    try:
        with _stdout_to_stderr(), _time_limit(path, limit_s):
            yield
    except (UcutlassError, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        place, line = _locate(error, path)
        what, own_hint = _explain(error, limit_s)
        message = f"{place}: {doing} {what}" + (f"\n    {line}" if line else "")
        raise InputError(message, own_hint or hint or "the file must run in plain PyTorch first") from error
