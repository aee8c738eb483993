"""A stage's steps as a typed graph, which the interpreter and the emitters walk."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ucutlass.errors import ProgramError, Span
from ucutlass.language import ir
from ucutlass.language.ops import (
    DIVISIONS,
    HOST_OPS,
    IN_F64,
    INDEX,
    KEEPING_BOOL,
    OPS,
    POSITION,
    POWERS,
    PRODUCT_ROWS,
    STORES,
    TO_F64,
    WHOLE_HOST_OPS,
)
from ucutlass.language.reductions import CONV_ROWS, FUNCTIONS, REDUCTIONS, TAKING_F64, Reduction

MAX_OPS = 128
MAX_TENSORS = 8
# A map may apply two norms. A convolution may apply one, and update the statistics of the next.
MAX_WIDE_TENSORS = 16
MAX_RANK = 8
MAX_SUBSCRIPTS = 27
MAX_REDUCTIONS = 8
# Forming an address and checking its bounds, for each index. A vector's elements mostly share that work.
INDEX_FLOPS = 2
# The special function unit has no f64, so such a function takes about this many times the instructions.
F64_ROUTINE = 5

ONLY_MAPS_HOLD_F64 = "do this step in a map stage without a window, and store its result as f32"

Shape = tuple[ir.Dim, ...]


@dataclass(frozen=True, eq=False)
class Term:
    """`op` is a function's name, or a leaf: "load" of `name`, "scalar", or "product" for a gemm's sum.

    `kind` is "float", "int" or "bool". Floats are computed in fp32 unless an operand is f64, and the others
    in 64 bits. An `exact` term feeds a decision; see decisions.py.

    The leaf "position" counts along the first axis of its shape. "index" reads the tensor `name`. Each axis
    of that either follows the result's axis in `axes`, counted from the end, or has None there and takes the
    next of the `args` as its index, into the next of the `extents`. One of ops.STORES is the same, with what
    it stores as a last argument.
    """

    op: str
    args: tuple["Term", ...] = ()
    shape: Shape = ()
    kind: str = "float"
    name: str = ""
    scalar: ir.Expr = ir.Number(0)  # noqa: RUF009
    span: Span = Span()  # noqa: RUF009
    exact: bool = False
    axes: tuple[int | None, ...] = ()
    extents: Shape = ()
    # Whether the tensor `name` holds f64.
    of_f64: bool = False

    @cached_property
    def takes_f64(self) -> bool:
        """Whether its function works in f64."""
        return self.op == TO_F64 or (self.op in FUNCTIONS and any(arg.is_f64 for arg in self.args))

    @property
    def is_f64(self) -> bool:
        return self.of_f64 or (self.kind == "float" and self.takes_f64)

    @property
    def indices(self) -> tuple["Term", ...]:
        return self.args[: len(self.extents)]

    @property
    def reads(self) -> bool:
        """Whether its values come from the tensor `name`."""
        return self.op in ("load", INDEX)

    @property
    def has_position(self) -> bool:
        """Whether it is integer arithmetic on a position."""
        found = reachable([self], lambda term: term.kind == "float" or term.reads or term.reduction)
        return any(term.op == POSITION for term in found)

    @property
    def is_data(self) -> bool:
        """Whether it depends on a tensor's values."""
        return any(term.reads or term.op == "product" for term in reachable([self]))

    @property
    def is_checked(self) -> bool:
        """For an index: whether it is an error for it to be out of range."""
        return self.is_data or self.op == "checked"

    @property
    def is_scaling(self) -> bool:
        """Whether it is a division that a kernel does as a product with the host's reciprocal."""
        return self.op == "div" and self.args[-1].op == "scalar" and not (self.exact or self.takes_f64)

    @property
    def cuda(self) -> str:
        """The C++ of its function, in the exact form if it feeds a decision."""
        if self.takes_f64 and not self.reduction:
            return IN_F64[self.op]
        row = FUNCTIONS[self.op]
        is_exact = self.exact and row.exact and not self.is_integral
        return power_of(self) or (row.exact if is_exact else row.cuda)

    @property
    def reduction(self) -> Reduction | None:
        return REDUCTIONS.get(self.op) or CONV_ROWS.get(self.op)

    @property
    def operands(self) -> tuple["Term", ...]:
        return self.args[: FUNCTIONS[self.op].operands] if self.op in FUNCTIONS else self.args

    @property
    def literals(self) -> tuple[int, ...]:
        given = (arg.scalar for arg in self.args[len(self.operands) :])
        return tuple(int(item.value) for item in given if isinstance(item, ir.Number))

    @property
    def is_integral(self) -> bool:
        """Whether it works on integers, and not on its operands made floats."""
        if self.op not in OPS or (OPS[self.op].gives == "float" and not OPS[self.op].draws):
            return False
        return all(arg.kind != "float" for arg in self.operands[self.op == "where" :])


