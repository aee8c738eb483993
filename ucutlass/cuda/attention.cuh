// What the attention kernels share: a block's rows and keys, the running softmax, the results, and the merge
// of keys that are split among blocks. The kernels differ in how they load tiles and multiply them.
//
// A *row* is one query of one head. The heads that share keys lie side by side, so a block reads each key once
// for all of them. A warp owns 16 rows, and its threads hold scores and sums as mma.sync and wgmma lay them
// out: value 4 j + 2 h + c is in row 8 h + lane / 4 and column 8 j + 2 (lane % 4) + c.
#pragma once

#include <cmath>

#include "launch.cuh"
#include "scalar.cuh"
#include "subscript.cuh"

namespace ucutlass {

struct Row {
  int batch, head, query;
};

// A row sees no key outside [first, end), and the masks on positions hide none in [open_first, open_end).
struct KeyRange {
  int first, end, open_first, open_end;
};

// A limit of a KeyRange, as a key from 0 to `keys`.
__device__ __forceinline__ int key_limit(int64_t limit, int keys, int) {
  return limit < 0 ? 0 : limit > keys ? keys : int(limit);
}

__device__ __forceinline__ int key_limit(float limit, int keys, int if_nan) {
  return limit != limit ? if_nan : limit < 0.f ? 0 : limit >= float(keys) ? keys : int(limit);
}

// 0 where it is not `inside` its tensor. It has no branch, so that many loads can be in flight.
template <class Element>
__device__ __forceinline__ auto load_element(Operand const& tensor, int64_t at, bool inside = true) {
  auto const value = Element::decode(__ldg(tensor.as<typename Element::Bits>() + (inside ? at : 0)));
  return inside ? value : 0;
}

__device__ __forceinline__ bool is_index(int64_t index, int64_t length) { return uint64_t(index) < uint64_t(length); }

// An index that comes from a tensor must be in range.
__device__ __forceinline__ bool is_checked_index(int64_t index, int64_t length) {
  require_in_range(is_index(index, length));
  return true;
}

// What the steps read: their tensors, the lengths of the axes that they index, and their scalars.
template <int Loads, int Lengths, int Scalars>
struct StepInputs {
  static constexpr int kLoads = Loads, kLengths = Lengths, kScalars = Scalars;
  Operand loads[Loads];
  int64_t lengths[Lengths + 1];
  float scalars[Scalars + 1];
};

// tensors: the result, the keys, the values, the table of pages if there is one, and those of the steps.
// sizes: those below, in their order up to `parts`, and then the steps' lengths.
template <class Config>
struct AttentionParams {
  using Inputs = typename Config::Inputs;
  Operand result, k, v, table;
  // `heads` counts those of the keys, and `group` query heads share each. Keys lie in `pages` of `page` each.
  int batches, heads, group, queries, keys, depth, width, pages, page, parts, row_tiles;
  // For each row and part: `width` sums, the peak, and the total of the weights.
  float* partials;
  Inputs in;

  static AttentionParams of(Call const& call) {
    AttentionParams p{call.tensors[0], call.tensors[1], call.tensors[2], call.tensors[3]};
    int64_t const* size = call.sizes;
    for (int* field :
         {&p.batches, &p.heads, &p.group, &p.queries, &p.keys, &p.depth, &p.width, &p.pages, &p.page, &p.parts})
      *field = int(*size++);
    p.row_tiles = blocks_for(p.rows(), Config::kRows), p.partials = static_cast<float*>(call.workspace);
    for (int i = 0; i < Inputs::kLoads; ++i) p.in.loads[i] = call.tensors[3 + Config::kPaged + i];
    for (int i = 0; i < Inputs::kLengths; ++i) p.in.lengths[i] = size[i];
    for (int i = 0; i < Inputs::kScalars; ++i) p.in.scalars[i] = call.scalars[i];
    return p;
  }

