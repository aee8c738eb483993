"""Chooses among the templates that compete for a stage, by their estimates with the copies that they need."""

import contextlib
import math
from typing import Any, NamedTuple

from ucutlass.codegen.cost import streaming_cost
from ucutlass.codegen.template import Context, Target, Template
from ucutlass.errors import ProgramError
from ucutlass.gpus import Gpu
from ucutlass.language import ir
from ucutlass.language.stages import Typed, TypedStage


class Rival(NamedTuple):
    """`score` is in seconds."""

    score: float
    template: Template[Any, Any]
    config: Any


def copy_seconds(template: Template[Any, Any], stage: TypedStage, typed: Typed, gpu: Gpu) -> float:
    """Weights are packed only once."""
    seconds = 0.0
    for read in template.reads(stage, typed):
        if read.layout and typed.roots.get(read.tensor, read.tensor) not in typed.weights.origins:
            type, packed = typed.types[read.tensor], ir.DTYPES[read.layout.element].size << read.layout.split
            moved = math.prod(typed.program.sizes(type.shape)) * (ir.DTYPES[type.dtype].size + packed)
            seconds += streaming_cost(stage.name, "copy", moved, gpu).seconds
    return seconds


def competing(target: Target, stage: TypedStage) -> list[Template[Any, Any]]:
    return [
        each for each in target.templates if each.kind == stage.kind and each.handicap and each.accepts(stage)
    ]


def rivals(target: Target, stage: TypedStage, typed: Typed, gpu: Gpu) -> list[Rival]:
    """Each competing template that can run the stage, with its choice of a configuration."""
    found, context = [], Context(typed, {}, may_write=False, comment="")
    for template in competing(target, stage):
        with contextlib.suppress(ProgramError):
            config = template.choose(stage, context, gpu)
            seconds = template.cost(stage, config, gpu).seconds + copy_seconds(template, stage, typed, gpu)
            found.append(Rival(seconds * (template.handicap or 1), template, config))
    return found


def best_template(target: Target, stage: TypedStage, typed: Typed, gpu: Gpu) -> Template[Any, Any]:
    """The first template that accepts the stage, unless one that competes with it is better."""
    first = target.template_for(stage)
    if not first.handicap or len(competing(target, stage)) == 1:
        return first
    found = rivals(target, stage, typed, gpu)
    return min(found, key=lambda each: each.score).template if found else first
