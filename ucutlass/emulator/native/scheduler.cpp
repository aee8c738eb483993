// Runs a grid: one block on each SM at a time, their warps interleaved in an order set by the seed.
#include <chrono>
#include <cstring>

#include "state.h"

namespace emulator {

Launch* launch;
Executed executed;

namespace {

// So many rounds in which threads poll and nothing changes are a spin-wait that will not end.
constexpr u32 kIdleRounds = 2000;
// Bounds a warp's turn, and the delay of asynchronous work while threads keep running.
constexpr u32 kPassesPerTurn = 64, kRoundsPerCompletion = 256;

struct Random {
  u64 state;
  u32 below(u32 bound) {
    state = state * 6364136223846793005 + 1442695040888963407;
    return (state >> 32) * bound >> 32;
  }
};

Dim3 cluster_grid() {
  Dim3 grid = launch->grid, cluster = launch->cluster;
  return {grid.x / cluster.x, grid.y / cluster.y, grid.z / cluster.z};
}

void start_block(Block& block) {
  const Kernel& kernel = *launch->kernel;
  u32 threads = launch->block.volume(), warps = (threads + 31) / 32;
  block.live_warps = warps;
  block.shared.assign(kernel.static_shared_bytes + launch->dynamic_shared_bytes, kPoison);
  block.local.assign(u64(threads) * kernel.local_bytes, kPoison);
  block.registers.assign(u64(threads) * kernel.registers, ~0ull);
  block.threads.assign(threads, {});
  block.warps.assign(warps, {});
  block.warpgroups.assign((warps + 3) / 4, {});
  block.tensor_memory = nullptr;
  block.stores.clear();
  block.stores.resize(threads);
  for (Barrier& barrier : block.barriers) barrier = {};
  block.knowledge.assign(threads, {});
  block.history.resize((block.shared.size() + 15) / 16);
  for (History& history : block.history) history.writes.clear(), history.reads.clear();
  u32& slots = block.cluster->slots;
  for (Warp& warp : block.warps) warp.slot = slots, warp.time = 1, slots += kWarpSlots;
  for (Warpgroup& group : block.warpgroups) group.slot = slots++;
  for (u32 index = 0; index < threads; ++index) {
    Thread& t = block.threads[index];
    t.pc = kernel.code;
    t.registers = block.registers.data() + u64(index) * kernel.registers;
    t.local = block.local.data() + u64(index) * kernel.local_bytes;
    t.block = &block;
    t.warp = &block.warps[index / 32];
    t.tid = unflatten(index, launch->block);
    t.index = index;
    t.lane = index % 32;
    t.warp->lanes = &t - t.lane;
    t.warp->runnable = t.warp->live |= 1u << t.lane;
    kernel.begin(t, block.place);
  }
}

void start_cluster(Cluster& cluster, u64 index, u32 slot) {
  Dim3 shape = launch->cluster, id = unflatten(index, cluster_grid());
  u32 size = shape.volume();
  cluster.blocks.resize(size);
  cluster.live_threads = size * launch->block.volume();
  cluster.arrived = cluster.phase = cluster.slots = 0;
  cluster.meeting = cluster.exited = {};
  cluster.published = nullptr;
  cluster.channels.clear();
  cluster.may_overlap = launch->may_overlap;
  for (u32 rank = 0; rank < size; ++rank) {
    Dim3 within = unflatten(rank, shape);
    Dim3 ctaid{id.x * shape.x + within.x, id.y * shape.y + within.y, id.z * shape.z + within.z};
    Block& block = cluster.blocks[rank];
    block.cluster = &cluster;
    block.number = index * size + rank;
    block.place = {launch->block,
                   ctaid,
                   launch->grid,
                   id,
                   cluster_grid(),
                   within,
                   shape,
                   rank,
                   size,
                   slot * size + rank,
                   launch->dynamic_shared_bytes};
    start_block(block);
  }
}

// Lets a warp get as far ahead of the others as it can, which is what exposes a missing barrier.
void take_turn(Warp& warp, Random& random) {
  warp.yielded = warp.polling = 0;
  for (u32 pass = 0; pass < kPassesPerTurn && warp.runnable & ~warp.yielded; ++pass)
    for (u32 k = 0, scramble = random.below(32); k < 32; ++k)
      if ((warp.runnable & ~warp.yielded) >> (k ^ scramble) & 1) run(warp.lanes[k ^ scramble]);
  if (warp.converging && !(warp.runnable & ~warp.polling)) converge(warp);
}

bool complete_one(std::vector<std::function<void()>>& in_flight, Random& random) {
  if (in_flight.empty()) return false;
  auto chosen = in_flight.begin() + random.below(in_flight.size());
  std::function<void()> work = std::move(*chosen);
  in_flight.erase(chosen);
  work();
  return launch->progressed = true;
}

}  // namespace

void note_progress() { launch->progressed = true; }

void end_time_slice(Thread& t) {
  t.warp->yielded |= 1u << t.lane;
  launch->progressed = true;
}

// Follows an instruction that a spin-wait could be made of, and lets the other threads run.
void end_poll(Thread& t, u64 address) {
  launch->progressed |= t.polled_at == t.pc && t.polled_address != address;
  t.polled_at = t.pc;
  t.polled_address = address;
  t.warp->yielded |= 1u << t.lane;
  t.warp->polling |= 1u << t.lane;
  advance(t);
}

// griddepcontrol.wait returns when no other thread can run, so that every access that can come first does.
void wait_for_earlier_grids(Thread& t) {
  Cluster& cluster = *t.block->cluster;
  if (!cluster.may_overlap) return advance(t);
  suspend(t);
  cluster.dependents.push_back(&t);
  if (cluster.dependents.size() > 1) return;
  launch->waits.push_back([&cluster] {
    cluster.may_overlap = false;
    for (Thread* dependent : std::exchange(cluster.dependents, {})) advance(*dependent);
  });
}

void exit_thread(Thread& t) {
  finish_stores(t, ~0ull);
  if (launch->has_shared_memory) release(t, t.block->cluster->exited);
  suspend(t);
  Warp& warp = *t.warp;
  warp.live &= ~(1u << t.lane);
  if (!warp.live) count_requests(warp);
  // Lanes that were waiting for this one try again without it.
  warp.runnable |= warp.gathered;
  warp.gathered = 0;
  leave_barriers(t);
  if (!t.block->live_warps && t.block->tensor_memory) leave_tensor_memory(*t.block);
  launch->progressed = true;
}

void execute(Launch& current) {
  launch = &current;
  launch->has_shared_memory = launch->kernel->static_shared_bytes + launch->dynamic_shared_bytes;
  auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(session->time_limit_ms);
  Random random{session->seed * 0x9e3779b97f4a7c15 + 1};
  u64 grid = cluster_grid().volume(), size = launch->cluster.volume();
  u64 total = session->sampled_clusters ? min(grid, session->sampled_clusters) : grid;
  if (session->only_cluster) total = 1;
  // A sample has one cluster from each equal stretch of the grid.
  auto chosen = [&](u64 k) {
    if (session->only_cluster) return session->only_cluster - 1;
    return total == grid ? k : k * grid / total + random.below(grid / total);
  };
  if (Profile& profile = session->profile; !profile.blocks) {
    profile.blocks = grid * size, profile.threads = launch->block.volume();
    profile.shared_bytes = launch->kernel->static_shared_bytes + launch->dynamic_shared_bytes;
  }
  u64 started = session->last_clusters ? total - min(total, session->last_clusters) : 0;
  std::vector<Cluster> clusters(min(total - started, (session->sms + size - 1) / size));
  launch->take_cluster = [&]() -> std::optional<Dim3> {
    if (started == total) return {};
    return unflatten(chosen(started++), cluster_grid());
  };
  std::vector<Warp*> warps;
  for (Cluster& cluster : clusters) {
    start_cluster(cluster, chosen(started++), &cluster - clusters.data());
    for (Block& block : cluster.blocks)
      for (Warp& warp : block.warps) warps.push_back(&warp);
  }

  for (u64 round = 1, idle_rounds = 0;; ++round) {
    launch->progressed = false;
    for (u32 k = warps.size(); k > 1; --k) std::swap(warps[k - 1], warps[random.below(k)]);
    for (Warp* warp : warps) take_turn(*warp, random);

    bool live = false, busy = false, polling = false;
    for (Warp* warp : warps) {
      live |= warp->live != 0;
      busy |= (warp->runnable & ~warp->polling) != 0;
      polling |= warp->polling != 0;
    }
    bool overdue = round % kRoundsPerCompletion == 0;
    bool resumed = (!busy || overdue) && complete_one(launch->waits, random);
    if ((!busy && !resumed) || overdue) complete_one(launch->loads, random);

    // A load into a finished cluster is a fault, which must come before another takes its place.
    bool vacancy = false;
    for (Cluster& cluster : clusters) vacancy |= !cluster.live_threads && started < total;
    if (vacancy || !live)
      while (complete_one(launch->loads, random)) {
      }
    if (!live && started == total) return;
    for (Cluster& cluster : clusters)
      if (!cluster.live_threads && started < total)
        start_cluster(cluster, chosen(started++), &cluster - clusters.data());

    idle_rounds = launch->progressed ? 0 : idle_rounds + polling;
    if (idle_rounds > kIdleRounds || !(launch->progressed || busy || polling))
      fail_stuck(clusters, "deadlock", "deadlock: every thread waits for something that none will do");
    if (session->most_instructions && executed.instructions > session->most_instructions)
      fail_stuck(clusters, "timeout", format("the launch still runs after %lu instructions", executed.instructions));
    if (std::chrono::steady_clock::now() > deadline)
      fail_stuck(clusters, "timeout",
                 format("the launch still runs after %g s", session->time_limit_ms / 1e3));
  }
}

}  // namespace emulator
