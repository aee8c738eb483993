"""The swapped GEMM as a template. The kernel's logic is in swapped_gemm.cuh and the headers it includes."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace

from ucutlass.codegen.cost import StageCost
from ucutlass.codegen.gemm import GemmKernel, GemmTemplate, Layouts, tile_sizes
from ucutlass.codegen.rules import check
from ucutlass.codegen.scalar_function import ELEMENTS, flag
from ucutlass.codegen.source import CudaTemplate
from ucutlass.codegen.swapped.choice import FEW_ROWS, configs, default_config, is_legal
from ucutlass.codegen.swapped.config import SwappedConfig, problem_of
from ucutlass.codegen.swapped.cost import swapped_cost
from ucutlass.codegen.swapped.rules import option_rules, swapped_rules
from ucutlass.codegen.template import MARGIN, Context, Rounding, TestSize, is_open
from ucutlass.codegen.tiles import MMA_SYNC, mma_k, round_up
from ucutlass.gpus import Gpu
from ucutlass.language import ir
from ucutlass.language.kinds.gemm import GemmStage
from ucutlass.language.kinds.gemm_codes import TABLES
from ucutlass.language.precisions import PRECISIONS

_K_MAJOR = "<cute::SM90::GMMA::Major::K, cute::SM90::GMMA::Major::K>"
WGMMA = {
    "f16": f"16_F32F16F16_RS{_K_MAJOR}",
    "bf16": f"16_F32BF16BF16_RS{_K_MAJOR}",
    "e4m3": "32_F32E4M3E4M3_RS_TN<>",
    "i8": "32_S32S8S8_RS_TN",
}


def _mma(config: SwappedConfig) -> str:
    element = config.mode.element
    if config.uses_wgmma:
        return f"cute::SM90::GMMA::MMA_64x{config.tile[0]}x{WGMMA[element]}"
    return MMA_SYNC.get(element, "E4M3AsHalves")


def _weights(gemm: GemmStage) -> str:
    codes, roles = gemm.codes[1], dict(gemm.codes[1].tables) if gemm.codes[1] else {}
    kind = "void"
    if codes and gemm.expands:
        integers = f"IntegerCodes<{codes.bits}, {flag(codes.dtype == 'i8')}, {codes.zero}>"
        kind = "E4M3Codes" if codes.dtype == "e4m3" else integers
    table = ELEMENTS[codes.table_dtype if codes else "f32"]
    return f"""  using Codes = {kind};
  using Tables = Affine<{", ".join([table, *(flag(role in roles) for role in TABLES)])}>;"""


class SwappedGemm(GemmTemplate[SwappedConfig]):
    """It runs a stage that dequantises or asks for it, and one of few rows unless the target's other GEMM is
    faster on the card `typical`."""

    cuda, loads = CudaTemplate("swapped_gemm.cuh", "SwappedGemm<Config>"), "aligned"
    gathers = True
    typical: Gpu
    # Whether the other GEMM reads halves that are not K-major, as TMA can.
    other_transposes = False

    @abstractmethod
    def other_seconds(self, stage: GemmStage) -> float:
        """The other GEMM's estimate, which is infinite if it cannot run the stage."""

    def accepts(self, stage: GemmStage) -> bool:
        options, gpu = stage.node.options, self.typical
        if stage.node.groups or not PRECISIONS[stage.precision].on_tensor_cores:
            return False
        if any(stage.codes) or options.schedule == "swapped":
            return True
        if not (is_open(options) and 0 < stage.m <= FEW_ROWS and stage.flops and self.reads_in_place(stage)):
            return False
        config = default_config(
            problem_of(stage), options, ir.Target(gpu.arch, gpu.shared_bytes, gpu.sms), gpu
        )
        return is_legal(config) and self.cost(stage, config, gpu).seconds <= MARGIN * self.other_seconds(
            stage
        )

    def reads_in_place(self, stage: GemmStage) -> bool:
        """False if it would copy an operand in every call that the other GEMM reads as it lies."""
        is_k_major = stage.k_major[0] and (stage.k_major[1] or stage.b_is_param)
        return is_k_major or not (self.other_transposes and stage.dtype in ("f16", "bf16"))

    def _gpu(self, card: ir.Target) -> Gpu:
        return replace(self.typical, sms=card.sms)

    def configure(self, stage: GemmStage, context: Context) -> SwappedConfig:
        options, card = stage.node.options, context.typed.program.target
        config = default_config(problem_of(stage), options, card, self._gpu(card))
        check(stage.node, (*option_rules(options), *swapped_rules(config)))
        return config

    def candidates(
        self, stage: GemmStage, config: SwappedConfig, context: Context, gpu: Gpu
    ) -> Iterator[SwappedConfig]:
        """Each tile with its best split, which takes no other build."""
        options = ir.Options(promotion=stage.node.options.promotion)
        tiles = dict.fromkeys(
            each.tile for each in configs(config.problem, options, config.card, every_k=True)
        )
        best = (
            default_config(config.problem, replace(options, tile=tile), config.card, gpu) for tile in tiles
        )
        return filter(is_legal, best)

    def strip_columns(self, gemm: GemmStage, config: SwappedConfig) -> int:
        return config.problem.strip

    def instantiate(self, gemm: GemmStage, config: SwappedConfig, layouts: Layouts) -> GemmKernel:
        (m, n, _), problem = config.tile, config.problem
        members = f"""  using Element = {ELEMENTS[config.mode.element]};
  using Mma = {_mma(config)};
  static constexpr bool kWgmma = {flag(config.uses_wgmma)}, kSplit = {flag(config.mode.parts == 2)};
  static constexpr bool kKeepsIntegers = {flag(gemm.keeps_integers)};

{_weights(gemm)}
  static constexpr int kWeightBits = {config.weight_bits};
  static constexpr int kGroup = {problem.group}, kGranule = {config.granule};
  static constexpr bool kScalesA = {flag(problem.scales_a)};

  static constexpr int kM = {m}, kN = {n}, kK = {config.k_per_tile};
  static constexpr int kThreads = {config.threads}, kResident = {config.resident};
  static constexpr int kStages = {config.stages}, kSharedBytes = {config.shared_bytes};
  static constexpr int kPromoteTiles = {config.promotion // config.k_per_tile};
  static constexpr bool kClustered = {flag(config.cluster > 1)}, kHasPartials = {flag(config.has_partials)};

  static constexpr int kStrip = {problem.strip};
  using Fused = Function;"""
        return GemmKernel(members, sizes=(config.split, config.cluster), k=gemm.k_dim)

    def cost(self, stage: GemmStage, config: SwappedConfig, gpu: Gpu) -> StageCost:
        return swapped_cost(stage.name, config, gpu)

    def launches(self, config: SwappedConfig) -> int:
        return 1 + config.has_partials

    def rounding(self, stage: GemmStage, config: SwappedConfig) -> Rounding:
        """The parts of K are added in fp32, as promoted sums are."""
        parts = round_up(config.part_length, config.k_per_tile) * (config.split > 1)
        promotion, block = config.promotion or parts, mma_k(config.tensor_precision)
        if config.card.arch == "sm_80":
            return Rounding(config.precision, 24, block // 2, promotion)
        return Rounding(config.precision, 13 if config.tensor_precision == "fp8" else 25, block, promotion)

    def test_sizes(self, stage: GemmStage, config: SwappedConfig) -> Iterator[TestSize]:
        yield from tile_sizes(stage, *config.tile[:2])
        for path, count in (("a second k-tile", 1), *config.mainloop_paths()):
            yield TestSize(path, (stage.k_dim,), count * config.k_per_tile * config.split)
        if group := config.problem.group:
            yield TestSize("a second group", (stage.k_dim,), group)
