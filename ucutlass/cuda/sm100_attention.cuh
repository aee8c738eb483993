// Attention on a B200. One thread streams tiles of keys and values by TMA, another starts all products, and eight
// warps turn scores into weights.
//
// A block has one or two *bands* of 128 rows, and a *turn* is one band with one tile. Tensor memory holds each band's
// sums, and two *slots* that the turns use alternately. A slot gets a turn's scores, which the warps overwrite with
// its weights. While they do so, the tensor cores work on the other slot: they multiply the weights of the turn
// before by their values, and then compute the scores of the turn after.
#pragma once

#include "cutlass/arch/reg_reconfig.h"

#include "sm100_tensor_cores.cuh"
#include "tma_attention.cuh"

namespace ucutlass {

constexpr int kBandRows = 128, kWeighingWarps = 8, kSm100AttentionThreads = 384, kTensorColumns = 512;

// A warp starts to write 16 lanes by 32 columns, in the order in which read_sums gives them.
__device__ __forceinline__ void start_writing_sums(uint32_t const* w, uint32_t address) {
  asm volatile(
      "tcgen05.st.sync.aligned.16x256b.x4.b32 [%16], "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15};" ::"r"(w[0]),
      "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(w[4]), "r"(w[5]), "r"(w[6]), "r"(w[7]), "r"(w[8]), "r"(w[9]), "r"(w[10]),
      "r"(w[11]), "r"(w[12]), "r"(w[13]), "r"(w[14]), "r"(w[15]), "r"(address)
      : "memory");
}

// The same for the weights of 32 keys. A column holds two, and this shape takes them as mma.sync would.
__device__ __forceinline__ void start_writing_weights(uint32_t const (&a)[4], uint32_t const (&b)[4], uint32_t address) {
  asm volatile("tcgen05.st.sync.aligned.16x128b.x4.b32 [%8], {%0, %1, %2, %3, %4, %5, %6, %7};" ::"r"(a[0]), "r"(a[1]),
               "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(address)
               : "memory");
}

template <int Count>
__device__ __forceinline__ void read_floats(float (&values)[Count], uint32_t address) {
  uint32_t words[Count];
  read_sums(words, address);
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] = __uint_as_float(words[i]);
}

// What follows the tiles in shared memory. Each slot has a barrier for each of the three steps of a turn.
template <class Config>
struct Sm100AttentionState {
  static constexpr int kBands = Config::kRows / kBandRows;
  static_assert(2 * Config::kKeys + kBands * Config::kWidth <= kTensorColumns);
  using Barrier = cutlass::arch::ClusterBarrier;

  TileRing<Config::kStages> keys, values;
  Barrier queries, scored[2], weighed[2], summed[2];
  uint32_t tensor_memory;

  __device__ __forceinline__ void init() {
    keys.init(1), values.init(1), queries.init(kWeighingWarps);
    for (int i = 0; i < 2; ++i) scored[i].init(1), weighed[i].init(kWeighingWarps), summed[i].init(1);
    cutlass::arch::fence_barrier_init();
  }

  // Columns of tensor memory. In bf16x3 a slot has the weights' high parts, and then their low ones.
  static __device__ __forceinline__ uint32_t slot(uint32_t turn) { return turn % 2 * Config::kKeys; }
  static __device__ __forceinline__ uint32_t weights(uint32_t turn, int part, int key) {
    return slot(turn) + (part * Config::kKeys + key) / 2;
  }
  static __device__ __forceinline__ uint32_t sums(uint32_t band) { return 2 * Config::kKeys + band * Config::kWidth; }

  // A whole warp waits until a turn has taken this step.
  static __device__ __forceinline__ void wait(Barrier const (&step)[2], uint32_t turn) {
    step[turn % 2].wait(turn / 2 % 2);
    __syncwarp();
    fence_after_barrier();
  }
};

// The warp that starts the products. It elects its thread within the loop, as Sm100Mainloop explains.
template <class Config>
struct Sm100AttentionProducts {
  using State = Sm100AttentionState<Config>;
  using Tiles = AttentionTiles<Config>;
  static constexpr int kBands = State::kBands, kParts = Config::kParts, kProducts = 2 * kParts - 1;

  template <int Columns, bool KMajor>
  struct Shape {
    static constexpr int kBlocks = 1, kM = kBandRows, kN = Columns;
    static constexpr auto kKind = MmaKind::kF16;
    static constexpr auto kFormat = Config::kFormat;
    static constexpr bool kKMajorA = true, kKMajorB = KMajor;
  };
  using Scores = TensorCores<Shape<Config::kKeys, true>>;
  using Sums = TensorCores<Shape<Config::kWidth, false>>;

  State& state;
  Tiles tiles;
  uint32_t memory = state.tensor_memory;

  // tcgen05.mma takes wgmma's descriptor, with a version number.
  template <class Tile>
  static __device__ __forceinline__ uint64_t descriptor(char const* start, int across = 16) {
    return matrix_descriptor<Tile>(start, across) | uint64_t(1) << 46;
  }

