"""The configuration of an attention kernel, and the shared memory and registers that it takes."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ucutlass.codegen.tiles import round_up
from ucutlass.language import ir
from ucutlass.language.precisions import PRECISIONS, Precision

# The widths of a swizzled panel of a tile, in bytes.
PANELS = (128, 64, 32)
MAX_STAGES = 8
MAX_SPLIT = 256
# Of a thread's registers, those that may hold scores, weights and sums. The others hold addresses and rows.
MOST_VALUES = 192


class Tiles(NamedTuple):
    """How a template lays out its tiles: the columns of values, and the bytes across a panel of each tile."""

    width: int
    key_panel: int
    value_panel: int


@dataclass(frozen=True)
class AttentionConfig:
    """A block has `rows` rows, takes `keys` keys at a time, and holds queries and keys of up to `depth`.

    `split` blocks share the keys of those rows. `is_warp_level` says that each warp reads whole tiles,
    and `reads_by_key` that a score loads an element of a tensor, such as a bias.
    """

    precision: str
    rows: int
    keys: int
    depth: int
    stages: int
    split: int
    tiles: Tiles
    is_warp_level: bool
    reads_by_key: bool

    on_tcgen05: ClassVar[bool] = False

    @property
    def options(self) -> ir.Options:
        tile = (self.rows, self.keys, self.depth)
        return ir.Options(self.precision, tile=tile, stages=self.stages, split=self.split)

    @property
    def mode(self) -> Precision:
        return PRECISIONS[self.precision]

    @property
    def element_bytes(self) -> int:
        return operand_bytes(self.precision)

    @property
    def promotes(self) -> bool:
        """Whether each tile's sums are added on the CUDA cores, so that the truncation does not build up."""
        return self.mode.parts == 2

    @property
    def key_bytes(self) -> int:
        """Those of one key or query in shared memory."""
        return round_up(self.depth * self.element_bytes, self.tiles.key_panel)

    @property
    def stage_bytes(self) -> int:
        return self.keys * (self.key_bytes + self.tiles.width * self.element_bytes)

    @property
    def rows_at_once(self) -> int:
        """Those that one read of a tile from shared memory serves, on wgmma, mma.sync or the CUDA cores."""
        return 64 if not self.is_warp_level else 16 if self.mode.on_tensor_cores else 8

    def shared_bytes(self, stages: int) -> int:
        """With the four barriers of each stage."""
        return self.rows * self.key_bytes + stages * (self.stage_bytes + 32 * (not self.is_warp_level))

    @property
    def held_sums(self) -> int:
        """A thread's registers for sums. wgmma promotes a whole tile at once."""
        return self.tiles.width // 2 * (2 if self.promotes and not self.is_warp_level else 1)

    @property
    def held_values(self) -> int:
        """A thread's registers for sums, scores and weights.

        A score that loads holds its address too, and about half of them their elements.
        """
        loads = self.keys * 5 // 4 * self.reads_by_key
        return self.held_sums + self.keys // 2 + self.keys * self.mode.parts // 4 + loads


def operand_bytes(precision: str) -> int:
    """Of one element, with both its parts in bf16x3."""
    mode = PRECISIONS[precision]
    return ir.DTYPES[mode.element].size * mode.parts


def widest_panel(row_bytes: int) -> int:
    """The widest that a row fills a whole number of."""
    return next((panel for panel in PANELS if row_bytes % panel == 0), PANELS[-1])