  __host__ __device__ int rows() const { return queries * group; }
  __host__ __device__ int64_t all_rows() const { return int64_t(batches) * heads * rows(); }
  int64_t blocks() const { return int64_t(batches) * heads * row_tiles * parts; }

  // Rows past the end repeat the last, and are not stored.
  __device__ __forceinline__ Row row(int batch, int head, int index) const {
    uint32_t const own = min(index, rows() - 1);
    return {batch, head * group + int(own % uint32_t(group)), int(own / uint32_t(group))};
  }

  __device__ __forceinline__ float* partial(int64_t row, int part) const {
    return partials + (row * parts + part) * (width + 2);
  }

  __device__ __forceinline__ typename Config::Output::Bits* stored(Row at) const {
    return result.as<typename Config::Output::Bits>() + at.batch * result.stride[0] +
           at.head * result.stride[1] + at.query * result.stride[2];
  }
};

// A block's rows and keys. Its tiles are counted down from the last key that a row sees, so no tile reaches
// into the unused part of a cache. Every warp works all this out for itself.
template <class Config>
struct AttentionBlock {
  int batch, head, top, part, tiles;
  KeyRange range;

  __device__ __forceinline__ explicit AttentionBlock(AttentionParams<Config> const& p) {
    uint32_t number = blockIdx.x;
    auto const take = [&](uint32_t count) {
      int const index = number % count;
      number /= count;
      return index;
    };
    part = Config::kSplitsKeys ? take(p.parts) : 0;
    // Under a causal mask the last rows take longest, so they start first.
    top = (p.row_tiles - 1 - take(p.row_tiles)) * Config::kRows;
    head = take(p.heads), batch = number;

    KeyRange all{p.keys, 0, 0, p.keys};
#pragma unroll
    for (int index = 0; index < Config::kRows; index += 32) {
      KeyRange const own =
          Config::visible(p.in, p.row(batch, head, top + index + threadIdx.x % 32 % Config::kRows), p.keys);
      all = {min(all.first, own.first), max(all.end, own.end), max(all.open_first, own.open_first),
             min(all.open_end, own.open_end)};
    }
    range = {__reduce_min_sync(~0u, all.first), __reduce_max_sync(~0u, all.end),
             __reduce_max_sync(~0u, all.open_first), __reduce_min_sync(~0u, all.open_end)};
    range.open_first = max(range.open_first, range.first);
    tiles = (max(range.end - range.first, 0) + Config::kKeys - 1) / Config::kKeys;
    if constexpr (Config::kSplitsKeys) {
      int const each = tiles / p.parts, longer = tiles % p.parts;
      range.end -= (part * each + min(part, longer)) * Config::kKeys;
      tiles = each + (part < longer);
    }
  }

  // A tile's first key. That of the last tile may be negative.
  __device__ __forceinline__ int start(int tile) const { return range.end - (tile + 1) * Config::kKeys; }
};

// A tile in shared memory, cut along its rows into panels. Each is swizzled as TMA and wgmma expect, which
// also spreads the eight rows of an ldmatrix over all banks.
template <int Rows, int RowBytes, int PanelBytes>
struct Panels {
  static constexpr int kRowBytes = RowBytes, kPitch = PanelBytes, kCount = blocks_for(RowBytes, PanelBytes);
  static constexpr int kPanelBytes = Rows * PanelBytes, kBytes = kCount * kPanelBytes;

  static __device__ __forceinline__ int unswizzled(int row, int byte) {
    return byte / kPitch * kPanelBytes + row * kPitch + byte % kPitch;
  }

  static __device__ __forceinline__ int at(int row, int byte) {
    int const offset = unswizzled(row, byte);
    return offset ^ (offset >> 7 & (kPitch / 16 - 1)) << 4;
  }
};

// In bf16x3 an operand has two parts: each 16 high halves are followed by their 16 low ones.
template <class Config>
struct AttentionTiles {
  static constexpr int kElementBytes = Config::kParts * sizeof(typename Config::Element::Bits);
  using Q = Panels<Config::kRows, Config::kDepth * kElementBytes, Config::kKeyPanel>;
  using K = Panels<Config::kKeys, Config::kDepth * kElementBytes, Config::kKeyPanel>;
  using V = Panels<Config::kKeys, Config::kWidth * kElementBytes, Config::kValuePanel>;
  static constexpr int kStageBytes = K::kBytes + V::kBytes, kBytes = Config::kStages * kStageBytes + Q::kBytes;

