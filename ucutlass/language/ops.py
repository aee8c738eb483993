"""The pointwise ops. Parser, interpreter, emitter, planner, cost model and reference all read this table."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Function:
    """What a step can call: operands `x`, `y`, `z`, and then constants, which hold no tensor.

    `literal` constants are whole numbers that are compiled into the kernel. The result is discontinuous in
    the first `decides` operands. `exact` is the C++ to use where a value feeds such an operand. It rounds
    correctly or, for a transcendental function, calls the maths library as eager PyTorch does.
    """

    operands: int = 1
    constants: tuple[tuple[str, float], ...] = ()
    literal: bool = False
    decides: int = 0
    exact: str = ""

    @property
    def parameters(self) -> tuple[str, ...]:
        return (*"xyz"[: self.operands], *(name for name, _ in self.constants))

    @property
    def signature(self) -> str:
        defaults = (f"{name}={default:g}" for name, default in self.constants)
        return f"({', '.join((*'xyz'[: self.operands], *defaults))})"


@dataclass(frozen=True)
class Op(Function):
    """`torch` is the path of its meaning below the torch module, and `keywords` go with it. `cuda` is C++.

    It `gives` a float, a bool, an int, or the `same` kind as its operands, so that integers stay integers.
    One that gives `bits` takes no floats. A keyword `dtype` names a type in torch.
    `flops` counts instructions, roughly. `aten` lists the traced ops that are exactly this one, besides its
    own name. One that `draws` takes a seed and an element's number, and reference/draws.py defines it.
    """

    name: str
    torch: str
    cuda: str
    flops: int
    gives: str = "float"
    infix: str = ""
    aten: tuple[str, ...] = ()
    keywords: tuple[tuple[str, str], ...] = ()
    draws: bool = False

    @property
    def positional(self) -> bool:
        """Whether it depends on where an element lies in its matrix."""
        return "column" in self.cuda


F = "nn.functional."
UNIT = "min_nan(max_nan(x * (1.f / 6.f) + 0.5f, 0.f), 1.f)"
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
DIAGONAL = (("diagonal", 0),)
# By the type that they round to.
ROUNDINGS = {"f16": "to_f16", "bf16": "to_bf16"}
TO_F64 = "to_f64"
INTEGER_CASTS = {"i8": "char", "u8": "byte", "i16": "short", "i32": "int", "i64": "long"}
# Of integers, these give 0 where the divisor is 0.
DIVISIONS = ("floor_divide", "remainder", "fmod")
# The seed of an op that draws is itself drawn below this.
SEEDS = 2**62
# The aten ops that `draw_uniform` and `draw_normal` stand for.
UNIFORM_DRAWS = ("rand", "rand_like", "uniform", "uniform_")
NORMAL_DRAWS = ("randn", "randn_like", "normal_", "normal_functional")
# Of bools alone, these give a bool.
KEEPING_BOOL = ("min", "max", "where", "triu", "tril", "and", "or", "xor", "not")

_TABLE = (
    # The intrinsics keep a product from fusing with the sum that follows it.
    Op("add", "add", "x + y", 1, "same", operands=2, infix="+", exact="__fadd_rn(x, y)"),
    Op("sub", "sub", "x - y", 1, "same", operands=2, infix="-", aten=("subtract",), exact="__fsub_rn(x, y)"),
    Op("mul", "mul", "x * y", 1, "same", operands=2, infix="*", aten=("multiply",)),
    Op("div", "div", "divide(x, y)", 6, operands=2, infix="/", aten=("divide", "true_divide"), exact="x / y"),
    Op("floor_divide", "floor_divide", "floor_div(x, y)", 16, "same", operands=2, infix="//", decides=2),
    Op("remainder", "remainder", "floor_mod(x, y)", 16, "same", operands=2, infix="%", decides=2),
    Op("fmod", "fmod", "trunc_mod(x, y)", 16, "same", operands=2, decides=2),
    Op("neg", "neg", "-x", 1, "same", aten=("negative",)),
    Op("min", "minimum", "min_nan(x, y)", 1, "same", operands=2, aten=("minimum", "clamp_max")),
    Op("max", "maximum", "max_nan(x, y)", 1, "same", operands=2, aten=("maximum", "clamp_min")),
    Op("clamp", "clamp", "min_nan(max_nan(x, y), z)", 2, "same", operands=3, aten=("clip",)),
    Op("abs", "abs", "absolute(x)", 1, "same", aten=("absolute",)),
    Op("pow", "pow", "powf(x, y)", 70, operands=2),
    Op("sqrt", "sqrt", "square_root(x)", 4, exact="sqrtf(x)"),
    Op("rsqrt", "rsqrt", "rsqrtf(x)", 4, exact="1.f / sqrtf(x)"),
    Op("log", "log", "logarithm(x, x - 1.f)", 14, exact="logf(x)"),
    Op("log2", "log2", "kLog2E * logarithm(x, x - 1.f)", 15, exact="log2f(x)"),
    Op("log10", "log10", "0.434294482f * logarithm(x, x - 1.f)", 15, exact="log10f(x)"),
    Op("log1p", "log1p", "log_one_plus(x)", 14, exact="log1pf(x)"),
    Op("exp", "exp", "__expf(x)", 5, exact="expf(x)"),
    Op("exp2", "exp2", "exp2f(x)", 4),
    Op("expm1", "expm1", "exp_minus_one(x)", 10, exact="expm1f(x)"),
    Op("erf", "erf", "error_function(x)", 18, exact="erff(x)"),
    Op("sin", "sin", "wave(x, 0.f)", 20),
    Op("cos", "cos", "wave(x, 0.5f)", 21),
    Op("floor", "floor", "floorf(x)", 4, decides=1),
    Op("ceil", "ceil", "ceilf(x)", 4, decides=1),
    Op("round", "round", "rintf(x)", 4, decides=1),
    Op("trunc", "trunc", "truncf(x)", 4, aten=("fix",), decides=1),
    Op("to_f16", "Tensor.half", "to_f16(x)", 2, decides=1),
    Op("to_bf16", "Tensor.bfloat16", "to_bf16(x)", 1, decides=1),
    Op(TO_F64, "Tensor.double", "x", 1),
    Op("to_e4m3", "Tensor.to", "to_e4m3(x)", 7, keywords=(("dtype", "float8_e4m3fn"),), decides=1),
    Op("to_e8m0", "Tensor.to", "to_e8m0(x)", 4, keywords=(("dtype", "float8_e8m0fnu"),), decides=1),
    *(
        Op(f"to_{dtype}", f"Tensor.{method}", f"to_{dtype}(x)", 3, "int", decides=1)
        for dtype, method in INTEGER_CASTS.items()
    ),
    Op("and", "bitwise_and", "x & y", 1, "bits", operands=2),
    Op("or", "bitwise_or", "x | y", 1, "bits", operands=2),
    Op("xor", "bitwise_xor", "x ^ y", 1, "bits", operands=2),
    Op("not", "bitwise_not", "~x", 1, "bits"),
    Op("shift_left", "bitwise_left_shift", "shift_left(x, y)", 2, "bits", operands=2),
    Op("shift_right", "bitwise_right_shift", "shift_right(x, y)", 2, "bits", operands=2),
    Op("relu", "relu", "max_nan(x, 0.f)", 1),
    Op("leaky_relu", F + "leaky_relu", "x > 0.f ? x : x * slope", 2, constants=(("slope", 0.01),)),
    Op("sigmoid", "sigmoid", "logistic(x)", 6, exact="1.f / (1.f + expf(-x))"),
    Op("tanh", "tanh", "hyperbolic_tangent(x)", 12, exact="tanhf(x)"),
    Op("gelu", F + "gelu", "x * normal_below(x)", 13, exact="x * 0.5f * (1.f + erff(x * 0.707106781f))"),
    Op(
        "gelu_tanh",
        F + "gelu",
        "x * logistic(1.59576912f * x * (1.f + 0.044715f * x * x))",
        11,
        keywords=(("approximate", "tanh"),),
    ),
    Op("silu", F + "silu", "x * logistic(x)", 7, exact="x / (1.f + expf(-x))"),
    Op("mish", F + "mish", "x * tanh_softplus(x)", 11),
    Op("hardswish", F + "hardswish", f"x * {UNIT}", 4),
    Op("hardsigmoid", F + "hardsigmoid", UNIT, 3),
    Op("hardtanh", "clamp", "min_nan(max_nan(x, low), high)", 2, constants=(("low", -1.0), ("high", 1.0))),
    Op(
        "softplus",
        F + "softplus",
        "x * beta > threshold ? x : divide(log_one_plus(__expf(x * beta)), beta)",
        24,
        constants=(("beta", 1.0), ("threshold", 20.0)),
    ),
    Op("elu", F + "elu", "x > 0.f ? x : alpha * exp_minus_one(x)", 13, constants=(("alpha", 1.0),)),
    Op("selu", "selu", "1.05070099f * (x > 0.f ? x : 1.67326324f * exp_minus_one(x))", 14),
    *(Op(name, name, f"x {sign} y", 1, "bool", operands=2, decides=2) for name, sign in COMPARISONS.items()),
    Op("keeps", "", "keeps(x, y, p)", 28, "bool", operands=2, constants=(("p", 0.5),), draws=True),
    Op("draw_uniform", "", "draw_uniform(x, y)", 28, operands=2, draws=True),
    Op("draw_normal", "", "draw_normal(x, y)", 72, operands=2, draws=True),
    Op("checked", "clone", "x", 0, "bits"),
    Op("where", "where", "x ? y : z", 1, "same", operands=3, decides=1),
    Op("triu", "triu", "column - row >= diagonal ? x : 0", 2, "same", constants=DIAGONAL, literal=True),
    Op("tril", "tril", "column - row <= diagonal ? x : 0", 2, "same", constants=DIAGONAL, literal=True),
)

OPS = {op.name: op for op in _TABLE}
INFIX = {op.infix: op.name for op in _TABLE if op.infix}

_AS_IN_FP32 = (TO_F64, "mul", "neg", "min", "max", "clamp", "where", "triu", "tril")
# The ops that take f64, each with its C++. They round as eager does, and so fuse no product with a sum.
IN_F64 = {
    **{name: OPS[name].cuda for name in (*_AS_IN_FP32, *COMPARISONS, *ROUNDINGS.values())},
    **{name: f"{name}(x)" for name in ("sqrt", "exp", "log", "floor", "ceil", "trunc")},
    "add": "__dadd_rn(x, y)",
    "sub": "__dsub_rn(x, y)",
    "div": "x / y",
    "rsqrt": "1.0 / sqrt(x)",
    "abs": "fabs(x)",
    "pow": "pow(x, y)",
    "round": "rint(x)",
}

# powf costs some 70 instructions. torch special-cases the same exponents. Each has its exact form second.
POWERS = {
    1: ("x", "x"),
    2: ("x * x", "x * x"),
    3: ("x * x * x", "x * x * x"),
    0.5: (OPS["sqrt"].cuda, OPS["sqrt"].exact),
    -0.5: (OPS["rsqrt"].cuda, OPS["rsqrt"].exact),
    -1: ("divide(1.f, x)", "1.f / x"),
    -2: ("divide(1.f, x * x)", "1.f / (x * x)"),
}

# What the host can work out from numbers and dimensions, before a launch.
WHOLE_HOST_OPS = frozenset({"add", "sub", "mul", "neg", "floor_divide", "remainder"})
HOST_OPS = WHOLE_HOST_OPS | {"div", "sqrt"}

# These two calls are no pointwise ops, and terms.py types them. `x[i, j]` is a call of INDEX on x, i and j.
INDEX, POSITION = "index", "position"
# The steps that store through a subscript, each with its sign.
STORE, STORE_SUM = "store", "store_sum"
STORES = {STORE: ":=", STORE_SUM: "+="}
POSITION_ROW = Op(POSITION, "arange", "", 1, "int", constants=(("axis", -1),), literal=True)
# The two products of an attention stage. They part its steps, and become no terms.
SCORES, ATTEND = "scores", "attend"
PRODUCT_ROWS = {name: Op(name, "matmul", "", 0) for name in (SCORES, ATTEND)}
