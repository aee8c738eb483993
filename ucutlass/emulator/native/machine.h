// What translated kernels see of the machine: a thread, and the operations behind instructions.py.
#pragma once
#include "scalar.h"

namespace emulator {

struct Block;
struct Touch;
struct Warp;

struct Dim3 {
  u32 x, y, z;
  u64 volume() const { return u64(x) * y * z; }
};

// An instruction is a run of integers: its case in the kernel's switch, its length, then the
// register that holds each operand. Literals and special registers have registers too.
using Code = const s32*;
constexpr int kHeader = 2;

struct Place {
  Dim3 ntid, ctaid, nctaid, clusterid, nclusterid, cluster_ctaid, cluster_nctaid;
  u32 cluster_ctarank, cluster_nctarank, smid, dynamic_smem_size;
};

struct Thread {
  Code pc;
  u64* registers;
  u8* local;
  Block* block;
  Warp* warp;
  Dim3 tid;
  u32 index, lane;
  u32 gather_mask, cluster_phase, failed_waits;
  u64 polled_address;
  Code polled_at;
  Touch* last_vector;
  bool barrier_predicate;

  u64& operand(int k) { return registers[pc[kHeader + k]]; }
};

struct Variable {
  const char* name;
  u8* data;
  u64 bytes;
};

struct Parameter {
  u32 offset, bytes;
};

struct Kernel {
  const char* name;
  Code code;
  const char* listing;  // one line for each instruction
  void (*begin)(Thread&, const Place&);
  const Parameter* parameters;  // ends with an empty one
  u32 registers;
  u32 accumulator_registers;  // the first so many registers are those that a wgmma result can reach
  u32 local_bytes, static_shared_bytes, max_threads;
  Dim3 required_cluster;
  u32 capability;  // as in sm_90a, which runs on no other card, or sm_80, which runs on later ones too
  bool runs_on_later_cards;
};

// Defined by the translation. Both arrays end with a null name.
extern const Kernel kernels[];
extern const Variable variables[];
void run(Thread&);

// Totals over threads, which only a translation that counts adds to.
struct Executed {
  u64 instructions, flops, matrix_flops;
};
extern Executed executed;

// Generic addresses of the other spaces lie in windows that no host pointer can have.
enum class Space : u64 { generic, global, shared, local, param };
constexpr u64 window(Space space) { return space > Space::global ? (0xffff0000 + u64(space)) << 32 : 0; }

// A shared address carries its block's rank in the cluster. The system keeps the first kilobyte.
constexpr u32 kRankShift = 24, kSharedStart = 1024;

enum Access { load, store };
// Atomic and volatile accesses are strong, and two of those do not race. A cp.async is in flight.
enum class Order { weak, strong, in_flight };
// `value` is what a store will write, where that is known.
u8* locate(Thread&, Space, u64 address, u32 bytes, Access, Order = Order::weak, const void* value = nullptr);
u8* locate_atomic(Thread&, Space, u64 address, u32 bytes);
void note_progress();
[[noreturn]] void trap(Thread&, const char* kind, const char* what);

// These leave the thread runnable.
void mbarrier_init(Thread&, u32 address, u32 count);
void mbarrier_invalidate(Thread&, u32 address);
void mbarrier_update(Thread&, u32 address, u32 arrivals, s32 bytes);
void cluster_arrive(Thread&, bool is_relaxed);
void proxy_fence(Thread&);
void memory_fence(Thread&);
void tma_load(Thread&, u32 rank, bool multicast, bool im2col, bool for_pair = false);
void tma_store(Thread&, u32 rank, bool adds);
void bulk_load(Thread&, Space from, bool multicast);
void bulk_store(Thread&);
void store_async(Thread&, u32 count, u32 element_bytes);
enum class MapField { global_address, global_dim, global_stride };
void replace_in_tensor_map(Thread&, Space, MapField);
void tma_commit(Thread&);
void copy_async(Thread&, u32 wanted);
void copy_commit(Thread&);
void copy_wait(Thread&, u32 groups_left);
enum class MmaKind { f16, tf32, i8, f8f6f4, mxf8f6f4, mxf4, mxf4nvf4 };
void tcgen05_mma(Thread&, u32 blocks, MmaKind, bool a_is_in_tensor_memory, u32 masks, u32 scales);
void tcgen05_copy(Thread&, u32 blocks, u32 rows, u32 bits);
void tcgen05_commit(Thread&, bool multicast);
void try_cancel(Thread&, bool multicast);
u32 cancelled_block(u64 answer, u32 axis);

// These set the thread's pc and may suspend it, so `run` returns after each of them.
enum class Shuffle { idx, up, down, bfly };
enum class Vote { none, all, any, uni, ballot, popc };
// Sixteen elements of e2m1 take 8 bytes, and those of padded_e2m1 are followed by a gap of as many.
enum class Element { f16, bf16, tf32, e4m3, e5m2, s8, u8, e2m1, padded_e2m1 };
// A matrix of wmma, and the registers that each lane has for it.
struct Fragment {
  u32 rows, columns, element_bytes, registers;
  bool is_accumulator;
};
void end_time_slice(Thread&);
void end_poll(Thread&, u64 address);
void exit_thread(Thread&);
void mbarrier_wait(Thread&, bool may_sleep);
void barrier(Thread&, u32 id, u32 threads, bool waits, Vote = Vote::none, bool predicate = false);
void cluster_wait(Thread&);
void wait_for_earlier_grids(Thread&);
void sync_warp(Thread&);
void active_mask(Thread&);
void move_fragment(Thread&, Access, Space, Fragment, bool is_row_major);
void wmma(Thread&, Element, Fragment d, Fragment a, Fragment b, Fragment c);
void elect(Thread&);
void shuffle(Thread&, Shuffle, bool has_predicate);
void vote(Thread&, Vote);
void reduce_warp(Thread&, u64 (*combine)(u64, u64));
void move_matrices(Thread&, Access, Space, int count, bool transposed);
void copy_tensor_map(Thread&);
void tma_wait(Thread&, u32 groups_left);
void wgmma(Thread&, u32 n, Element a, Element b, bool a_is_in_registers);
void mma_sync(Thread&, Element a, Element b, u32 scales = 0, bool scales_are_powers = false);
void wgmma_fence(Thread&);
void wgmma_commit(Thread&);
void wgmma_wait(Thread&, u32 groups_left);
void allocate_tensor_memory(Thread&, u32 blocks);
void free_tensor_memory(Thread&, u32 blocks);
void relinquish_tensor_memory(Thread&);
void move_tensor_memory(Thread&, Access, u32 bits, u32 count, bool is_split);
void wait_for_tensor_memory(Thread&, Access);

}  // namespace emulator
