"""Proposes settings of the tuning options, best estimate first. It compiles nothing itself."""

from collections.abc import Iterator

from ucutlass.codegen.template import Config
from ucutlass.compiler.lowering import Lowered, Scheduled
from ucutlass.compiler.rivals import rivals
from ucutlass.compiler.targets import target_row
from ucutlass.gpus import Gpu
from ucutlass.language import ir
from ucutlass.transforms.options import with_configs
from ucutlass.transforms.regions import single_stages


def ranked_configs(scheduled: Scheduled, gpu: Gpu) -> list[tuple[float, Config]]:
    """The stage's configuration, its template's candidates and its rivals, each after its score."""
    stage, template, typed = scheduled.stage, scheduled.template, scheduled.context.typed
    ranked = template.ranked(stage, scheduled.config, scheduled.context, gpu)
    if not template.handicap:
        return ranked
    untuned = stage.with_options(ir.Options(precision=stage.node.options.precision))
    others = rivals(target_row(typed.program.target), untuned, typed, gpu)
    ranked += [
        (each.score / template.handicap, each.config) for each in others if each.template is not template
    ]
    return sorted(ranked, key=lambda entry: entry[0])


def candidates(lowered: Lowered, gpu: Gpu) -> Iterator[ir.Program]:
    """Every stage at its best, then one stage at a time at its next best.

    Work on weights is left as it is, and so is a stage without a launch.
    Equal stages, as of repeated layers, share one setting.
    """
    equals: dict[object, list[str]] = {}
    for region in single_stages(lowered.typed):
        name = region.program.stages[0].name
        if name not in lowered.absorbed:
            equals.setdefault((region.key, lowered.stages[name].config), []).append(name)
    groups = [(names, lowered.stages[names[0]]) for names in equals.values()]
    ranked = [(names, ranked_configs(first, gpu)) for names, first in groups if not first.is_constant]
    best = lowered.configs | {name: entries[0][1] for names, entries in ranked for name in names}
    yield with_configs(lowered.program, best)
    changes = [
        (score - entries[0][0], names, config) for names, entries in ranked for score, config in entries[1:]
    ]
    for _, names, config in sorted(changes, key=lambda change: change[0]):
        yield with_configs(lowered.program, best | dict.fromkeys(names, config))
