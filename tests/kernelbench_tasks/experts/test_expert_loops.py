"""A loop that selects each expert's rows is planned as grouped products, or else is refused."""

import textwrap

import pytest

from agent import ladder
from agent.planning import plan
from agent.workload import Workload
from kernelbench_tasks.problem import load_problem
from kernelbench_tasks.trace import trace
from ucutlass.errors import InputError
from ucutlass.language.printer import format_program

BY_ONE_HOT = """
    mask = F.one_hot(ids, len(w)).permute(2, 1, 0)
    for e in range(len(w)):
        slot, token = torch.where(mask[e])
        if token.numel() == 0:
            continue
        a, b = F.linear(x[token], w[e]).chunk(2, -1)
        y.index_add_(0, token, (F.silu(a) * b) * share[token, slot, None])
"""
LOOPS = {
    "one-hot": BY_ONE_HOT,
    "experts that were hit, but for the last": """
        mask = F.one_hot(ids, num_classes=len(w)).permute(2, 0, 1)
        for hit in (mask.sum((1, 2)) > 0).nonzero():
            e = hit[0].item()
            if e == len(w) - 1:
                continue
            token, slot = mask[e].nonzero(as_tuple=True)
            h = x[token] @ w[e].T + w[e, :, 0]
            y.index_add_(0, token, h[:, ::2] * share[token, slot].unsqueeze(1))
    """,
    "rows of nonzero as indices, with one expert for a token": """
        mask = F.one_hot(ids[:, :1], len(w)).permute(2, 1, 0)
        for e in mask.sum((1, 2)).nonzero():
            slot, token = torch.where(mask[e].squeeze(0))
            same = torch.where(mask[e])[2]
            y.index_add_(0, same, F.linear(x[token], w[e[0]])[:, ::2] * share[token, slot, None])
    """,
    "ids that name no expert": """
        ids = 2 * ids - 1
        for e in range(len(w)):
            token, _ = torch.where(ids == e)
            if len(token) > 0:
                y.index_add_(0, token, x[token].mm(w[e].t())[..., 1::2].exp2().clamp(max=9))
    """,
    "indices that are in range only for the loop's rows": """
        ids = 2 * ids - 1
        for e in range(len(w)):
            token, slot = torch.where(ids == e)
            own = ids[token, slot]
            total = y.index_add_(0, own, F.linear(x[token] * w[own, 0], w[e])[:, ::2])
        y = total
    """,
    "assignment": """
        first = ids[:, 0] + 1
        y += 1
        for e in range(len(w)):
            own = first == e
            if not own.any():
                continue
            y[own] = F.linear(x[own], w[e])[:, ::2]
    """,
}


@pytest.fixture
def write(write_problem):
    def write(loop, dtype="float32", sizes=(40, 32, 24)):
        floats = ("torch.randn(M, K)", "torch.randn(5, 2 * N, K) / K", "torch.rand(M, 2)")
        return load_problem(
            write_problem(
                f"y = x.new_zeros(len(x), w.shape[1] // 2)\n{textwrap.dedent(loop)}\nreturn y",
                inputs=", ".join([*(f"({x}).to(torch.{dtype})" for x in floats), "torch.randint(5, (M, 2))"]),
                arguments="x, w, share, ids",
                sizes=sizes,
            )
        )

    return write


def checked(problem, until, products=1):
    workload = Workload(problem)
    lowered = plan(workload)
    verdict = ladder.check(format_program(lowered.program), workload, until)
    assert verdict.ok, verdict.failure
    assert lowered.typed.torch_ops == ()
    assert [bool(stage.node.groups) for stage in lowered.typed.multiplying] == [True] * products


@pytest.mark.parametrize("name", LOOPS)
def test_the_grouped_program_equals_the_loop(write, name):
    checked(write(LOOPS[name]), "equivalent")


@pytest.mark.wide
@pytest.mark.parametrize("name", ["one-hot", "assignment"])
def test_its_kernels_equal_the_loop(write, name):
    checked(write(LOOPS[name], "bfloat16"), "emulate")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("x[token]", "x[token].softmax(0)", "softmax in this way"),
        ("x[token]", "x[token] - x[token].max(0, True)[0]", "max in this way"),
        ("x[token]", "x[token].cumsum(0)", "cumsum in this way"),
        ("x[token]", "x[token] / token.numel()", "this operand"),
        ("x[token]", "x[token] + y.sum()", "both reads and writes"),
        ("x[token]", "x.mul_(2)[token]", "cannot use mul_"),
        ("w[e]", "list(w)[e]", "its variable as a number"),
        ("w[e]", "w[e // 2]", "its variable as a number"),
        ("== 0", "> 0", "a branch that does more"),
        ("token.numel() == 0", "e == 2", "a skip of a certain expert"),
        ("a, b =", "x = x * 2; a, b =", "data-dependent"),
        ("a, b =", "v = next(STEPS); a, b =", "data-dependent"),
        ("slot, None])", "slot, None])\n        x = 2\n    y = y * x", "data-dependent"),
        ("slot, None])", "slot, None])\n    y = y + a.sum(1, True)", "after it has ended"),
    ],
)
def test_a_loop_whose_turns_or_rows_interact_is_refused(write, old, new, message):
    with pytest.raises(InputError, match=rf"problem.py:\d+: .*{message}"):
        trace(write(BY_ONE_HOT.replace(old, new)))


@pytest.mark.parametrize("test", ["any([M, K])", "len(np.nonzero([i, 0])[0])"])
def test_a_loop_that_asks_python_or_numpy_is_traced_turn_by_turn(write, test):
    graph = trace(write(f"import numpy as np\nfor i in range(3):\n    if {test}:\n        y[i] = i")).graph
    assert str(graph).count("aten.select") == 2 + test.startswith("any")


MODULES = """
layers = lambda e: (nn.Linear(in_features, out_features), {}, nn.Linear(out_features, in_features, False))
self.experts = nn.ModuleList(nn.Sequential(*layers(e)) for e in range(4))
"""
LISTS = {
    "enumerated": "for e, expert in enumerate(self.experts):\n",
    "indexed": "for e in range(3):\n    expert = self.experts[e]\n",
}


def with_modules(write_problem, head, activation):
    body = "    token, _ = torch.where(ids == e)\n    y.index_add_(0, token, expert(x[token]))\n"
    path = write_problem(
        f"y = torch.zeros_like(x)\n{LISTS[head]}{body}return y",
        init=MODULES.format(activation),
        inputs="torch.randn(M, K), torch.randint(4, (M, 2))",
        arguments="x, ids",
        sizes=(40, 32, 24),
    )
    return load_problem(path)


@pytest.mark.parametrize("head", LISTS)
def test_a_list_of_like_modules_is_one_module_with_stacked_weights(write_problem, head):
    checked(with_modules(write_problem, head, "nn.LeakyReLU(0.1)"), "equivalent", products=2)


@pytest.mark.parametrize("activation", ["nn.LeakyReLU(e / 8)", "nn.Tanh() if e else nn.Sigmoid()"])
def test_a_list_of_unlike_modules_is_refused(write_problem, activation):
    with pytest.raises(InputError, match=r"problem.py:\d+: .*experts that differ"):
        trace(with_modules(write_problem, "enumerated", activation))