  char* shared;

  __device__ __forceinline__ char* k(int stage) const { return shared + stage * kStageBytes; }
  __device__ __forceinline__ char* v(int stage) const { return k(stage) + K::kBytes; }
  __device__ __forceinline__ char* q() const { return k(Config::kStages); }

  // The bytes of a row of keys or values in global memory.
  static __host__ __device__ int row_bytes(int length) {
    return (Config::kParts == 2 ? blocks_for(length, kSplitBlock) * kSplitBlock : length) * kElementBytes;
  }
};

// Two values in a half type, as one register of an operand. `low` is what the rounding has left over.
template <class Element>
struct HalfPair {
  uint32_t high, low;

  static __device__ __forceinline__ uint32_t pack(float first, float second) {
    uint32_t pair;
    if constexpr (std::is_same_v<Element, F16>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    }
    return pair;
  }

  __device__ __forceinline__ HalfPair(float first, float second) : high(pack(first, second)) {
    low = pack(first - Element::decode(uint16_t(high)), second - Element::decode(uint16_t(high >> 16)));
  }
};

// A tile's weights as the left operand of the second product: four registers for each 16 keys and part.
template <class Config>
struct Weights {
  uint32_t words[Config::kParts][Config::kKeys / 16][4];

  __device__ __forceinline__ void set(float const (&weights)[Config::kKeys / 2]) {
#pragma unroll
    for (int i = 0; i < Config::kKeys / 4; ++i) {
      HalfPair<typename Config::Element> const pair(weights[2 * i], weights[2 * i + 1]);
      words[0][i / 4][i % 4] = pair.high;
      if constexpr (Config::kParts == 2) words[1][i / 4][i % 4] = pair.low;
    }
  }
};

// For `= {}` on a long array nvcc writes a loop, which puts the array in local memory.
template <int Count>
__device__ __forceinline__ void clear(float (&values)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] = 0.f;
}

// Gives the factor that turns a row's sums into its results.
template <class Config>
__device__ __forceinline__ float normalizer(float total) {
  return !Config::kSoftmax ? 1.f : Config::kZeroIfHidden && total == 0.f ? 0.f : divide(1.f, total);
}

// The exponential of a score, relative to its row's peak. A row that has seen no key has the peak -inf.
__device__ __forceinline__ float relative_weight(float score, float peak) {
  return two_to((score - (peak == -INFINITY ? 0.f : peak)) * kLog2E);
}

// The 16 rows of one warp, of which a thread has two. `first` is the first of them within the block.
template <class Config>
struct WarpRows {
  using Element = typename Config::Element;
  static constexpr int kScores = Config::kKeys / 2, kSums = Config::kWidth / 2;

  AttentionParams<Config> const& p;
  AttentionBlock<Config> block;
  int first;
  Row rows[2];
  float peak[2] = {-INFINITY, -INFINITY}, total[2] = {}, shrink[2] = {1.f, 1.f};

  static __device__ __forceinline__ int column(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }
  __device__ __forceinline__ int index(int h) const { return block.top + first + threadIdx.x % 32 / 4 + 8 * h; }

  __device__ __forceinline__ WarpRows(AttentionParams<Config> const& p, AttentionBlock<Config> const& block,
                                      int first)
      : p(p), block(block), first(first) {
#pragma unroll
    for (int h = 0; h < 2; ++h) rows[h] = p.row(block.batch, block.head, index(h));
  }

