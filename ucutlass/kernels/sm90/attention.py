"""The attention stage on wgmma and TMA. Its logic is in sm90_attention.cuh."""

from ucutlass.codegen.attention_config import AttentionConfig
from ucutlass.codegen.attention_tma import TmaAttentionTemplate

# The columns of the wgmma instructions that CUTLASS has without its extended shapes.
WIDTHS = (16, 32, 64, 96, 128, 192, 256)


class Sm90Attention(TmaAttentionTemplate):
    header, kernel = "sm90_attention.cuh", "Sm90Attention<Config>"
    heights, widths = (128, 64), WIDTHS

    def instructions(self, config: AttentionConfig) -> str:
        gmma, types = "cute::SM90::GMMA", "F32" + 2 * config.mode.element.upper()
        return f"""  using Major = {gmma}::Major;
  using ScoreMma = {gmma}::MMA_64x{config.keys}x16_{types}_SS<Major::K, Major::K>;
  using ValueMma = {gmma}::MMA_64x{config.tiles.width}x16_{types}_RS<Major::K, Major::MN>;"""