  static __device__ __forceinline__ void multiply_weights(uint32_t sums, uint32_t weights, uint64_t v, bool adds) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], [%1], %2, %3, p;}"
                 :
                 : "r"(sums), "r"(weights), "l"(v), "r"(Sums::instruction()), "r"(int(adds))
                 : "memory");
  }

  // The slot's last weights may still be in use. Like CUTLASS's example 77, this relies on the tensor cores to run
  // one thread's products in order.
  __device__ __forceinline__ void start_scores(uint32_t turn) const {
    using Q = typename Tiles::Q;
    using K = typename Tiles::K;
    uint32_t const tile = turn / kBands, band = turn % kBands, stage = tile % Config::kStages;
    uint64_t const q = descriptor<Q>(tiles.q() + band * Q::unswizzled(kBandRows, 0)), k = descriptor<K>(tiles.k(stage));
    state.keys.wait(tile);
    fence_after_barrier();
    if (!cute::elect_one_sync()) return;
#pragma unroll
    for (int i = 0; i < Config::kDepth / 16 * kProducts; ++i) {
      int const byte = i / kProducts * 32 * kParts;
      Scores::multiply(memory + State::slot(turn),
                       q + Q::unswizzled(0, byte + 32 * left_part<kParts>(i % kProducts)) / 16,
                       k + K::unswizzled(0, byte + 32 * right_part(i % kProducts)) / 16, i > 0);
    }
    if (band == kBands - 1) Scores::commit(&state.keys.empty[stage]);
    Scores::commit(&state.scored[turn % 2]);
  }

  // In bf16x3 the panels of values hold high and low halves in turns.
  __device__ __forceinline__ void start_sums(uint32_t turn) const {
    using V = typename Tiles::V;
    uint32_t const tile = turn / kBands, band = turn % kBands, stage = tile % Config::kStages;
    uint64_t const v = descriptor<V>(tiles.v(stage), kParts * V::kPanelBytes);
    state.values.wait(tile);
    State::wait(state.weighed, turn);
    if (!cute::elect_one_sync()) return;
#pragma unroll
    for (int i = 0; i < Config::kKeys / 16 * kProducts; ++i) {
      int const key = i / kProducts * 16;
      multiply_weights(memory + State::sums(band), memory + State::weights(turn, left_part<kParts>(i % kProducts), key),
                       v + V::unswizzled(key, 32 * right_part(i % kProducts)) / 16,
                       i > 0 || (tile > 0 && !Config::kPromotes));
    }
    if (band == kBands - 1) Sums::commit(&state.values.empty[stage]);
    Sums::commit(&state.summed[turn % 2]);
  }

  __device__ __forceinline__ void run(uint32_t turns) const {
    state.queries.wait(0);
#pragma unroll 1
    for (uint32_t turn = 0; turn < turns + 2; ++turn) {
      if (turn >= 2) start_sums(turn - 2);
      __syncwarp();
      if (turn < turns) start_scores(turn);
      __syncwarp();
    }
  }
};

// One warp's 16 rows of a band. A warp reaches only its own quarter of the lanes, which it shares with one other.
template <class Config>
struct Sm100AttentionRows {
  using State = Sm100AttentionState<Config>;
  using Rows = WarpRows<Config>;
  // The sums of a thread that pass through its registers at a time.
  static constexpr int kBands = State::kBands, kPiece = Rows::kSums % 32 ? 16 : 32;

  State& state;
  int band;
  Rows rows;
  uint32_t memory;
  // Tensor cores truncate their sums, so with promotion each tile's are added here. Else this is used only at the end.
  float sums[Rows::kSums];

  static __device__ __forceinline__ int first_lane() { return (threadIdx.x & 96) + threadIdx.x / 128 * 16; }

  __device__ __forceinline__ Sm100AttentionRows(State& state, AttentionParams<Config> const& p,
                                                AttentionBlock<Config> const& block, int band)
      : state(state), band(band), rows(p, block, band * kBandRows + first_lane()),
        memory(state.tensor_memory + (first_lane() << 16)) {
    clear(sums);
  }

  __device__ __forceinline__ void add_sums(uint32_t turn) {
    State::wait(state.summed, turn);
#pragma unroll
    for (int at = 0; at < Rows::kSums; at += kPiece) {
      float piece[kPiece];
      read_floats(piece, memory + State::sums(band) + 2 * at);
#pragma unroll
      for (int i = 0; i < kPiece; ++i) sums[at + i] = Config::kPromotes ? sums[at + i] + piece[i] : piece[i];
    }
  }