  // Computes the queries by their steps, and puts them in shared memory. A warp reads along one row at a time.
  __device__ __forceinline__ void load_queries(char* tile) const {
    using Q = typename AttentionTiles<Config>::Q;
    constexpr int kAtOnce = Config::kDepth * Config::Inputs::kLoads <= 128 ? 8 : 4;
    Row const own = p.row(block.batch, block.head, block.top + first + threadIdx.x % 16);
#pragma unroll kAtOnce
    for (int turn = 0; turn < 16; ++turn) {
      int const row = first + turn;
      Row const at{block.batch, __shfl_sync(~0u, own.head, turn), __shfl_sync(~0u, own.query, turn)};
#pragma unroll
      for (int left = 0; left < Config::kDepth; left += 64) {
        int const column = left + threadIdx.x % 32 * 2;
        float x[2];
#pragma unroll
        for (int c = 0; c < 2; ++c) {
          float const value = Config::query(p.in, at, min(column + c, p.depth - 1));
          x[c] = column + c < p.depth ? value : 0.f;
        }
        if (column >= Config::kDepth) continue;
        if constexpr (std::is_same_v<Element, F32>) {
          *reinterpret_cast<float2*>(tile + Q::at(row, 4 * column)) = {x[0], x[1]};
        } else {
          HalfPair<Element> const pair(x[0], x[1]);
          int const byte = column / 16 * 32 * Config::kParts + column % 16 * 2;
          *reinterpret_cast<uint32_t*>(tile + Q::at(row, byte)) = pair.high;
          if constexpr (Config::kParts == 2) *reinterpret_cast<uint32_t*>(tile + Q::at(row, byte + 32)) = pair.low;
        }
      }
    }
  }

  // Turns the products of the tile at the key `start` into weights. `rescale` must follow before they are used.
  __device__ __forceinline__ void weigh(float (&scores)[kScores], int start) {
    KeyRange const& range = block.range;
    if (start >= range.open_first && start + Config::kKeys <= range.open_end) {
#pragma unroll
      for (int i = 0; i < kScores; ++i)
        scores[i] = Config::open_score(p.in, rows[i / 2 % 2], start + column(i), scores[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        int const key = start + column(i);
        float const score = Config::score(p.in, rows[i / 2 % 2], max(key, range.first), scores[i]);
        scores[i] = key >= range.first ? score : Config::kSoftmax ? -INFINITY : 0.f;
      }
#if __CUDA_ARCH__ >= 1000
      // This keeps the branch. For Blackwell, ptxas 13.0 would predicate both sides, and every tile would issue both.
      __nanosleep(0);
#endif
    }
    if constexpr (Config::kSoftmax) {
      float const before[2] = {peak[0], peak[1]};
#pragma unroll
      for (int i = 0; i < kScores; ++i) peak[i / 2 % 2] = fmaxf(peak[i / 2 % 2], scores[i]);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        peak[h] = fmaxf(peak[h], __shfl_xor_sync(~0u, peak[h], 1));
        peak[h] = fmaxf(peak[h], __shfl_xor_sync(~0u, peak[h], 2));
        shrink[h] = relative_weight(before[h], peak[h]);
        total[h] *= shrink[h];
      }
#pragma unroll
      for (int i = 0; i < kScores; ++i) total[i / 2 % 2] += scores[i] = relative_weight(scores[i], peak[i / 2 % 2]);
    }
  }

  // Makes the sums of the earlier tiles relative to the new peaks.
  __device__ __forceinline__ void rescale(float (&sums)[kSums]) const {
#pragma unroll
    for (int i = 0; i < kSums * Config::kSoftmax; ++i) sums[i] *= shrink[i / 2 % 2];
  }

