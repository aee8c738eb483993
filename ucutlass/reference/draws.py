"""The random numbers of our kernels, and a way to make PyTorch draw the same ones."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ucutlass.language.ops import NORMAL_DRAWS, SEEDS, UNIFORM_DRAWS

_WORD = 2**32 - 1


def philox(seed: Tensor, counter: Tensor) -> tuple[Tensor, Tensor]:
    """The two words of Philox2x32-10 (Salmon et al., 2011). The seed's upper half offsets the counter's."""
    seed, counter = seed.long(), counter.long()
    key, left, right = seed & _WORD, counter & _WORD, ((counter >> 32) + (seed >> 32)) & _WORD
    for _ in range(10):
        product = left * 0xD256D193
        left, right = (product >> 32) & _WORD ^ key ^ right, product & _WORD
        key = (key + 0x9E3779B9) & _WORD
    return left, right


def keeps(seed: Tensor, counter: Tensor, p: float) -> Tensor:
    """Whether a dropout of this probability keeps an element. As in a kernel, `p` is an fp32 number."""
    return philox(seed, counter)[0] >> 8 >= math.ceil(float(np.float32(p)) * 2**24)


def draw_uniform(seed: Tensor, counter: Tensor) -> Tensor:
    """A multiple of 2^-24 in [0, 1)."""
    return (philox(seed, counter)[0] >> 8).double() / 2**24


def draw_normal(seed: Tensor, counter: Tensor) -> Tensor:
    """A standard normal number, by Box and Muller's transform of both words."""
    left, right = (word.double() for word in philox(seed, counter))
    return (-2 * ((left + 0.5) / 2**32).log()).sqrt() * (right * (math.pi / 2**31)).cos()


# The meanings of the ops that draw.
DRAWS: dict[str, Callable[..., Tensor]] = {op.__name__: op for op in (keeps, draw_uniform, draw_normal)}


def largest_below(bound: float, dtype: torch.dtype) -> float:
    """What a uniform draw becomes if it would round to the end of its range, which is excluded."""
    end, downwards = torch.tensor([bound, -math.inf], dtype=dtype, device="cpu")
    return end.nextafter(downwards).item()


class _OurDraws(TorchDispatchMode):
    """A dropout is `bernoulli_` on a CPU, and mostly `native_dropout` on a GPU."""

    def __init__(self, device: torch.device | None) -> None:
        super().__init__()
        self.device = device

    def numbered(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """A new seed, and the numbers of the elements."""
        seed = torch.randint(SEEDS, (), device=self.device or like.device).to(like.device)
        return seed, torch.arange(like.numel(), device=like.device).view(like.shape)

    def filled(self, name: str, result: Tensor, given: dict[str, Any]) -> Tensor:
        if name in NORMAL_DRAWS:
            return result.copy_(
                draw_normal(*self.numbered(result)) * given.get("std", 1) + given.get("mean", 0)
            )
        low, high = given.get("from", 0), given.get("to", 1)
        result.copy_(draw_uniform(*self.numbered(result)) * (high - low) + low)
        return result.clamp_(max=largest_below(high, result.dtype)) if low < high else result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func._schema.name.removeprefix("aten::")
        if kwargs.get("generator"):
            return func(*args, **kwargs)
        if func is torch.ops.aten.bernoulli_.float:
            return args[0].copy_(keeps(*self.numbered(args[0]), 1 - (*args, 0.5)[1]))
        if func is torch.ops.aten.native_dropout.default and args[2] is not False and args[1] < 1:
            mask = keeps(*self.numbered(args[0]), args[1])
            return args[0] * mask * (1 / (1 - args[1])), mask
        if name not in NORMAL_DRAWS and name not in UNIFORM_DRAWS:
            return func(*args, **kwargs)
        # PyTorch's own op checks the arguments and lays the result out. It must not move the generators on.
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            result = func(*args, **kwargs)
        given = dict(zip((item.name for item in func._schema.arguments), args, strict=False)) | kwargs
        return self.filled(name, result, given) if result.is_floating_point() else func(*args, **kwargs)


@contextmanager
def held_draws(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seeds torch, and has its dropouts and draws take a seed and then numbers as a planned program does.

    A program takes every seed from its `device`, even where the model draws on the CPU and then copies.
    """
    torch.manual_seed(seed)
    with _OurDraws(device):
        yield
