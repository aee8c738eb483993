// A convolution on Hopper, as the implicit GEMM of im2col.cuh.
//
// It is CUTLASS's persistent, warp-specialised GEMM with another producer. CUTLASS's own convolution kernel
// has one tile a block and one descriptor a phase; here one launch does every phase and group, one build
// serves every geometry in 1 to 3 dimensions, and the mainloop can split and promote as a gemm's does.
#pragma once

#include "cute/tensor.hpp"

#include "im2col.cuh"
#include "sm90_launch.cuh"
#include "sm90_mainloop.cuh"

#include "cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_cooperative.hpp"
#include "cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_pingpong.hpp"

namespace ucutlass {

struct PhaseScheduler : cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90 {
  using Stock = cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90;

  struct Params : Stock::Params {
    Phases phases;
  };

  struct WorkTileInfo : Stock::WorkTileInfo {
    int k_tiles;
  };

  Phases const& phases;

  CUTLASS_DEVICE explicit PhaseScheduler(Params const& params) : Stock(params), phases(params.phases) {}

  template <class... Given>
  static Params to_underlying_arguments(Given... given) {
    return {Stock::to_underlying_arguments(given...), {}};
  }

  template <class... Unused>
  CUTLASS_DEVICE WorkTileInfo initial_work_tile_info(Unused...) const {
    auto const work = get_current_work();
    int phase[3];
    phases.split(max(work.M_idx, 0), phase);
    return {work, phases.k_tiles(phase)};
  }

  template <class... Unused>
  CUTLASS_DEVICE auto fetch_next_work(Unused&&...) {
    advance_to_next_work();
    return cute::make_tuple(initial_work_tile_info(), true);
  }

  template <class... Unused>
  static CUTLASS_DEVICE int get_work_k_tile_count(WorkTileInfo const& work, Unused...) {
    return work.k_tiles;
  }
};

}  // namespace ucutlass

template <class Arch, class Tile, class Cluster, uint32_t Stages>
struct cutlass::gemm::kernel::detail::TileSchedulerSelector<ucutlass::PhaseScheduler, Arch, Tile, Cluster,
                                                            Stages> {
  using Scheduler = ucutlass::PhaseScheduler;
};

namespace ucutlass {

template <class Gemm>
struct Im2colMainloop : Gemm {
  using typename Gemm::MainloopPipeline;
  using typename Gemm::PipelineState;
  using typename Gemm::TensorStorage;
  static constexpr int kRows = cute::size<0>(typename Gemm::TileShape{});
  static constexpr int kColumns = cute::size<1>(typename Gemm::TileShape{});
  static constexpr int kDepth = cute::size<2>(typename Gemm::TileShape{});

  struct Params : Im2col<sizeof(typename Gemm::ElementA), kRows, kColumns, kDepth> {
    uint32_t tma_transaction_bytes = Gemm::TmaTransactionBytes;
  };
  using Arguments = Params;

  template <class Shape>
  static Params to_underlying_arguments(Shape const&, Arguments const& arguments, void*) {
    return arguments;
  }

  static CUTLASS_DEVICE void prefetch_tma_descriptors(Params const& params) { params.prefetch(); }

  // The kernel asks these two for their shapes alone.
  template <class Shape>
  CUTLASS_DEVICE auto load_init(Shape const& problem, Params const&) const {
    auto const [m, n, k, l] = problem;
    return cute::make_tuple(
        cute::make_identity_tensor(cute::make_shape(+kRows, +kDepth, m / kRows, k / kDepth, l)),
        cute::make_identity_tensor(cute::make_shape(+kColumns, +kDepth, n, k / kDepth, l)));
  }

  template <class Shapes, class Coordinates, class Unused>
  CUTLASS_DEVICE void load(Params const& p, MainloopPipeline pipeline, PipelineState write, Shapes const&,
                           Coordinates const& tile, Unused, int k_tiles, int, uint32_t,
                           TensorStorage& shared) {
    if (!cute::elect_one_sync()) return;
    int phase[3];
    int const top = p.phases.split(cute::get<0>(tile), phase) * kRows;
    TapWalk<Params> walk(p, phase, cute::get<3>(tile), top, cute::get<1>(tile) * kColumns);
    CUTLASS_PRAGMA_NO_UNROLL
    for (; k_tiles > 0; --k_tiles, ++write) {
      pipeline.producer_acquire(write);
      walk.load_next(shared.smem_A.data() + write.index() * kRows * kDepth,
                     shared.smem_B.data() + write.index() * kColumns * kDepth, pipeline.producer_get_barrier(write));
    }
  }

  template <class Accumulator>
  CUTLASS_DEVICE void mma(MainloopPipeline pipeline, PipelineState read, Accumulator& accumulator,
                          int k_tiles, int thread, TensorStorage& shared, Params const& params) {
    // The consumer reads no parameter.
    Gemm::mma(pipeline, read, accumulator, k_tiles, thread, shared,
              reinterpret_cast<typename Gemm::Params const&>(params));
  }
};

// The epilogue. It stores from registers with the result's own strides, so it writes either layout, and any
// phase, with no shared memory and no further kernel. The function loads its own operands.
template <class Config, class Function>
struct Scatter {
  using Output = typename Config::Output;
  // CUTLASS's kernels want these names, and do nothing with them.
  using ElementC = void;
  using StrideC = cute::Stride<int, int, int>;
  using ElementD = void;
  using StrideD = StrideC;