def reachable(roots: Iterable[Term], stop: Callable[[Term], object] = lambda term: False) -> list[Term]:
    """The terms that the roots need, operands first. It does not look into those at which it `stop`s."""
    seen: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in seen:
            for arg in () if stop(term) else term.args:
                visit(arg)
            seen[term] = None

    for root in roots:
        visit(root)
    return list(seen)


def substituted(root: Term, changes: Mapping[Term, Term]) -> Term:
    done = dict(changes)
    for term in reachable([root], changes.__contains__):
        if term not in done:
            done[term] = replace(term, args=tuple(done[arg] for arg in term.args))
    return done[root]


def flops_of(terms: Iterable[Term]) -> int:
    def each(term: Term) -> int:
        if term.axes:
            return INDEX_FLOPS * len(term.extents)
        if term.is_scaling:
            return 1
        row = FUNCTIONS[term.op]
        if term.takes_f64 and not term.reduction:
            return row.flops * (F64_ROUTINE if row.flops > 2 else 1)
        # An exact form that is more than one instruction takes about twice as many.
        is_slow = term.exact and row.exact and row.flops > 1 and not term.reduction
        return 4 if power_of(term) else row.flops * (2 if is_slow else 1)

    return sum(each(term) for term in terms if term.args)


def power_of(term: Term) -> str | None:
    """The C++ of a power whose exponent allows a short cut."""
    is_constant = term.op == "pow" and term.args[-1].op == "scalar" and not term.takes_f64
    forms = POWERS.get(getattr(term.args[-1].scalar, "value", 0)) if is_constant else None
    return forms[term.exact] if forms else None


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def broadcast(first: Shape, second: Shape) -> Shape | None:
    pairs = list(itertools.zip_longest(reversed(first), reversed(second), fillvalue=1))
    if any(one != other and 1 not in (one, other) for one, other in pairs):
        return None
    return tuple(other if one == 1 else one for one, other in reversed(pairs))


