"""Finds out whether a trace depends on `random` or `np.random`, whose numbers it would hold as constants."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch.export import ExportedProgram

# Both are Mersenne twisters. With its words all like one of these, a twister draws nearly 0, or nearly 1.
_EXTREME_WORDS = (0, 0x12DD9BB3)
_WORDS, _STIRRING = 624, 24


def _states() -> list[tuple[list[int], int]]:
    *words, place = random.getstate()[1]
    legacy: Any = np.random.get_state()
    return [(words, place), (legacy[1].tolist(), legacy[2])]


@contextmanager
def _drawing(word: int) -> Iterator[None]:
    """The last words are others, so that a draw that rejects extreme values ends."""
    before, legacy = random.getstate(), np.random.get_state()
    words = [word] * (_WORDS - _STIRRING) + [*random.Random(0).getstate()[1][:_STIRRING]]
    random.setstate((before[0], (*words, 0), None))
    np.random.set_state(("MT19937", np.array(words, np.uint32), 0, 0, 0.0))
    try:
        yield
    finally:
        random.setstate(before)
        np.random.set_state(legacy)


def _described(program: ExportedProgram) -> str:
    constants: Any = program.constants.values()
    return f"{program.graph}{[each.tolist() for each in constants if not each.is_meta]}"


def if_repeatable(export: Callable[[], ExportedProgram]) -> ExportedProgram | None:
    """The trace, or None if other draws give another. A draw may be unused, or be seeded by `forward`."""
    before, program = _states(), export()
    for word in _EXTREME_WORDS if _states() != before else ():
        with _drawing(word):
            if _described(export()) != _described(program):
                return None
    return program
