"""Values distributed as a problem's tensors are at full size, without building those tensors.

The problem is built on the meta device. Each tensor is shadowed by a pool of values on the CPU, and each op
is repeated on the pools. Its scalars, such as a Linear's bound of 1 / sqrt(fan_in), are the true ones.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from kernelbench_tasks.problem import Problem, named_inputs
from kernelbench_tasks.shrinking.shrink import shrink
from ucutlass.errors import InputError
from ucutlass.planner.aten import argument_names, is_pointwise, named_arguments, op_name, out_of_place
from ucutlass.reference.blocks import pairs_as_bytes

POOL_SIZE = 250_000

_FACTORIES = frozenset({"rand", "randn", "randint", "normal", "zeros", "ones", "full"})
_OVERWRITES = frozenset({"uniform_", "normal_", "fill_", "zero_", "random_", "exponential_", "copy_"})
_ELEMENTWISE = frozenset({"_to_copy", "clone", "bernoulli", "bernoulli_", "masked_fill", "masked_fill_"})
_ALONG_ROWS = frozenset({"_softmax", "_log_softmax", "sum", "mean", "amax", "std", "linalg_vector_norm"})


class _Unknown(Exception):
    """An op whose result's distribution does not follow from those of its operands."""


def _resample(pool: Tensor, count: int) -> Tensor:
    if len(pool) == count:
        return pool.clone()
    return pool[torch.randint(len(pool), (count,), device="cpu")]


class _Pools(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        # By storage, so that views share a pool. Holding the tensor keeps its key from being reused.
        self._pools: dict[int, tuple[Tensor, Tensor | None]] = {}

    def get(self, tensor: Tensor) -> Tensor | None:
        if not tensor.is_meta:
            return tensor.detach().flatten()[:POOL_SIZE]
        return self._pools.get(tensor.untyped_storage()._cdata, (tensor, None))[1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.is_meta and result.numel() and not func.is_view:
            arguments = named_arguments(func, args, kwargs)
            try:
                pool = self._within_storage(result, self._repeat(func, arguments, result))
            except (_Unknown, RuntimeError):
                pool = None
            self._pools[result.untyped_storage()._cdata] = (result, pool)
        return result

    def _draw(self, tensor: Tensor, count: int) -> Tensor:
        pool = self.get(tensor)
        if pool is None or not len(pool):
            raise _Unknown
        return _resample(pool, count)

    def _repeat(self, func: Any, arguments: dict[str, Any], result: Tensor) -> Tensor:
        name = op_name(func)
        count = min(result.numel(), POOL_SIZE)
        if "device" in argument_names(func):
            arguments["device"] = torch.device("cpu")
        if name in _FACTORIES and "size" in arguments:
            arguments["size"] = [count]
        elif name in _OVERWRITES or name.removesuffix("_like") in _FACTORIES:
            arguments["self"] = torch.empty(count, dtype=arguments["self"].dtype, device="cpu")
        elif name in _ALONG_ROWS and arguments.get("dim") is not None:
            return _resample(self._along_rows(func, arguments), count)
        # Not every in-place op is tagged as pointwise, but its out-of-place variant is.
        elif name not in _ELEMENTWISE and not is_pointwise(out_of_place(func) or func):
            raise _Unknown
        return func(**tree_map_only(Tensor, lambda tensor: self._draw(tensor, count), arguments))

    def _along_rows(self, func: Any, arguments: dict[str, Any]) -> Tensor:
        """A few rows of the true length."""
        operand, dim = arguments["self"], arguments["dim"]
        length = torch.Size(operand.shape[axis] for axis in ([dim] if isinstance(dim, int) else dim)).numel()
        if not 1 < length <= 16 * POOL_SIZE:
            raise _Unknown
        rows = self._draw(operand, max(POOL_SIZE // length, 1) * length).view(-1, length)
        return func(**arguments | {"self": rows, "dim": 1 if isinstance(dim, int) else [1]}).flatten()

    def _within_storage(self, result: Tensor, pool: Tensor) -> Tensor:
        """A write to a slice, such as an embedding's padding row, changes only its share of the pool."""
        stored = result.untyped_storage().nbytes() // result.element_size()
        if result.numel() >= stored:
            return pool
        whole = self._draw(result, min(stored, POOL_SIZE))
        share = len(whole) * result.numel() // stored
        whole[torch.randperm(len(whole), device="cpu")[:share]] = _resample(pool, share)
        return whole


def _tensors(problem: Problem, device: str, seed: int) -> dict[str, Tensor]:
    model = problem.model(device, seed)
    tensors = {**model.state_dict(), **dict(model.named_buffers())}
    tensors |= named_inputs(model, problem.inputs(device, seed))
    return {name: pairs_as_bytes(x.detach()) for name, x in tensors.items() if isinstance(x, Tensor)}


def _replay(problem: Problem, seed: int) -> dict[str, Tensor | None]:
    with _Pools() as pools:
        tensors = _tensors(problem, "meta", seed)
    found = {name: pools.get(tensor) for name, tensor in tensors.items()}
    # What is made from a value that was read cannot be repeated on pools.
    if problem.reads_inputs:
        found |= dict.fromkeys(named_inputs(problem.model("meta"), problem.inputs("meta", seed)))
    return found


def _alike(pool: Tensor | None, values: Tensor) -> bool:
    if pool is None or len(pool) < 256 or pool.is_complex():
        return pool is not None
    (spread, mean), (true_spread, true_mean) = (torch.std_mean(t.double()) for t in (pool, values))
    return bool(abs(spread - true_spread) + abs(mean - true_mean) <= 0.3 * (true_spread + abs(true_mean)))


def sample_values(problem: Problem, seed: int) -> dict[str, Tensor]:
    """A shuffled 1-D pool for each input, by argument name, and each weight, by state_dict key.

    A tensor whose making cannot be repeated on pools gets its values in the shrunken problem.
    """
    pools = _replay(problem, seed)
    try:
        small = shrink(problem)
    except InputError:
        if any(pool is None for pool in pools.values()):
            raise
    else:
        # Some initialisers do nothing on the meta device. The shrunken problem shows where that misleads.
        small_pools = _replay(small, seed)
        for name, values in _tensors(small, "cpu", seed).items():
            if small == problem or pools[name] is None or not _alike(small_pools[name], values):
                pools[name] = values.flatten()
    generator = torch.Generator().manual_seed(seed)
    return {
        name: pool[torch.randperm(len(pool), generator=generator)[:POOL_SIZE]]
        for name, pool in pools.items()
        if pool is not None
    }