  // Makes the sums up to this turn relative to the new peaks. Among many keys, a tile seldom raises one.
  __device__ __forceinline__ void rescale(uint32_t turn) {
    if constexpr (Config::kPromotes) {
      add_sums(turn);
      rows.rescale(sums);
    } else if (Config::kSoftmax && __any_sync(~0u, rows.shrink[0] != 1.f || rows.shrink[1] != 1.f)) {
      State::wait(state.summed, turn);
#pragma unroll
      for (int at = 0; at < Rows::kSums; at += kPiece) {
        uint32_t const address = memory + State::sums(band) + 2 * at;
        uint32_t words[kPiece];
        read_sums(words, address);
#pragma unroll
        for (int i = 0; i < kPiece; ++i) words[i] = __float_as_uint(__uint_as_float(words[i]) * rows.shrink[i / 2 % 2]);
#pragma unroll
        for (int i = 0; i < kPiece; i += 16) start_writing_sums(words + i, address + 2 * i);
      }
    }
  }

  __device__ __forceinline__ void weigh(uint32_t tile) {
    uint32_t const turn = tile * kBands + band;
    float scores[Rows::kScores];
    Weights<Config> weights;
    State::wait(state.scored, turn);
    read_floats(scores, memory + State::slot(turn));
    rows.weigh(scores, rows.block.start(tile));
    weights.set(scores);
#pragma unroll
    for (int part = 0; part < Config::kParts; ++part) {
#pragma unroll
      for (int i = 0; i < Config::kKeys / 16; i += 2)
        start_writing_weights(weights.words[part][i], weights.words[part][i + 1],
                              memory + State::weights(turn, part, 16 * i));
    }
    if (tile > 0) rescale(turn - kBands);
    asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory");
    fence_before_barrier();
    __syncwarp();
    if (threadIdx.x % 32 == 0) state.weighed[turn % 2].arrive();
  }

  __device__ __forceinline__ void store() {
    if (rows.block.tiles > 0) add_sums((rows.block.tiles - 1) * kBands + band);
    rows.store(sums);
  }
};

template <class Config, class... Bands>
__device__ __forceinline__ void weigh_tiles(Sm100AttentionState<Config>& state, char* queries, int tiles,
                                            Bands&&... bands) {
  if (tiles > 0) (bands.rows.load_queries(queries), ...);
  cutlass::arch::fence_view_async_shared();
  __syncwarp();
  if (threadIdx.x % 32 == 0) state.queries.arrive();
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) (bands.weigh(tile), ...);
  (bands.store(), ...);
}

template <class Config>
__global__ void __launch_bounds__(kSm100AttentionThreads, 1)
    sm100_attention(__grid_constant__ TmaAttentionParams<Config> const given) {
  using State = Sm100AttentionState<Config>;
  using Products = Sm100AttentionProducts<Config>;
  using Band = Sm100AttentionRows<Config>;
  constexpr int kLoadingWarp = kWeighingWarps, kMultiplyingWarp = kLoadingWarp + 1;
  extern __shared__ __align__(1024) char shared[];
  AttentionTiles<Config> const tiles{shared};
  State& state = *reinterpret_cast<State*>(shared + AttentionTiles<Config>::kBytes);
  // The shuffle tells the compiler that the whole warp has one value.
  auto const warp = [] { return __shfl_sync(~0u, threadIdx.x / 32, 0); };
  auto const meet = [] {
    fence_before_barrier();
    __syncwarp();
    __syncthreads();
    fence_after_barrier();
  };

  if (threadIdx.x == 0) cute::prefetch_tma_descriptor(&given.k), cute::prefetch_tma_descriptor(&given.v), state.init();
  // The block takes all of an SM's registers, so no other block could use a part of its tensor memory.
  if (warp() == kMultiplyingWarp) Products::Sums::allocate(&state.tensor_memory, kTensorColumns);
  meet();
  wait_for_earlier_grids();

  if (warp() < kWeighingWarps) {
    cutlass::arch::warpgroup_reg_alloc<232>();
    AttentionBlock<Config> const block(given.p);
    auto const band = [&](int index) { return Band(state, given.p, block, index); };
    if constexpr (State::kBands == 1) weigh_tiles(state, tiles.q(), block.tiles, band(0));
    else weigh_tiles(state, tiles.q(), block.tiles, band(0), band(1));
  } else {
    AttentionBlock<Config> const block(given.p);
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp() == kMultiplyingWarp) {
      if (block.tiles > 0) Products{state, tiles}.run(block.tiles * State::kBands);
    } else if (warp() == kLoadingWarp && cute::elect_one_sync()) {
      stream_tiles(given, block, tiles, state.keys, state.values);
    }
  }
  meet();
  if (warp() == kMultiplyingWarp) Products::Sums::free(state.tensor_memory, kTensorColumns);
}

template <class Config>
struct Sm100Attention : TmaAttentionLauncher<Config> {
  static int launch(Call const& call) {
    constexpr int kStateBytes = sizeof(Sm100AttentionState<Config>);
    return Sm100Attention::template start<kStateBytes>(sm100_attention<Config>, kSm100AttentionThreads, call);
  }
};

}  // namespace ucutlass