  __device__ __forceinline__ void store(float const (&sums)[kSums]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      total[h] += __shfl_xor_sync(~0u, total[h], 1);
      total[h] += __shfl_xor_sync(~0u, total[h], 2);
    }
    if constexpr (Config::kSplitsKeys) store_partial<0>(sums), store_partial<1>(sums);
    else store_result<0>(sums), store_result<1>(sums);
  }

  template <int h>
  __device__ __forceinline__ void store_partial(float const (&sums)[kSums]) const {
    if (index(h) >= p.rows()) return;
    float* const to = p.partial((int64_t(block.batch) * p.heads + block.head) * p.rows() + index(h), block.part);
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      if (i / 2 % 2 == h && column(i) < p.width) to[column(i)] = sums[i];
    }
    if (threadIdx.x % 4 == 0) to[p.width] = peak[h], to[p.width + 1] = total[h];
  }

  template <int h>
  __device__ __forceinline__ void store_result(float const (&sums)[kSums]) const {
    if (index(h) >= p.rows()) return;
    using Output = typename Config::Output;
    float const factor = normalizer<Config>(total[h]);
    auto* const row = p.stored(rows[h]);
    int64_t const step = p.result.stride[3];
    bool const in_pairs = step == 1 && p.width % 2 == 0 && Packed<Output, 2>::is_aligned(row);
#pragma unroll
    for (int i = 2 * h; i < kSums; i += 4) {
      int const left = column(i);
      Packed<Output, 2> pair{};
#pragma unroll
      for (int c = 0; c < 2; ++c)
        pair.put(c, Output::encode(Config::finish(p.in, rows[h], min(left + c, p.width - 1), sums[i + c] * factor)));
      if (in_pairs) {
        if (left < p.width) pair.store(row + left);
      } else {
        if (left < p.width) row[left * step] = pair.get(0);
        if (left + 1 < p.width) row[(left + 1) * step] = pair.get(1);
      }
    }
  }
};

constexpr int kMergeThreads = 128;

// A thread adds the parts of one result, in their order.
template <class Config>
__global__ void __launch_bounds__(kMergeThreads) merge_attention(__grid_constant__ AttentionParams<Config> const p) {
  wait_for_earlier_grids();
  int64_t const row = blockIdx.x;
  int const column = blockIdx.y * kMergeThreads + threadIdx.x;
  if (column >= p.width) return;
  float peak = -INFINITY, total = 0.f, sum = 0.f;
#pragma unroll 8
  for (int part = 0; part < p.parts; ++part) peak = fmaxf(peak, p.partial(row, part)[p.width]);
#pragma unroll 8
  for (int part = 0; part < p.parts; ++part) {
    float const* const own = p.partial(row, part);
    float const weight = Config::kSoftmax ? relative_weight(own[p.width], peak) : 1.f;
    sum += weight * own[column], total += weight * own[p.width + 1];
  }
  int const matrix = blockIdx.x / p.rows();
  Row const at = p.row(matrix / p.heads, matrix % p.heads, blockIdx.x % p.rows());
  p.stored(at)[column * p.result.stride[3]] =
      Config::Output::encode(Config::finish(p.in, at, column, sum * normalizer<Config>(total)));
}

template <class Config>
struct AttentionLauncher {
  static int64_t workspace(Call const& call) {
    auto const p = AttentionParams<Config>::of(call);
    return Config::kSplitsKeys ? p.all_rows() * p.parts * (p.width + 2) * sizeof(float) : 0;
  }

  // `given` is the kernel's parameter, which holds `p`.
  template <class Given>
  static int run(void (*kernel)(Given), Given const& given, AttentionParams<Config> const& p, int threads,
                 int shared_bytes, cudaStream_t stream) {
    if (p.blocks() > INT32_MAX || p.all_rows() > INT32_MAX) return cudaErrorInvalidConfiguration;
    if (int const status = launch(kernel, p.blocks(), threads, shared_bytes, stream, 1, given)) return status;
    if constexpr (Config::kSplitsKeys) {
      dim3 const grid(p.all_rows(), blocks_for(p.width, kMergeThreads));
      return launch(merge_attention<Config>, grid, kMergeThreads, 0, stream, 1, p);
    }
    return cudaSuccess;
  }
};

}  // namespace ucutlass
