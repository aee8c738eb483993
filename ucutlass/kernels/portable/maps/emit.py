"""Writes the instantiation of a map stage. The logic is in map.cuh and pool.cuh."""

import textwrap
from collections.abc import Iterable, Sequence

from ucutlass.codegen.scalar_function import ELEMENTS, Scalars, Writer, cuda_type, fill, flag
from ucutlass.codegen.source import TranslationUnit
from ucutlass.codegen.subscripts import checked_indices
from ucutlass.kernels.portable.maps.arrangement import Access, lead_of
from ucutlass.kernels.portable.maps.config import ScheduledMap
from ucutlass.language import ir
from ucutlass.language.ops import STORE_SUM
from ucutlass.language.reductions import REDUCTIONS
from ucutlass.language.terms import Term

_AT = "At const& at, int i"
_TENSORS = "Tensors<Config> const& p"
_ELEMENT = f"Known const& known, Inputs const& in, {_AT}"


def _function(writer: Writer, name: str, parameters: str, result: str = "void") -> str:
    """A member of `Function`. Each takes the kernel's scalars first."""
    return writer.function(result, name, ["float const* scalars", parameters])


class _Emitter:
    """Tensor number n is the member `xn` of whichever struct holds it."""

    def __init__(self, scheduled: ScheduledMap, comment: str) -> None:
        self.scheduled, self.stage, self.arrangement = scheduled, scheduled.stage, scheduled.arrangement
        self.scalars, self.comment = Scalars(), comment
        self.numbers = {id(access): number for number, access in enumerate(scheduled.accesses)}

    def member(self, access: Access) -> str:
        return f"x{self.numbers[id(access)]}"

    def site(self, access: Access) -> str:
        """The struct that says where a subscript points."""
        return f"Site{self.numbers[id(access)]}"

    def arguments(self, access: Access) -> str:
        along = access.along(self.arrangement.groups[self.arrangement.inner])
        if self.scheduled.config.transposed_rows > 1 and access in self.scheduled.transposed:
            along = "kTurned"
        axes = self.arrangement.axes_of(access)
        return f"Config, {self.numbers[id(access)]}, {ELEMENTS[access.dtype]}, {axes:#b}, {along}"

    def struct(self, name: str, accesses: Sequence[Access], passes: bool = False) -> str:
        def declare(access: Access) -> str:
            levels = sum(1 << level for level in self.scheduled.passes.reading(access.term)) if passes else 0
            extra = f", {levels:#b}, {flag(self.scheduled.can_hold(access))}" * passes
            if access.is_subscripted:
                adds = f", {flag(access.term.op == STORE_SUM)}" * access.writes
                kind = "Scattered" if access.writes else "Gathered"
                return f"    {kind}<Config, {self.site(access)}{adds}{extra}> {self.member(access)};\n"
            kind = "Output" if access.writes else "Input"
            return f"    {kind}<{self.arguments(access)}{extra}> {self.member(access)};\n"

        calls = "".join(f" f({self.member(access)});" for access in accesses)
        each = f"    template <class F> __device__ __forceinline__ void each(F f) {{{calls} }}"
        if passes and self.scheduled.config.transposed_rows > 1:
            calls = "".join(f" f(&{name}::{self.member(access)});" for access in accesses)
            each += (
                f"\n    template <class F> static __device__ __forceinline__ void members(F f) {{{calls} }}"
            )
        return f"  struct {name} {{\n{''.join(map(declare, accesses))}{each}\n  }};"

    def loaded(self, accesses: Iterable[Access]) -> dict[Term, str]:
        return {access.term: f"in.{self.member(access)}[i]" for access in accesses}

    def store(self, writer: Writer, accesses: Iterable[Access]) -> Writer:
        for access in accesses:
            term = access.term.args[-1] if access.is_subscripted else access.term
            value = writer.value(term, as_float=access.dtype not in ir.INTEGER_DTYPES)
            writer.lines.append(f"out.{self.member(access)}.values[i] = {value};")
        return writer

    def unit(
        self, kernel: str, parts: Sequence[str], constants: dict[str, object], extra: str = ""
    ) -> TranslationUnit:
        """`parts` are the members of `Function`. `constants` and `extra` are the kernel's own of `Config`."""
        config, tables = self.scheduled.config, self.stage.subscripts
        common = {
            "Tensors": len(self.numbers),
            "Scalars": len(self.scalars.values),
            "Rank": len(self.arrangement.groups),
            "Strides": max([len(self.arrangement.groups), *(len(term.axes) for term in tables)]),
            "Extents": sum(len(term.extents) for term in tables),
            "Inner": self.arrangement.inner,
            "Threads": config.threads,
            "Vector": config.vector,
            "Updates": any(access.in_place for access in self.scheduled.accesses),
            "Unroll": config.unroll,
        }
        lines = "".join(
            f"  static constexpr {type(value).__name__} k{name} = {str(value).lower()};\n"
            for name, value in (common | constants).items()
        )
        body = "\n\n".join(["  using At = Place<Config::kRank>;", *parts])
        definitions = f"struct Config {{\n{lines}{extra}}};\n\nstruct Function {{\n{body}\n}};"
        states = {kind for kind, _ in map(self.scheduled.passes.state_of, self.stage.reductions)}
        headers = (f"{kernel.lower()}.cuh", *["spread.cuh"] * ("Spread" in states))
        headers += ("map_subscripts.cuh",) * bool(tables)
        headers += ("f64.cuh",) * any(term.is_f64 for term in self.stage.terms)
        return TranslationUnit(self.comment, headers, definitions, f"{kernel}<Config, Function>")


