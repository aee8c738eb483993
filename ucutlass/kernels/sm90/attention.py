"""The attention stage on wgmma and TMA. Its logic is in sm90_attention.cuh."""

from ucutlass.codegen.attention import AttentionTemplate
from ucutlass.codegen.attention_config import (
    MOST_VALUES,
    PANELS,
    AttentionConfig,
    Tiles,
    operand_bytes,
    widest_panel,
)
from ucutlass.language.kinds.attention import AttentionStage
from ucutlass.language.precisions import PRECISIONS

# The columns of the wgmma instructions that CUTLASS has without its extended shapes.
WIDTHS = (16, 32, 64, 96, 128, 192, 256)
# With promotion a thread holds its sums twice.
MOST_PROMOTED = 128
# A wgmma has 64 rows. Up to this many, warps of 16 rows waste less.
FEW_ROWS = 32


class Sm90Attention(AttentionTemplate):
    header, kernel, is_warp_level = "sm90_attention.cuh", "Sm90Attention<Config>", False
    heights, lengths = (128, 64), (128, 96, 64, 32)

    def accepts(self, stage: AttentionStage) -> bool:
        """Few rows, keys in pages, and what no tile has the registers for go to the kernel on mma.sync."""
        mode, tile = PRECISIONS[stage.precision], stage.node.options.tile
        fits = mode.parts == 1 or stage.count(stage.axes.width) <= MOST_PROMOTED
        has_rows = (tile[0] if tile else stage.work.m) > FEW_ROWS
        if not (mode.on_tensor_cores and fits and has_rows) or stage.node.table:
            return False
        return self._with_tile(stage, self._smallest(stage)).held_values <= MOST_VALUES

    def tiles(self, precision: str, depth: int, width: int) -> Tiles:
        """Keys take whole panels, which TMA fills with zeros. In bf16x3 a panel of values holds one part."""
        width, size = next(each for each in WIDTHS if each >= width), operand_bytes(precision)
        key_panel = min((panel for panel in PANELS if panel >= depth * size), default=PANELS[0])
        return Tiles(
            width, key_panel, PANELS[-1] if PRECISIONS[precision].parts == 2 else widest_panel(width * size)
        )

    def instructions(self, config: AttentionConfig) -> str:
        gmma, types = "cute::SM90::GMMA", "F32" + 2 * config.mode.element.upper()
        return f"""  using Major = {gmma}::Major;
  using ScoreMma = {gmma}::MMA_64x{config.keys}x16_{types}_SS<Major::K, Major::K>;
  using ValueMma = {gmma}::MMA_64x{config.tiles.width}x16_{types}_RS<Major::K, Major::MN>;"""
