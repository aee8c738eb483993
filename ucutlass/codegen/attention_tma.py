"""What the attention templates on TMA share: the stages that they run, and the layout of their tiles."""

from ucutlass.codegen.attention import AttentionTemplate
from ucutlass.codegen.attention_config import MOST_VALUES, PANELS, Tiles, operand_bytes, widest_panel
from ucutlass.language.kinds.attention import AttentionStage
from ucutlass.language.precisions import PRECISIONS

# The widest values in bf16x3. Wider ones overfill Hopper's registers, or a B200's shared memory.
MOST_PROMOTED = 128
# Their products have 64 rows or more. Up to this many, warps of 16 rows waste less.
FEW_ROWS = 32


class TmaAttentionTemplate(AttentionTemplate):
    """Values are padded to one of `widths`."""

    lengths, is_warp_level = (128, 96, 64, 32), False
    widths: tuple[int, ...]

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
        width, size = next(each for each in self.widths if each >= width), operand_bytes(precision)
        key_panel = min((panel for panel in PANELS if panel >= depth * size), default=PANELS[0])
        return Tiles(
            width, key_panel, PANELS[-1] if PRECISIONS[precision].parts == 2 else widest_panel(width * size)
        )