class MapEmitter(_Emitter):
    def __init__(self, scheduled: ScheduledMap, comment: str) -> None:
        super().__init__(scheduled, comment)
        self.passes = passes = scheduled.passes
        self.known = {term: f"known.v{index}" for index, term in enumerate(passes.known)}
        states = (state for level in range(passes.levels) for state in passes.states(level))
        self.states = {state: f"s{index}" for index, state in enumerate(states)}
        self.inputs, self.row_inputs, self.outputs, self.row_outputs = (
            [s for s in scheduled.accesses if s.writes == writes and self.is_of_row(s.term) == of_row]
            for writes in (False, True)
            for of_row in (False, True)
        )
        # What only an index reads is loaded by its subscript, and a row's subscripts are read where needed.
        self.inputs = [access for access in self.inputs if passes.reading(access.term)]
        self.row_inputs = [access for access in self.row_inputs if not access.is_subscripted]
        self.tables = {access.term: access for access in scheduled.accesses if access.is_subscripted}

    def is_of_row(self, term: Term) -> bool:
        return term in self.known or term.op == "scalar"

    def coordinate(self, term: Term, axis: int) -> str:
        """An element's position along an axis, which counts from the end."""
        if term.shape[axis] == 1:
            return "0"
        index = self.arrangement.groups.index((len(self.stage.domain) + axis,))
        return f"(at.index[{index}] + i)" if index == self.arrangement.inner else f"at.index[{index}]"

    def subscript(self, writer: Writer, term: Term) -> str:
        return "{{" + ", ".join(map(writer.value, term.indices)) + "}}"

    def site_struct(self, access: Access) -> str:
        term, accesses = access.term, self.scheduled.accesses
        number, rank = self.numbers[id(access)], len(term.extents)
        first = sum(len(earlier.term.extents) for earlier in accesses[:number] if earlier.is_subscripted)
        axes, checked = self.arrangement.axes_of(access), checked_indices(term)
        base = f"Config, {number}, {ELEMENTS[access.dtype]}, {axes:#b}, {rank}, {first}, {checked:#b}"
        head = f"  struct {self.site(access)} : Subscripted<{base}> {{"
        if term in self.known:
            return f"{head}}};"
        behind, run = self.passes.behind(term.indices), self.scheduled.run(access)
        inputs = [each for each in accesses if not each.writes and each.term in behind]
        writer = self.writer(self.known | self.loaded(inputs))
        writer.lines.append(f"return {self.subscript(writer, term)};")
        members = [
            f"  static constexpr Run kRun = {run.kind};\n  static constexpr int kMoving = {run.moving};",
            self.struct("Inputs", inputs),
            _function(writer, "locate", _ELEMENT, f"Subscript<{rank}>"),
        ]
        return "\n".join([head, *(textwrap.indent(member, "  ") for member in members), "  };"])

    def special(self, writer: Writer, term: Term) -> str:
        """A reduction's value, or an element that a whole row shares."""
        if term.axes:
            site = self.site(self.tables[term])
            return f"{site}::table(p, at, i).at(at.has(i), {self.subscript(writer, term)})"
        row = REDUCTIONS[term.op]
        given = dict(zip(row.parameters[row.operands :], map(str, term.literals), strict=True))
        given["s"] = f"known.{self.states[self.passes.state_of(term)]}"
        if row.gives == "element":
            given["x"] = writer.value(term.args[0])
        if "count" in row.cuda:
            count = ir.size_of(tuple(self.stage.domain[axis] for axis in self.stage.axes))
            given["count"] = self.scalars.slot("count", count)
        return fill(term.cuda, given)

    def writer(self, given: dict[Term, str]) -> Writer:
        return Writer(
            self.scalars,
            given,
            self.special,
            lambda term: (self.coordinate(term, -2), self.coordinate(term, -1)),
            lambda term: self.coordinate(term, -len(term.shape)),
        )

    def learn(self, level: int, given: dict[Term, str], first: Iterable[str] = ()) -> Writer:
        """Writes the code for the per-row values that become known at this level, after the lines `first`."""
        earlier = {term: name for term, name in self.known.items() if self.stage.level[term] < level}
        writer = self.writer(earlier | given)
        writer.lines += first
        for term, name in self.known.items():
            if self.stage.level[term] == level:
                writer.lines.append(f"{name} = {writer.value(term)};")
        return writer

    def level(self, level: int) -> list[str]:
        states, name = self.passes.states(level), f"State{level}"
        members = [self.states[state] for state in states]
        fields = "".join(f"    {kind} {member};\n" for (kind, _), member in zip(states, members, strict=True))
        merges = "".join(f" {member}.merge(later.{member});" for member in members)
        fold = self.writer(self.known | self.loaded(self.inputs))
        position = "at.position" if self.arrangement.side_by_side else "at.position + i"
        for (kind, operands), member in zip(states, members, strict=True):
            first, *rest = (fold.value(operand) for operand in operands)
            arguments = [first, *[position] * (kind in ("ArgMax", "ArgMin", "Take")), *rest]
            fold.lines.append(f"state.{member}.add({', '.join(arguments)});")
        settle = self.learn(
            level + 1, {}, (f"known.{member} = state.{member}.closed();" for member in members)
        )
        return [
            f"  struct {name} {{\n{fields}"
            f"    __device__ __forceinline__ void merge({name} const& later) {{{merges} }}\n  }};\n"
            f"  static __host__ __device__ {name} start(Pass<{level}>) {{ return {{}}; }}",
            _function(fold, "fold", f"{_ELEMENT}, {name}& state"),
            _function(settle, "settle", f"{_TENSORS}, {name} const& state, {_AT}, Known& known"),
        ]

    def emit(self) -> TranslationUnit:
        scheduled, config, scan = self.scheduled, self.scheduled.config, self.stage.scan
        fields = [
            f"    {cuda_type(term)} {name.removeprefix('known.')};\n" for term, name in self.known.items()
        ]
        fields += [
            f"    decltype({kind}().closed()) {member};\n" for (kind, _), member in self.states.items()
        ]
        prepare = self.learn(0, self.loaded(self.row_inputs))
        levels = [part for level in range(self.passes.levels) for part in self.level(level)]
        finish = self.store(self.writer(self.known | self.loaded(self.inputs)), self.outputs)
        finish_row = self.store(self.writer(self.known), self.row_outputs)
        lead = lead_of(self.stage, scheduled.accesses)
        parts = [
            *([f"  using Lead = Access<{self.arguments(lead)}>;"] if lead and config.skewed else []),
            f"  struct Known {{\n{''.join(fields)}  }};",
            *(self.site_struct(self.tables[term]) for term in self.stage.subscripts),
            self.struct("Inputs", self.inputs, passes=True),
            self.struct("RowInputs", self.row_inputs),
            self.struct("Outputs", self.outputs),
            self.struct("RowOutputs", self.row_outputs),
            _function(prepare, "prepare", f"{_TENSORS}, RowInputs const& in, {_AT}, Known& known"),
            *(levels or ["  static void start(Pass<0>) {}"]),
            _function(finish, "finish", f"{_ELEMENT}, Outputs& out"),
            _function(finish_row, "finish_row", "Known const& known, int i, RowOutputs& out"),
        ]
        reverse, exclusive = map(bool, scan.literals if scan else (0, 0))
        constants: dict[str, object] = {
            "Kept": self.arrangement.kept,
            "Rows": config.rows,
            "Turn": config.transposed_rows,
            "Parts": config.cluster if config.cluster > 1 else config.split or 0,
            "Clustered": config.cluster > 1,
            "Levels": self.passes.levels,
            "Held": config.held,
            "Skewed": config.skewed,
            "WritesElements": bool(self.outputs),
            "Scan": bool(scan),
            "Reverse": reverse,
            "Exclusive": exclusive,
        }
        return self.unit("Map", parts, constants)