  struct SharedStorage {};

  struct Params {
    ConvShape<Function::kScalars> shape;
    Phases phases;
  };
  using Arguments = Params;

  template <class Shape>
  static constexpr Params to_underlying_arguments(Shape const&, Arguments const& arguments, void*) {
    return arguments;
  }
  template <class Shape>
  static size_t get_workspace_size(Shape const&, Arguments const&) {
    return 0;
  }

  Params const& params;

  CUTLASS_HOST_DEVICE explicit Scatter(Params const& params) : params(params) {}

  // `sums` is [one wgmma's values, wgmmas down the tile, wgmmas across it].
  template <class Problem, class Tile, class Place, class Sums, class Mma, class Residue>
  CUTLASS_DEVICE void operator()(Problem, Tile, Place place, Sums const& sums, Mma, Residue, int thread,
                                 char*) const {
    constexpr int kRows = cute::size<0>(Tile{}), kColumns = cute::size<1>(Tile{});
    constexpr int kDown = decltype(cute::size<1>(sums))::value;
    constexpr int kWide = kColumns / decltype(cute::size<2>(sums))::value, kSlice = cute::gcd(kWide, 32);
    auto const [m, n, k, group] = place;
    auto const& shape = params.shape;
    int const channel = group * shape.outputs + n * kColumns + thread % 4 * 2;
    int phase[3];
    int const top = params.phases.split(m, phase) * kRows + thread / 32 * 16 + thread % 32 / 4;
    Pixel pixels[kDown][2];
    CUTLASS_PRAGMA_UNROLL
    for (int slot = 0; slot < 2 * kDown; ++slot)
      pixels[slot / 2][slot % 2] = shape.pixel_of_row(top + slot / 2 * (kRows / kDown) + slot % 2 * 8, phase);
    CUTLASS_PRAGMA_UNROLL
    for (int left = 0; left < kColumns; left += kSlice) {
      CUTLASS_PRAGMA_UNROLL
      for (int down = 0; down < kDown; ++down) {
        shape.template store<Function, Output, kSlice / 2>(&sums(left % kWide / 2, down, left / kWide),
                                                           pixels[down], channel + left,
                                                           (group + 1) * shape.outputs);
      }
    }
  }
};

template <class Config, class Function>
struct Conv {
  using Element = typename Config::Element;
  using Tile = typename Config::Tile;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
  using Shape = ConvShape<Function::kScalars>;
  using RowMajor = cutlass::layout::RowMajor;
  static constexpr int kAlignment = 16 / sizeof(Element);

  using CollectiveEpilogue =
      cutlass::epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<Scatter<Config, Function>>;

  using StockMainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element, RowMajor, kAlignment, Element,
      cutlass::layout::ColumnMajor, kAlignment, float, Tile, Cluster,
      cutlass::gemm::collective::StageCount<Config::kStages>,
      std::conditional_t<Config::kCooperative, cutlass::gemm::KernelTmaWarpSpecializedCooperative,
                         cutlass::gemm::KernelTmaWarpSpecializedPingpong>>::CollectiveOp;
  using CollectiveMainloop = Im2colMainloop<Mainloop<StockMainloop, Config::kSplit, Config::kPromoteTiles>>;
  using Loads = typename CollectiveMainloop::Params;
  static constexpr int kRows = CollectiveMainloop::kRows, kDepth = CollectiveMainloop::kDepth;

  // Ping-pong needs every tile to have the same depth, and so has one phase.
  struct Kernel
      : cutlass::gemm::kernel::GemmUniversal<
            cute::Shape<int, int, int, int>, CollectiveMainloop, CollectiveEpilogue,
            std::conditional_t<Config::kCooperative, PhaseScheduler, cutlass::gemm::PersistentScheduler>> {};
  static_assert(Kernel::SharedStorageSize <= Config::kSharedBytes,
                "the legality rules undercount shared memory");

  static int64_t workspace(Call const&) { return 0; }

  static int launch(Call const& call) {
    if (cudaError_t const status = prepare_sm90<Kernel>()) return status;
    Shape const shape = Shape::template of<typename Config::Output>(call);
    int64_t const rows = blocks_for(shape.position_count(), kRows) * shape.phase_count() * kRows;

    typename Kernel::Arguments arguments{};
    Loads& loads = arguments.mainloop;
    if (rows > INT32_MAX - kRows || !loads.encode(shape, call, Config::kSplit)) return cudaErrorInvalidValue;
    int const taps =
        loads.phases.taps[0][0].count * loads.phases.taps[1][0].count * loads.phases.taps[2][0].count;
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    arguments.problem_shape = {int(rows), shape.outputs, taps * loads.phases.channel_tiles * kDepth,
                               shape.groups};
    arguments.epilogue = {shape, loads.phases};
    arguments.hw_info.sm_count = int(call.sms);
    arguments.scheduler.raster_order = decltype(arguments.scheduler.raster_order)::AlongN;
    auto params = Kernel::to_underlying_arguments(arguments, nullptr);
    if constexpr (Config::kCooperative) params.scheduler.phases = loads.phases;
    return launch_sm90<Kernel>(params, call.stream);
  }
};

}  // namespace ucutlass
