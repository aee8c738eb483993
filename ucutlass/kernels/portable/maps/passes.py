"""What a stage computes in each pass over a row, and what it knows in between."""

from collections.abc import Iterable
from functools import cached_property

from ucutlass.language.kinds.map import MapStage
from ucutlass.language.ops import STORES
from ucutlass.language.reductions import REDUCTIONS, STATES
from ucutlass.language.terms import Term, reachable

# A reduction's accumulator and its operands.
State = tuple[str, tuple[Term, ...]]


class Passes:
    """Passes 0 to `levels` - 1 each fold the row, and pass `levels` writes.

    If it `is_compact`, every variance takes the smaller state.
    """

    def __init__(self, stage: MapStage, is_compact: bool = False) -> None:
        self.stage, self.is_compact = stage, is_compact
        self.levels = max(stage.level.values())

    @cached_property
    def known(self) -> list[Term]:
        """The terms that have one value for a row."""
        stage = self.stage
        values = (term for term in stage.terms if term.op != "scalar" and term.op not in STORES)
        terms = (term for term in values if not stage.varies(term.shape))
        return [term for term in terms if not (stage.scan and stage.level[term])]

    @cached_property
    def written(self) -> list[Term]:
        values = (output.term for output in self.stage.outputs)
        return [term for term in values if term not in self.known and term.op != "scalar"]

    def state_of(self, term: Term) -> State:
        """A norm is only as exact as the mean that it subtracts, so its variance takes the smaller state."""
        kind = "SumF64" if term.is_f64 else REDUCTIONS[term.op].state
        is_small = kind == "Spread" and (self.is_compact or any(t.op == "rsqrt" for t in self.stage.terms))
        return "Moments" if is_small else kind, term.operands

    def states(self, level: int) -> list[State]:
        reductions = (term for term in self.stage.reductions if self.stage.level[term] == level + 1)
        return list(dict.fromkeys(map(self.state_of, reductions)))

    def state_bytes(self, level: int) -> int:
        return sum(STATES[name] for name, _ in self.states(level))

    def terms(self, level: int) -> list[Term]:
        """What the pass computes or loads for each element. Indices are the business of their subscript."""
        roots = self.written if level == self.levels else [x for _, args in self.states(level) for x in args]
        return self.behind(root.args[-1] if root.op in STORES else root for root in roots)

    def behind(self, roots: Iterable[Term]) -> list[Term]:
        """The terms for each element that these need, as far as loads and what is known of the row."""
        found = reachable(roots, lambda term: term in self.known or term.reads)
        return [term for term in found if term not in self.known]

    def reading(self, load: Term) -> list[int]:
        return [level for level in range(self.levels + 1) if load in self.terms(level)]
