"""Says who reads and who may overwrite each tensor of a program."""

from collections import defaultdict
from dataclasses import replace

from ucutlass.language import ir
from ucutlass.language.layouts import RESHAPES
from ucutlass.language.names import names_in
from ucutlass.language.stages import Typed
from ucutlass.language.terms import Shape
from ucutlass.language.weights import weight_only


def without_ones(shape: Shape) -> Shape:
    return tuple(dim for dim in shape if dim != 1)


class Uses:
    """A *synonym* is a view that at most adds or drops axes of size 1. It fits a tensor of any strides.

    `readers` and `exposed` count a tensor and its synonyms as one. PyTorch or the caller gets those that are
    `exposed`. `made_at` is the place of the statement that defines a tensor.
    """

    def __init__(self, typed: Typed) -> None:
        self.typed, program = typed, typed.program
        self.originals: dict[str, str] = {}
        self.readers = defaultdict[str, set[str]](set)
        self.exposed: set[str] = set()
        self.made_at: dict[str, int] = {}
        for place, statement in enumerate(program.statements):
            read = {self.original(name) for name in names_in((statement,)) if name in typed.types}
            read -= (made := {result.name for result in statement.results})
            self.made_at |= dict.fromkeys(made, place)
            if isinstance(statement, ir.Stage):
                for name in read:
                    self.readers[name].add(statement.name)
            elif source := self._renamed(statement):
                self.originals[statement.results[0].name] = self.original(source)
            else:
                self.exposed |= read
        self.exposed |= {self.original(name.name) for name in program.returns}
        self._overwritten = weight_only(replace(program, returns=()), typed.types, typed.roots).exposed

    def _renamed(self, op: ir.TorchOp) -> str:
        """The tensor of which the op's result is a synonym, if it is one."""
        if not (self.typed.is_view(op) and op.function in (*RESHAPES, "alias", "detach")):
            return ""
        source = op.args[0]
        assert isinstance(source, ir.Name)
        before, after = self.typed.types[source.name].shape, op.results[0].type.shape
        return source.name * (without_ones(before) == without_ones(after))

    def original(self, name: str) -> str:
        return self.originals.get(name, name)

    def synonyms(self, name: str) -> list[str]:
        """The tensor itself comes first."""
        return [name, *(view for view, original in self.originals.items() if original == name)]

    def may_change(self, name: str) -> bool:
        """Whether some statement may overwrite it."""
        return self.typed.roots.get(name, name) in self._overwritten

    def is_weight(self, name: str) -> bool:
        return self.typed.roots.get(name, name) in self.typed.weights.origins
