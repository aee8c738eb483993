// A GEMM with its operands swapped, for few rows and for narrow weights. K may be cut into parts, which are
// always added in their order: those of a cluster through shared memory, and the others by a second kernel.
#pragma once

#include "cluster.cuh"
#include "launch.cuh"
#include "strips.cuh"
#include "swapped_mainloop.cuh"

namespace ucutlass {

template <class Config>
struct SwappedParams {
  SwappedOperands operands;
  StripArguments<typename Config::Fused> fused;
  int tiles_m, tiles_n, k_tiles, parts, cluster;
  // For each tile, strip and cluster: the strip's sums, with the lanes innermost.
  void* partials;
  RowsOf<Config> rows;
};

// The sums of one strip of a tile, on their way to the epilogue.
template <class Config>
struct SwappedStrip {
  using Total = typename SwappedTile<Config>::Total;
  static constexpr int kCount = Config::kStrip / 2, kAcross = Config::kN / Config::kStrip,
                       kInTile = blocks_for(Config::kM, kStripRows) * kAcross;
  // Of a tile's sums in shared memory. The padding spreads a warp's stores over all banks.
  static constexpr int kPitch = Config::kN + 4;

  Place place;
  Total sums[kCount] = {};

  // Blocks run down bands of 8 tiles, so that those that run together share operands in L2.
  static __device__ __forceinline__ TilePlace tile_at(SwappedParams<Config> const& p, int index) {
    int const tiles = p.tiles_m * p.tiles_n, tile = index % tiles;
    int const band = tile / (8 * p.tiles_n) * 8, height = min(8, p.tiles_m - band), within = tile - band * p.tiles_n;
    return {index / tiles, (band + within % height) * Config::kM, within / height * Config::kN};
  }

  __device__ __forceinline__ SwappedStrip(SwappedParams<Config> const& p, TilePlace tile, int strip)
      : place{tile.batch, tile.top + strip / kAcross * kStripRows, tile.left + strip % kAcross * Config::kStrip,
              0,          min(p.operands.m, tile.top + Config::kM), p.operands.n} {}

  __device__ __forceinline__ bool is_empty() const {
    return place.row >= place.bottom || place.column >= place.columns;
  }

  // Adds the strip from the shared memory of one block of the cluster.
  __device__ __forceinline__ void add_staged(Total const* staged, int strip, int rank) {
    int const lane = threadIdx.x % 32;
    uint32_t from = __cvta_generic_to_shared(staged + (strip / kAcross * kStripRows + lane / 4) * kPitch +
                                             strip % kAcross * Config::kStrip + lane % 4 * 2);
    if constexpr (Config::kClustered) asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(from) : "r"(rank));
#pragma unroll
    for (int i = 0; i < kCount; i += Config::kM == 8 ? 4 : 2) {
      uint32_t const at = from + 4 * (i / 2 % 2 * 8 * kPitch + i / 4 * 8);
      uint32_t words[2];
      if constexpr (Config::kClustered) {
        asm volatile("ld.shared::cluster.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(at) : "memory");
      } else {
        asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(at) : "memory");
      }
      Total pair[2];
      memcpy(pair, words, sizeof pair);
      sums[i] += pair[0], sums[i + 1] += pair[1];
    }
  }

  static __device__ __forceinline__ Total* partial(SwappedParams<Config> const& p, int64_t strip, int index) {
    return static_cast<Total*>(p.partials) + (strip * (p.parts / p.cluster) + index) * kCount * 32 + threadIdx.x % 32 * 4;
  }

  __device__ __forceinline__ void store_partial(Total* to) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      uint32_t words[4];
      memcpy(words, sums + i, sizeof words);
      store_bytes<16>(to + i * 32, words);
    }
  }

  __device__ __forceinline__ void add_partial(Total const* from) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      uint32_t words[4];
      Total four[4];
      load_bytes<16, true>(words, from + i * 32);
      memcpy(four, words, sizeof four);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] += four[j];
    }
  }

  __device__ __forceinline__ void finish(SwappedParams<Config> const& p) const {
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = as_float<Config::kKeepsIntegers>(sums[i]);
    finish_strip(p.fused, values, place);
  }
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kResident) swapped_gemm(SwappedParams<Config> const p) {
  using Tile = SwappedTile<Config>;
  using Strip = SwappedStrip<Config>;
  extern __shared__ __align__(1024) char stages[];
  int const index = blockIdx.x / p.parts, part = blockIdx.x % p.parts, lane = threadIdx.x % 32;
  TilePlace const place = Strip::tile_at(p, index);
  typename Tile::Stage source(p.operands, place);
  auto const start_of = [&](int64_t part) -> int { return part * p.k_tiles / p.parts; };
  int const first = start_of(part), end = start_of(part + 1);
  wait_for_earlier_grids();
  if constexpr (RowsOf<Config>::kGathers) source.a.pick([&](int row) { return p.rows(place.batch, place.top + row); });
  Tile tile;
  tile.run(source, stages, first, end);

  // The sums take the place of the stages, with the rows of A as their rows.
  __syncthreads();
  auto* const staged = reinterpret_cast<typename Tile::Total*>(stages);
#pragma unroll
  for (int slab = 0; slab < Tile::kSlabs; ++slab) {
#pragma unroll
    for (int i = 0; i < Config::kM / 2; ++i) {
      int const row = i / 4 * 8 + lane % 4 * 2 + i % 2, column = Tile::slab_top(slab) + i / 2 % 2 * 8 + lane / 4;
      staged[row * Strip::kPitch + column] = tile.total(slab, i);
    }
  }
  sync_cluster<Config::kClustered ? kLargestCluster : 1>();

  int const cluster = Config::kClustered ? p.cluster : 1;
#pragma unroll 1
  for (int at = threadIdx.x / 32 * cluster + part % cluster; at < Strip::kInTile; at += Config::kThreads / 32 * cluster) {
    Strip strip(p, place, at);
    if (strip.is_empty()) continue;
#pragma unroll 2
    for (int rank = 0; rank < cluster; ++rank) strip.add_staged(staged, at, rank);
    if constexpr (Config::kHasPartials) strip.store_partial(Strip::partial(p, int64_t(index) * Strip::kInTile + at, part / cluster));
    else strip.finish(p);
  }
  // No block may end while another still reads its shared memory.
  if constexpr (Config::kClustered) sync_cluster<kLargestCluster>();
}

