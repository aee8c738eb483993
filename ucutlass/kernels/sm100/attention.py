"""The attention stage on tcgen05.mma and TMA. Its logic is in sm100_attention.cuh."""

from collections.abc import Iterator

from ucutlass.codegen.attention_config import AttentionConfig
from ucutlass.codegen.attention_tma import TmaAttentionTemplate
from ucutlass.codegen.rules import Rule
from ucutlass.language import ir
from ucutlass.language.kinds.attention import MAX_HEAD, AttentionStage

# Tensor memory has a lane for each row of a product, and this many columns. A warp reads 32 at a time.
LANES, COLUMNS, COLUMNS_AT_ONCE = 128, 512, 32
# From sm100_attention.cuh: seven barriers besides those of the stages, and the address of tensor memory.
BARRIER_BYTES = 64
# A thread's registers for the positions, peaks and totals of a second band of 128 rows.
BAND_REGISTERS = 16


class Sm100AttentionConfig(AttentionConfig):
    on_tcgen05 = True

    @property
    def rows_at_once(self) -> int:
        return LANES

    def shared_bytes(self, stages: int) -> int:
        return super().shared_bytes(stages) + BARRIER_BYTES

    @property
    def held_sums(self) -> int:
        """Sums stay in tensor memory unless they are promoted, and pass through registers in pieces."""
        bands = self.rows // LANES
        return bands * self.tiles.width // 2 * self.promotes + COLUMNS_AT_ONCE + (bands - 1) * BAND_REGISTERS


class Sm100Attention(TmaAttentionTemplate):
    header, kernel, config_type = "sm100_attention.cuh", "Sm100Attention<Config>", Sm100AttentionConfig
    heights, widths = (2 * LANES, LANES), tuple(range(COLUMNS_AT_ONCE, MAX_HEAD + 1, COLUMNS_AT_ONCE))

    def accepts(self, stage: AttentionStage) -> bool:
        """It also leaves tiles that are lower or shorter than its own to the kernel on mma.sync."""
        tile = stage.node.options.tile
        is_small = tile and (tile[0] < min(self.heights) or tile[1] < min(self.lengths))
        return super().accepts(stage) and not is_small

    def _rules(self, config: AttentionConfig, card: ir.Target) -> Iterator[Rule]:
        columns = 2 * config.keys + config.rows // LANES * config.tiles.width
        yield Rule(
            "tile",
            columns <= COLUMNS,
            f"the scores and sums of this tile need {columns} columns of tensor memory; a B200 has {COLUMNS}",
            f"use {LANES} rows"
            + ", or fewer keys" * (columns - 2 * (config.keys - min(self.lengths)) <= COLUMNS),
        )
        yield from super()._rules(config, card)

    def instructions(self, config: AttentionConfig) -> str:
        return f"  static constexpr auto kFormat = cute::UMMA::F16F32Format::{config.mode.element.upper()};"
