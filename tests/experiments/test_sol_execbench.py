import pytest

from experiments.sol_execbench import UNEXPLAINED, explanation
from kernelbench_tasks.problem import load_problem
from kernelbench_tasks.trace import trace
from sol.work import count_work

M, K, N = 32, 8192, 8192
ELEMENTS = M * K + N * K + N + M * N


@pytest.mark.parametrize(
    ("published_ms", "cause"),
    [
        (4 * ELEMENTS / 8e9, "the same"),
        (4e-4 + 2 * ELEMENTS / 7.667e9, "also one width for all elements"),
        (4e-4 + 2 * M * K * N / 1.811e12, "the products' time alone"),
        (ELEMENTS / 7.667e9, "below the unavoidable traffic"),
        (8 * ELEMENTS / 7.667e9, UNEXPLAINED),
    ],
)
def test_a_published_bound_is_explained_by_the_counts_that_give_it(write_problem, published_ms, cause):
    graph = trace(load_problem(write_problem("return self.fc(x)", sizes=(M, K, N))))
    assert explanation(graph, count_work(graph), published_ms) == cause
