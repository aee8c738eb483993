"""The table of targets, and the choice of one for a card."""

import functools
from dataclasses import replace

from ucutlass.codegen.expanded_gemm import ExpandedGemm
from ucutlass.codegen.template import Target
from ucutlass.errors import InputError
from ucutlass.gpus import DEFAULT_GPU, GPUS, Gpu
from ucutlass.kernels import portable, sm80, sm90, sm100
from ucutlass.kernels.sm80.block_scaled import Sm120BlockScaled
from ucutlass.language import ir
from ucutlass.rates import FITTED

# Every card from Ampere on has mma.sync and cp.async.
_EVERYWHERE = (*sm80.TEMPLATES, *portable.TEMPLATES)
_HOPPER = (ExpandedGemm(sm90.TEMPLATES), *sm90.TEMPLATES, *portable.TEMPLATES)
_AMPERE = (ExpandedGemm(sm80.TEMPLATES), *_EVERYWHERE)
TARGETS = [
    Target("sm_90a", frozenset({(9, 0)}), _HOPPER, limits=sm90.LIMITS),
    Target("sm_80", frozenset({(8, 0), (8, 6), (8, 7), (8, 9)}), _AMPERE, has_ptx=True),
    Target("sm_100a", frozenset({(10, 0)}), (*sm100.TEMPLATES, *portable.TEMPLATES)),
    Target("sm_120a", frozenset({(12, 0)}), (Sm120BlockScaled(), *_EVERYWHERE)),
]


def target_row(card: ir.Target) -> Target:
    return next(target for target in TARGETS if target.arch == card.arch)


def choose_target(
    capability: tuple[int, int], shared_bytes: int, sms: int, jit: bool = False
) -> ir.Target | None:
    """With `jit`, a card that has no target of its own gets the PTX of an older one."""
    native = (target for target in TARGETS if capability in target.runs_on)
    older = (target for target in TARGETS if jit and target.has_ptx and capability > min(target.runs_on))
    target = next(native, None) or next(older, None)
    return ir.Target(target.arch, *(target.limits or (shared_bytes, sms))) if target else None


def is_supported(gpu: Gpu) -> bool:
    return choose_target(gpu.capability, gpu.shared_bytes, gpu.sms) is not None


def target_of(gpu: Gpu) -> ir.Target:
    if target := choose_target(gpu.capability, gpu.shared_bytes, gpu.sms):
        return target
    message = f"kernels are made for {', '.join(t.arch for t in TARGETS)}, and {gpu.name} is {gpu.arch}"
    supported = ", ".join(name for name, known in GPUS.items() if is_supported(known))
    raise InputError(message, f"use --gpu with one of {supported}")


@functools.cache
def typical_gpu(card: ir.Target) -> Gpu:
    """The card by whose estimates defaults are chosen, so that the target alone decides the kernels."""
    alike = [gpu for gpu in GPUS.values() if is_supported(gpu) and target_of(gpu).arch == card.arch]
    fitted = sorted(alike, key=lambda gpu: (target_of(gpu) != card, gpu.name not in FITTED))
    return replace(next(iter(fitted), GPUS[DEFAULT_GPU]), sms=card.sms)


def for_gpu(program: ir.Program, gpu: Gpu) -> ir.Program:
    return replace(program, target=target_of(gpu))