template <class Config>
constexpr int kAddingWarps = Config::kStrip > 64 ? 4 : 8;

// A block finishes one strip. Each warp adds a run of its partial results, and the first then adds the runs.
template <class Config>
__global__ void __launch_bounds__(32 * kAddingWarps<Config>) add_parts(SwappedParams<Config> const p) {
  using Strip = SwappedStrip<Config>;
  constexpr int kWarps = kAddingWarps<Config>;
  __shared__ typename Strip::Total runs[kWarps - 1][Strip::kCount][32];
  int const warp = threadIdx.x / 32, lane = threadIdx.x % 32, count = p.parts / p.cluster;
  Strip strip(p, Strip::tile_at(p, blockIdx.x / Strip::kInTile), blockIdx.x % Strip::kInTile);
  wait_for_earlier_grids();
  if (strip.is_empty()) return;
#pragma unroll 4
  for (int index = warp * count / kWarps; index < (warp + 1) * count / kWarps; ++index)
    strip.add_partial(Strip::partial(p, blockIdx.x, index));
  if (warp > 0) {
#pragma unroll
    for (int i = 0; i < Strip::kCount; ++i) runs[warp - 1][i][lane] = strip.sums[i];
  }
  __syncthreads();
  if (warp > 0) return;
#pragma unroll 1
  for (int run = 0; run < kWarps - 1; ++run) {
#pragma unroll
    for (int i = 0; i < Strip::kCount; ++i) strip.sums[i] += runs[run][i][lane];
  }
  strip.finish(p);
}

// tensors: the results, A, B, A's scales and B's tables where there are any, and the epilogue's operands.
// sizes: M, N, K, the batch, the parts of K, those of them in a cluster, and the counts of strips.cuh.
template <class Config>
struct SwappedGemm {
  using Strip = SwappedStrip<Config>;
  static constexpr int kTables = Config::Tables::kTables;
  static_assert(Config::kStages * SwappedStage<Config>::kBytes <= Config::kSharedBytes &&
                    Config::kM * Strip::kPitch * 4 <= Config::kSharedBytes,
                "the legality rules undercount shared memory");

  static int64_t tiles(Call const& call) {
    return call.sizes[3] * blocks_for(call.sizes[0], Config::kM) * blocks_for(call.sizes[1], Config::kN);
  }

  static int64_t workspace(Call const& call) {
    return Config::kHasPartials * tiles(call) * Strip::kInTile * call.sizes[4] / call.sizes[5] * Strip::kCount * 32 * 4;
  }

  static int launch(Call const& call) {
    int64_t const* sizes = call.sizes;
    SwappedParams<Config> p{};
    Operand const* tensor = call.tensors + sizes[6];
    p.operands.a = *tensor++, p.operands.b = *tensor++;
    if (Config::kScalesA) p.operands.a_scales = *tensor++;
    for (int t = 0; t < kTables; ++t) p.operands.tables[t] = *tensor++;
    p.operands.m = sizes[0], p.operands.n = sizes[1], p.operands.k = sizes[2];
    p.fused = strip_arguments<typename Config::Fused>(call, sizes + 6, 2 + Config::kScalesA + kTables);
    p.tiles_m = blocks_for(sizes[0], Config::kM), p.tiles_n = blocks_for(sizes[1], Config::kN);
    p.k_tiles = blocks_for(sizes[2], Config::kK), p.parts = sizes[4], p.cluster = sizes[5];
    p.partials = call.workspace, p.rows = RowsOf<Config>::of(call);
    int64_t const blocks = tiles(call) * p.parts, strips = Config::kHasPartials * tiles(call) * Strip::kInTile;
    if (blocks > INT32_MAX || strips > INT32_MAX) return cudaErrorInvalidConfiguration;

    auto* const kernel = swapped_gemm<Config>;
    int status = allow_shared_memory<SwappedGemm>(reinterpret_cast<void const*>(kernel), Config::kSharedBytes);
    if (!status) status = ucutlass::launch(kernel, blocks, Config::kThreads, Config::kSharedBytes, call.stream, p.cluster, p);
    if constexpr (Config::kHasPartials) {
      if (!status) status = ucutlass::launch(add_parts<Config>, strips, 32 * kAddingWarps<Config>, 0, call.stream, 1, p);
    }
    return status;
  }
};

}  // namespace ucutlass
