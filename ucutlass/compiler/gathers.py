"""Finds the maps that only pick rows for GEMMs, and lets those read the table if that is estimated faster."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ucutlass.codegen.gather import Gather
from ucutlass.codegen.layouts import ROW_ALIGNMENT
from ucutlass.codegen.template import Context, Target, Template, is_open
from ucutlass.compiler.rivals import copy_seconds
from ucutlass.compiler.uses import Uses
from ucutlass.errors import ProgramError
from ucutlass.gpus import Gpu
from ucutlass.language import ir
from ucutlass.language.kinds.map import MapStage
from ucutlass.language.ops import INDEX, POSITION
from ucutlass.language.stages import Typed, TypedStage
from ucutlass.language.terms import reachable


class Choice(NamedTuple):
    """How a stage runs."""

    stage: TypedStage
    template: Template[Any, Any]
    gather: Gather | None = None

    def seconds(self, context: Context, gpu: Gpu) -> float:
        """With the copies that it needs."""
        stage, template, typed = self.stage, self.template, context.typed
        config = template.choose(stage, context, gpu)
        cost = template.cost(stage, config, gpu)
        if self.gather:
            cost = self.gather.cost(cost, stage, config.options, typed, gpu)
        return cost.seconds + copy_seconds(template, stage, typed, gpu)


def _gather_of(stage: TypedStage, typed: Typed) -> Gather | None:
    """Of a map that stores rows of an aligned matrix as they are, one for each integer of a tensor."""
    if not isinstance(stage, MapStage) or stage.node.stores_more or stage.node.sizes or stage.reductions:
        return None
    ((_, type, term, _),) = stage.outputs
    if term.op != INDEX or term.axes != (None, -1) or typed.types[term.name].dtype != type.dtype:
        return None
    indices, *others = [x for x in reachable(term.indices) if x.reads or x.op == POSITION] or [term]
    if others or (indices.op, indices.kind, indices.shape) != ("load", "int", (*type.shape[:-1], 1)):
        return None
    pitch, step = typed.strides[term.name]
    is_aligned = step == 1 and pitch > 0 and pitch * ir.DTYPES[type.dtype].size % ROW_ALIGNMENT == 0
    is_plain = not any(x.op in ("triu", "tril") for x in stage.terms) and not type.channels_last
    return Gather(term.name, indices, term.indices[0]) if is_aligned and is_plain else None


def _gathering(usual: Choice, name: str, gather: Gather, typed: Typed, target: Target) -> Choice | None:
    """TMA cannot gather, so a stage that names no tuning option may take the swapped schedule."""
    stage, template, options = usual.stage, usual.template, usual.stage.node.options
    if not template.can_gather(stage, typed, name) and is_open(options):
        stage = stage.with_options(replace(options, schedule="swapped"))
        template = target.template_for(stage)
    return Choice(stage, template, gather) if template.can_gather(stage, typed, name) else None


def fused_gathers(
    typed: Typed, uses: Uses, choices: Mapping[str, Choice], target: Target, gpu: Gpu
) -> Iterator[tuple[str, dict[str, Choice]]]:
    """Each map that needs no launch, with the way in which each of its readers then runs."""
    for name, stage in typed.stages.items():
        gather, readers = _gather_of(stage, typed), sorted(uses.readers[name])
        if not (gather and readers and choices.keys() >= {name, *readers}) or uses.is_weight(name):
            continue
        if name in uses.exposed or uses.synonyms(name) != [name]:
            continue
        # The GEMM reads the table and the indices later than the map would.
        if any(map(uses.may_change, (name, gather.table, gather.indices.name))):
            continue
        # A stage that breaks a rule is reported when it is lowered.
        with contextlib.suppress(ProgramError):
            tried = {each: _gathering(choices[each], name, gather, typed, target) for each in readers}
            fused = {each: choice for each, choice in tried.items() if choice}
            if len(fused) == len(readers):
                context = Context(typed, {name: [None]}, may_write=False, comment="")
                stored = sum(choices[each].seconds(context, gpu) for each in (name, *readers))
                if sum(choice.seconds(context, gpu) for choice in fused.values()) < stored:
                    yield name, fused