class PoolEmitter(_Emitter):
    def emit(self) -> TranslationUnit:
        stage, (pool,) = self.stage, self.stage.reductions
        outputs = [access for access in self.scheduled.accesses if access.writes]
        inputs, later = (
            [s for s in self.scheduled.accesses if not s.writes and s.pooled == at] for at in (False, True)
        )
        before = Writer(self.scalars, self.loaded(inputs))
        lead = lead_of(stage, inputs) or inputs[0]
        before.lines.append(f"return {before.value(pool.args[0], True)};")
        after = self.store(Writer(self.scalars, self.loaded(later) | {pool: "pooled"}), outputs)
        parts = [
            f"  using State = {REDUCTIONS[pool.op].state};\n"
            f"  using Lead = Access<{self.arguments(lead)}>;\n"
            f"  using Last = Access<{self.arguments(outputs[0])}>;",
            self.struct("Inputs", inputs),
            self.struct("LaterInputs", later),
            self.struct("Outputs", outputs),
            _function(before, "before", "Inputs const& in, int i", "float"),
            _function(after, "after", "float pooled, LaterInputs const& in, int i, Outputs& out"),
        ]
        cases = "".join(
            f"    if (axis == {self.arrangement.kept + index}) return {{{w.size}, "
            f"{w.stride}, {w.padding}, {w.dilation}}};\n"
            for index, w in enumerate(stage.windows)
        )
        window = (
            f"  static __host__ __device__ constexpr Window window(int axis) "
            f"{{\n{cases}    return {{1, 1, 0, 1}};\n  }}\n"
        )
        return self.unit("Pool", parts, {"Mean": pool.op == "mean", "Exact": pool.exact}, window)