def show(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def kind_of(dtype: str) -> str:
    return "bool" if dtype == "bool" else "int" if dtype in ir.INTEGER_DTYPES else "float"


def is_host_scalar(node: ir.Expr, dims: Mapping[str, int]) -> bool:
    """Whether it is arithmetic on numbers and dimensions, which the host works out before a launch."""
    if isinstance(node, ir.Call):
        return node.op in HOST_OPS and all(is_host_scalar(arg, dims) for arg in node.args)
    return isinstance(node, ir.Number) or node.name in dims


def _is_whole(node: ir.Expr) -> bool:
    return isinstance(node, ir.Number) and isinstance(node.value, int)


def is_whole_scalar(node: ir.Expr) -> bool:
    """Whether this arithmetic on numbers and dimensions gives a whole number at every size."""
    parts = ir.walk(node)
    return all(x.op in WHOLE_HOST_OPS if isinstance(x, ir.Call) else _is_count(x) for x in parts)


def _is_count(node: ir.Expr) -> bool:
    return isinstance(node, ir.Name) or _is_whole(node)


def _as_integer(term: Term) -> Term:
    return replace(term, kind="int") if term.op == "scalar" and is_whole_scalar(term.scalar) else term


def _key(term: Term) -> object:
    return (repr(term.scalar), term.kind) if term.op == "scalar" else term


def _joined(what: str, shapes: Iterable[Shape], span: Span) -> Shape:
    shape: Shape = ()
    for other in shapes:
        if (joined := broadcast(shape, other)) is None:
            message = f"{what} cannot broadcast {show(shape)} with {show(other)}"
            raise ProgramError(message, "line the axes up from the right, with aten.view", span)
        shape = joined
    return shape


class TermBuilder:
    """Gives equal expressions one term. `load` types a tensor, and `reduced` a reduction's shape.

    `allowed` says which of POSITION, INDEX and TO_F64 the stage can hold.
    """

    def __init__(
        self,
        dims: Mapping[str, int],
        load: Callable[[ir.Name], Term],
        reduced: Callable[[Term], Shape],
        allowed: Collection[str] = (),
        most_tensors: int = MAX_TENSORS,
    ) -> None:
        self.dims, self.load, self.reduced, self.allowed = dims, load, reduced, allowed
        self.most_tensors = most_tensors
        self.named: dict[str, Term] = {}
        self.known: dict[object, Term] = {}

    def term(self, node: ir.Expr, in_subscript: bool = False) -> Term:
        if is_host_scalar(node, self.dims):
            divides = any(isinstance(x, ir.Call) and x.op in DIVISIONS for x in ir.walk(node))
            is_integer = is_whole_scalar(node) if in_subscript or divides else _is_whole(node)
            # Constants stay apart, so that a kernel does not depend on which of them are equal.
            return Term("scalar", kind="int" if is_integer else "float", scalar=node, span=node.span)
        if isinstance(node, ir.Name):
            if node.name in self.named:
                return self.named[node.name]
            if node.name not in self.known:
                self._add(node.name, self.load(node))
            return self.known[node.name]
        assert isinstance(node, ir.Call)
        if node.op in STORES:
            self._add(node, store := self._store(node))
            return store
        if node.op in CONV_ROWS and node.op not in self.allowed:
            hint = "a map pools with .window(…) and amax or mean, and a convolution starts a stage of its own"
            raise ProgramError(f"only a conv stage holds {node.op}", hint, node.span)
        if node.op in PRODUCT_ROWS:
            hint = (
                "an attention stage takes `>> scores(…)` and then `>> attend(…)`, once each, as whole steps"
            )
            raise ProgramError(f"{node.op} cannot stand here", hint, node.span)
        if node.op in (POSITION, INDEX):
            term = self._position(node) if node.op == POSITION else self.subscript(node)
            is_plain = term.axes == tuple(range(-len(term.axes), 0)) and node.op == INDEX
            if is_plain:
                return self.term(node.args[0])
            if (key := (term.op, term.name, term.shape, term.axes, *map(_key, term.args))) not in self.known:
                self._add(key, term)
            return self.known[key]
        self._check_constants(node)
        args = self._operands(node, in_subscript)
        if node.op == "not" and args[0].kind == "bool":
            return self.term(ir.Call("eq", (*node.args, ir.Number(0)), span=node.span))
        if (key := (node.op, *map(_key, args))) not in self.known:
            term = Term(node.op, args, span=node.span)
            if term.takes_f64:
                self._check_f64(term)
            self._add(key, self._reduction(term) if term.reduction else self._pointwise(term))
        return self.known[key]

    def _operands(self, call: ir.Call, in_subscript: bool) -> tuple[Term, ...]:
        """A dimension is a float, except beside a position, in a subscript and in an op on integers."""
        args = tuple(self.term(arg, in_subscript) for arg in call.args)
        gives = OPS[call.op].gives if call.op in OPS else "float"
        if call.op in OPS and OPS[call.op].draws:
            return (*map(_as_integer, args[:2]), *args[2:])
        values = [arg for arg in args[call.op == "where" :] if arg.op != "scalar"]
        is_counting = gives in ("int", "bits") or call.op in DIVISIONS or any(x.has_position for x in values)
        are_integers = gives != "float" and is_counting and all(arg.kind != "float" for arg in values)
        return tuple(map(_as_integer, args)) if are_integers else args

    def _check_f64(self, term: Term) -> None:
        if TO_F64 not in self.allowed:
            raise ProgramError("this stage cannot hold f64", ONLY_MAPS_HOLD_F64, term.span)
        numbers = (x.scalar for x in term.args if x.op == "scalar" and not is_whole_scalar(x.scalar))
        for op in (term.op, *(x.op for x in ir.walk(tuple(numbers)) if isinstance(x, ir.Call))):
            if op not in TAKING_F64:
                hint = f"store the value as f32 and go on in a later stage; f64 has {', '.join(TAKING_F64)}"
                raise ProgramError(f"{op} does not take f64", hint, term.span)

    def _require_allowed(self, call: ir.Call, what: str) -> None:
        if call.op not in self.allowed:
            raise ProgramError(f"this stage cannot hold {what}", "do this step in a map stage", call.span)

    def _unread(self, node: ir.Expr) -> Term:
        """The term, without counting a tensor among those that the stage reads."""
        is_tensor = isinstance(node, ir.Name) and node.name not in self.named and node.name not in self.dims
        return self.load(node) if is_tensor and isinstance(node, ir.Name) else self.term(node)

    def _position(self, call: ir.Call) -> Term:
        self._require_allowed(call, "a position")
        self._check_constants(call)
        of, given = call.args
        assert isinstance(given, ir.Number)
        shape, axis = self._unread(of).shape, int(given.value)
        if is_host_scalar(of, self.dims):
            size = of.name if isinstance(of, ir.Name) else of.value if isinstance(of, ir.Number) else 0
            if isinstance(size, float) or not size or (isinstance(size, int) and size < 0) or axis >= 0:
                hint = "give it a value, or a dimension or length and a negative axis, as in position(N, -1)"
                raise ProgramError("position cannot count along this", hint, call.span)
            shape = (size,) * min(-axis, MAX_RANK)
        if not -len(shape) <= axis < len(shape):
            hint = f"name an axis from {-len(shape)} to {len(shape) - 1}" if shape else "a scalar has no axis"
            raise ProgramError(f"there is no axis {axis} to take positions along", hint, call.span)
        after = len(shape) - 1 - axis % len(shape)
        return Term(POSITION, (), (shape[axis], *(1,) * after), "int", span=call.span)

    def subscript(self, call: ir.Call) -> Term:
        self._require_allowed(call, "a subscript")
        tensor, *given = call.args
        table = self._unread(tensor)
        if table.op != "load":
            hint = "end the stage before it, and index its result in a later map stage"
            raise ProgramError("only a tensor in memory has subscripts", hint, call.span)
        if len(given) != len(table.shape):
            message = f"{table.name} has {len(table.shape)} axes, and this subscript {len(given)} indices"
            raise ProgramError(message, "give one for each axis; `:` keeps an axis as it is", call.span)
        indices = [_as_integer(self.term(index, in_subscript=True)) for index in given]
        axes: list[int | None] = []
        for node, index, dim in zip(given, indices, table.shape, strict=True):
            if index.kind != "int":
                hint = "use integers: write // for /, to_i64 around a float, or where to choose by a bool"
                raise ProgramError(f"an index of {table.name} is a {index.kind}", hint, node.span)
            follows = index.op == POSITION and index.shape[0] == dim and -len(index.shape) not in axes
            axes.append(-len(index.shape) if follows else None)
        shape = _joined(f"the subscript of {table.name}", (index.shape for index in indices), call.span)
        args = tuple(index for index, axis in zip(indices, axes, strict=True) if axis is None)
        extents = tuple(dim for dim, axis in zip(table.shape, axes, strict=True) if axis is None)
        return replace(
            table, op=INDEX, args=args, shape=shape, span=call.span, axes=(*axes,), extents=extents
        )

    def _store(self, call: ir.Call) -> Term:
        assert isinstance(call.args[0], ir.Call)
        target, value = self.subscript(call.args[0]), self.term(call.args[1])
        if (shape := broadcast(target.shape, value.shape)) != padded(target.shape, len(value.shape)):
            message = f"the subscript picks {show(target.shape)}, and the value is {show(value.shape)}"
            raise ProgramError(message, "give each element of the value its own indices", call.span)
        return replace(target, op=call.op, args=(*target.args, value), shape=shape or ())

    def _add(self, key: object, term: Term) -> None:
        self.known[key] = term
        ops = [each for each in self.known.values() if each.args]
        tensors = len({each.name for each in self.known.values() if each.reads})
        reductions = sum(bool(op.reduction) for op in ops)
        most = self.most_tensors
        if len(ops) > MAX_OPS or tensors > most or reductions > MAX_REDUCTIONS:
            message = f"a stage holds {MAX_OPS} ops, {most} tensors and {MAX_REDUCTIONS} reductions at most"
            raise ProgramError(message, "leave the rest to a later map stage", term.span)
        if sum(bool(each.axes) for each in self.known.values()) > MAX_SUBSCRIPTS:
            message = f"a stage holds {MAX_SUBSCRIPTS} subscripts at most"
            raise ProgramError(message, "leave the rest to a later map stage", term.span)

    def _check_constants(self, call: ir.Call) -> None:
        op = FUNCTIONS[call.op]
        for (name, _), arg in zip(op.constants, call.args[op.operands :], strict=True):
            if op.literal and not (_is_whole(arg) and isinstance(arg, ir.Number) and abs(arg.value) < 2**30):
                raise ProgramError(
                    f"the {name} of {call.op} must be a whole number", "write 0 or 1", arg.span
                )
            if not is_host_scalar(arg, self.dims):
                hint = "use numbers and dimensions, with + - * / and sqrt"
                raise ProgramError(f"the {name} of {call.op} must be a constant", hint, arg.span)

    def _pointwise(self, term: Term) -> Term:
        op, shape = OPS[term.op], _joined(term.op, (arg.shape for arg in term.args), term.span)
        if op.positional and len(shape) < 2:
            raise ProgramError(f"{term.op} needs a matrix, not {show(shape)}", "give it two axes", term.span)
        kinds = {arg.kind for arg in term.operands[term.op == "where" :]}
        if (op.gives == "bits" or (op.draws and op.gives == "float")) and "float" in kinds:
            raise ProgramError(f"{term.op} takes integers", "convert a float with to_i64", term.span)
        if op.gives == "bool" or (kinds == {"bool"} and term.op in KEEPING_BOOL):
            return replace(term, shape=shape, kind="bool")
        is_integer = op.gives == "int" or (term.is_integral and op.gives != "float")
        return replace(term, shape=shape, kind="int" if is_integer else "float")

    def _reduction(self, term: Term) -> Term:
        assert term.reduction
        if term.args[0].kind != "float":
            hint = "multiply by 1.0 to make floats of them, or leave the op to PyTorch"
            raise ProgramError(f"{term.op} takes floats, and integers stay integers", hint, term.span)
        shape = self.reduced(term)
        for index in () if term.op in CONV_ROWS else term.operands[1:]:
            if index.kind != "int" or broadcast(index.shape, shape) != shape:
                hint = f"give it integers of shape {show(shape)}"
                raise ProgramError(f"{term.op} needs one index for each row", hint, term.span)
        whole = term.reduction.gives != "row"
        return replace(term, shape=term.args[0].shape if whole else shape, kind=term.reduction.kind)
