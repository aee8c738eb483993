"""What every template of the attention stage shares: its defaults and rules, its operands and its launch."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace

from ucutlass.codegen.attention_config import MAX_SPLIT, MAX_STAGES, MOST_VALUES, AttentionConfig, Tiles
from ucutlass.codegen.attention_cost import attention_cost, resident_blocks, tiles_of_blocks
from ucutlass.codegen.attention_steps import StepFunctions, tensors_read
from ucutlass.codegen.cost import StageCost
from ucutlass.codegen.encoding import encode_scalar, product_of, split_length
from ucutlass.codegen.layouts import ROW_ALIGNMENT, PackedLayout
from ucutlass.codegen.rules import Rule, check
from ucutlass.codegen.scalar_function import ELEMENTS, flag
from ucutlass.codegen.source import TranslationUnit
from ucutlass.codegen.subscripts import checked_indices
from ucutlass.codegen.template import Context, Emitted, Read, Rounding, Template, TestSize
from ucutlass.codegen.tiles import given, mma_k, round_up
from ucutlass.gpus import Gpu
from ucutlass.language import ir
from ucutlass.language.kinds.attention import MAX_HEAD, AttentionStage
from ucutlass.language.precisions import PRECISIONS
from ucutlass.language.stages import Typed
from ucutlass.language.terms import padded, reachable
from ucutlass.runtime.plan import Expression, LaunchArguments, Operand

# A limit on keys may be worked out in fp32, which holds every position up to this.
MAX_LENGTH = 2**24
# A part of the keys should be long enough to pay for its block's start and its partial result.
LEAST_PART = 256


def _either(choices: tuple[int, ...]) -> str:
    return f"{', '.join(map(str, sorted(choices)[:-1]))} or {max(choices)}"


def _size_checks(stage: AttentionStage, config: AttentionConfig, group: Expression) -> list[list[Expression]]:
    """What the kernel needs of the sizes of a call."""
    axes, again = stage.axes, "optimize again at that size, with --set"
    limits: dict[str, tuple[Expression, int, str]] = {
        "elements in a head of keys": (axes.depth, config.depth, again),
        "elements in a head of values": (axes.width, config.tiles.width, again),
        "keys": (product_of(axes.keys), MAX_LENGTH, "use fewer"),
        "queries for each head of keys": (["mul", group, axes.queries], MAX_LENGTH, "use fewer"),
    }
    shared = (
        "the heads of the keys do not divide those of the queries",
        "give each the same number of queries",
    )
    checks: list[list[Expression]] = [[axes.heads, ["mul", group, axes.shared_heads], *shared]]
    for what, (size, most, fix) in limits.items():
        cause = f"the kernel of {stage.name} takes at most {most:,} {what}"
        checks.append([0, ["floor_divide", size, most + 1], cause, fix])
    return checks


class AttentionTemplate(Template[AttentionStage, AttentionConfig]):
    """Its tiles have one of `heights` rows and one of `lengths` keys, the usual ones first.

    It runs the C++ type `kernel` from `header`. With `is_warp_level`, each warp multiplies on its own.
    """

    kind, margin = "attention", 1.03
    header: str
    kernel: str
    heights: tuple[int, ...]
    lengths: tuple[int, ...]
    is_warp_level: bool
    config_type = AttentionConfig

    @abstractmethod
    def tiles(self, precision: str, depth: int, width: int) -> Tiles:
        """For keys that are padded to `depth`, and values of `width`."""

    @abstractmethod
    def instructions(self, config: AttentionConfig) -> str:
        """The members of `Config` that name its MMA instructions."""

    def _stored(self, stage: AttentionStage, typed: Typed, name: str) -> Read:
        """Keys and values are read where they lie, if their rows are aligned and of the mode's type."""
        mode, type = PRECISIONS[stage.precision], typed.types[name]
        *pitches, step = (
            stride * (size > 1)
            for size, stride in zip(typed.program.extents(type.shape), typed.strides[name], strict=True)
        )
        is_aligned = not any(pitch * ir.DTYPES[type.dtype].size % ROW_ALIGNMENT for pitch in pitches)
        is_ready = is_aligned and step <= 1 and mode.element == type.dtype
        return Read(name, None if is_ready else PackedLayout(mode.element, mode.parts == 2))

    def reads(self, stage: AttentionStage, typed: Typed) -> list[Read]:
        node = stage.node
        plain = [node.table.name] if node.table else []
        stored = (self._stored(stage, typed, name.name) for name in (node.k, node.v))
        return [*stored, *map(Read, plain + tensors_read(stage))]

    def _with_tile(self, stage: AttentionStage, tile: tuple[int, int, int]) -> AttentionConfig:
        tiles = self.tiles(stage.precision, tile[2], stage.count(stage.axes.width))
        loads = any(term.reads and term.shape[-1:] not in ((), (1,)) for term in reachable([stage.score]))
        return self.config_type(stage.precision, *tile, 2, 1, tiles, self.is_warp_level, loads)

    def _smallest(self, stage: AttentionStage) -> tuple[int, int, int]:
        return self.heights[-1], self.lengths[-1], round_up(stage.count(stage.axes.depth), 16)

    def _fitting(self, stage: AttentionStage, card: ir.Target) -> list[AttentionConfig]:
        """The tiles that fit the card, the usual one first. No tile is much higher than the stage."""
        highest = min((height for height in self.heights if height >= stage.work.m), default=math.inf)
        depth = round_up(stage.count(stage.axes.depth), 16)
        tiles = itertools.product((height for height in self.heights if height <= highest), self.lengths)
        configs = (self._with_tile(stage, (*tile, depth)) for tile in tiles)
        return [config for config in configs if all(rule.holds for rule in self._rules(config, card))]

    def _split(self, stage: AttentionStage, config: AttentionConfig, card: ir.Target) -> int:
        """As many parts as fill the card once."""
        tiles, blocks = tiles_of_blocks(stage, config)
        room = card.sms * resident_blocks(config, card.shared_bytes)
        return max(1, min(room // blocks, max(tiles) * config.keys // LEAST_PART, MAX_SPLIT))

    def _shape_rules(self, stage: AttentionStage, tile: tuple[int, int, int]) -> Iterator[Rule]:
        depth, work = stage.count(stage.axes.depth), stage.work
        yield Rule(
            "",
            min(work) > 0 and max(work.m, work.n) <= MAX_LENGTH,
            f"attention has {work.m:,} queries for each head of keys, and {work.n:,} keys",
            f"keep both from 1 to {MAX_LENGTH:,}",
        )
        yield Rule(
            "tile",
            tile[0] in self.heights and tile[1] in self.lengths,
            f"this attention has no tile of {tile[0]} rows and {tile[1]} keys",
            f"use {_either(self.heights)} rows, and {_either(self.lengths)} keys",
        )
        yield Rule(
            "tile",
            depth <= tile[2] <= MAX_HEAD and tile[2] % 16 == 0,
            f"a tile's k of {tile[2]} does not hold heads of {depth}",
            f"use a multiple of 16 from {round_up(depth, 16)} to {MAX_HEAD}",
        )

    def _rules(self, config: AttentionConfig, card: ir.Target) -> Iterator[Rule]:
        fitting = [n for n in range(2, MAX_STAGES + 1) if config.shared_bytes(n) <= card.shared_bytes]
        yield Rule(
            "tile",
            config.held_values <= MOST_VALUES,
            f"{config.keys} keys at a time need {config.held_values} registers for scores and sums, "
            f"and a thread has {MOST_VALUES} for them",
            "use a tile with fewer keys"
            if config.keys > min(self.lengths)
            else f"use a tile of {min(self.heights)} rows",
        )
        yield Rule(
            "stages tile",
            config.stages in fitting,
            f"{config.stages} stage(s) need {config.shared_bytes(config.stages):,} bytes of shared memory; "
            f"this card has {card.shared_bytes:,}",
            f"use 2 to {fitting[-1]} stages" if fitting else "use a smaller tile",
        )
        message = f"the keys cannot be split among {config.split} blocks"
        yield Rule("split", 1 <= config.split <= MAX_SPLIT, message, f"use 1 to {MAX_SPLIT}")

    def configure(self, stage: AttentionStage, context: Context) -> AttentionConfig:
        options, card = stage.node.options, context.typed.program.target
        usual = next((each.options.tile for each in self._fitting(stage, card)), None)
        tile = options.tile or usual or self._smallest(stage)
        check(stage.node, self._shape_rules(stage, tile))
        config = self._with_tile(stage, tile)
        stages = 3 if self.is_warp_level and 2 * config.shared_bytes(3) <= card.shared_bytes else 2
        config = replace(config, stages=given(options.stages, stages))
        config = replace(config, split=given(options.split, self._split(stage, config, card)))
        check(stage.node, self._rules(config, card))
        return config

    def candidates(
        self, stage: AttentionStage, config: AttentionConfig, context: Context, gpu: Gpu
    ) -> Iterator[AttentionConfig]:
        tiles = [
            c.options.tile
            for c in self._fitting(stage, context.typed.program.target)
            if c.rows <= config.rows
        ]
        splits = dict.fromkeys((None, 1, 2 * config.split) if config.split > 1 else (None,))
        choices = (
            replace(stage.node.options, tile=tile, stages=stages, split=split)
            for tile, stages, split in itertools.product(tiles, (2, 3), splits)
        )
        return self.legal(stage, context, choices)

    def _members(self, stage: AttentionStage, config: AttentionConfig, typed: Typed) -> str:
        table, tiles = stage.node.table, config.tiles
        page = ELEMENTS[typed.types[table.name].dtype] if table else "void"
        return f"""  using Element = {ELEMENTS[config.mode.element]};
  using Output = {ELEMENTS[stage.result.dtype]};
  using Page = {page};
{self.instructions(config)}
  static constexpr int kRows = {config.rows}, kKeys = {config.keys}, kStages = {config.stages};
  static constexpr int kDepth = {config.depth}, kWidth = {tiles.width}, kParts = {config.mode.parts};
  static constexpr int kKeyPanel = {tiles.key_panel}, kValuePanel = {tiles.value_panel};
  static constexpr int kSharedBytes = {config.shared_bytes(config.stages)};
  static constexpr bool kPaged = {flag(table)}, kSplitsKeys = {flag(config.split > 1)};
  static constexpr bool kPromotes = {flag(config.promotes)}, kSoftmax = {flag(stage.softmax)};
  static constexpr bool kZeroIfHidden = {flag(stage.softmax == "safe_softmax")};"""

    def _operands(self, stage: AttentionStage, typed: Typed) -> Iterator[Operand]:
        for name in (stage.node.k, stage.node.v):
            read, (*leading, last) = (
                self._stored(stage, typed, name.name),
                padded(typed.types[name.name].shape, 4),
            )
            length = split_length(last) if read.layout and read.layout.split else last
            yield {"name": read.stored, "view": [*leading, length], "form": "tma"}
        if table := stage.node.table:
            yield {"name": table.name, "view": list(typed.types[table.name].shape)}

    def emit(self, stage: AttentionStage, config: AttentionConfig, context: Context) -> Emitted:
        typed, axes, order = context.typed, stage.axes, stage.order
        steps = StepFunctions(stage, typed)
        code = f"struct Config {{\n{self._members(stage, config, typed)}\n{steps.members}\n}};"
        group: Expression = ["ceil_div", axes.heads, axes.shared_heads]
        keys = product_of(axes.keys)
        checked = {term.name for term in stage.subscripts if checked_indices(term)}
        checked |= {stage.node.k.name} if stage.node.table else set()
        launch: LaunchArguments = {
            "derive": _size_checks(stage, config, group),
            "results": [
                {
                    "name": stage.name,
                    "dtype": ir.DTYPES[stage.result.dtype].torch,
                    "shape": list(stage.result.shape),
                    "order": [order.index(axis) for axis in range(len(order))],
                    "view": [axes.batch, axes.heads, axes.queries, axes.width],
                }
            ],
            "operands": [*self._operands(stage, typed), *steps.operands],
            "sizes": [
                *(axes.batch, axes.shared_heads, group, axes.queries, keys, axes.depth, axes.width),
                *(axes.pages, axes.page, config.split, *steps.lengths),
            ],
            "scalars": [encode_scalar(scalar) for scalar in steps.scalars.values],
            "checks": sorted(checked),
        }
        return Emitted(
            "attention", launch, TranslationUnit(context.comment, (self.header,), code, self.kernel)
        )

    def launches(self, config: AttentionConfig) -> int:
        return 2 if config.split > 1 else 1

    def cost(self, stage: AttentionStage, config: AttentionConfig, gpu: Gpu) -> StageCost:
        return attention_cost(stage, config, gpu)

    def rounding(self, stage: AttentionStage, config: AttentionConfig) -> Rounding:
        """mma.sync is taken for Ampere's, which keeps one bit less and adds half as many products at once."""
        if not config.mode.on_tensor_cores:
            return Rounding()
        coarser = int(self.is_warp_level)
        block = mma_k(config.precision) >> coarser
        return Rounding(config.precision, 25 - coarser, block, config.keys * config.promotes)

    def test_sizes(self, stage: AttentionStage, config: AttentionConfig) -> Iterator[TestSize]:
        axes, group = stage.axes, stage.work.m // stage.count(stage.axes.queries)
        yield TestSize("a second sequence", (axes.batch,), 1)
        yield TestSize("a second head of keys", (axes.shared_heads,), 1)
        yield TestSize("a second tile of rows", (axes.queries,), config.rows // group)
        yield TestSize("a second tile of keys", axes.keys, config.keys)
        yield TestSize(
            "the reuse of a pipeline buffer", axes.keys, config.keys * config.stages * config.split
        )
        yield TestSize("the last columns of keys", (axes.depth,), config.depth - 16)
        yield TestSize(
            "the last columns of values", (axes.width,), round_up(stage.count(axes.width), 16) - 16
        )
