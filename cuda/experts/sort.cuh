// Sorts a step's (row, choice) pairs by expert, so that each chosen expert's matmul reads adjacent rows, and its
// weights once. mpkspec/ir/records.py names the columns of the table that it writes.
#pragma once
#include "kernel/worker.cuh"

// Counts each expert's pairs before `first` in the high halves of counts[0], and from `last` on in those of counts[1].
template <int TOP, int EXPERTS, class Route>
INLINE void count_other_pairs(Route route, u32 pairs, u32 first, u32 last, u32 (*counts)[EXPERTS]) {
  constexpr int AT_ONCE = 16;
#pragma unroll 1
  for (u32 base = thread_id(); base < pairs; base += WORKERS * AT_ONCE) {
    float experts[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const u32 pair = min(base + i * WORKERS, pairs - 1);
      experts[i] = route[pair / TOP][pair % TOP];
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      if (const u32 pair = base + i * WORKERS; pair < pairs && (pair < first || pair >= last))
        atomicAdd(&counts[pair >= last][u32(experts[i])], 1 << 16);
  }
}

// The sort is stable, so every rank gets the same order. Each expert's pairs begin at a multiple of 8, and the gaps
// repeat row 0. Shape gives experts, top and workers. Its scattered stores take most of the time, so each worker counts
// all the pairs, but stores only its own run of them.
template <class Shape, class Route, class Table>
INLINE void sort_pairs(Worker& worker, Route route, Table table) {
  constexpr int EXPERTS = Shape::experts, TOP = Shape::top, SHARES = Shape::workers * WARPS;
  constexpr int AT_ONCE = smaller(8, ceil_div(ROWS * TOP, 32 * SHARES));
  static_assert(Table::COLUMNS == PAIR_STRIDE && PAIR_EXPERT == 0 && PAIR_WEIGHT == 1 && PAIR_ROW == 2 &&
                PAIR_POSITION == 3);
  struct Scratch {
    u32 next[WARPS][EXPERTS];  // a warp's count of each expert's pairs, and then the next place for one
    u32 of_warp[WARPS];
  };
  Scratch& scratch = worker.scratch<Scratch>();
  u32* next = scratch.next[warp_id()];
#pragma unroll 1
  for (int expert = lane_id(); expert < EXPERTS; expert += 32) next[expert] = 0;
  worker.wait();
  // After a missed deadline the route may hold anything.
  const u32 pairs = worker.any_missed() ? 0 : live_rows() * TOP;
  const u32 each = round_up(ceil_div(pairs, SHARES), 32);
  const u32 worker_first = Shape::workers > 1 ? worker.task().first * WARPS * each : 0;
  const u32 first = worker_first + warp_id() * each, last = min(first + each, pairs);
  const bool writes_groups = Shape::workers == 1 || worker.task().first == 0;

  // Calls visit(pair, its entry, whether there is one) on the whole warp, for the warp's pairs in order.
  auto each_pair = [&](auto visit) INLINED {
#pragma unroll 1
    for (u32 base = first; base < last; base += 32 * AT_ONCE) {
      float4 entries[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const u32 pair = min(base + 32 * i + lane_id(), last - 1), row = pair / TOP;
        entries[i] = {route[row][pair % TOP], route[row][TOP + pair % TOP], float(row),
                      float(worker.row(row).position)};
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) visit(base + 32 * i + lane_id(), entries[i], base + 32 * i + lane_id() < last);
    }
  };

  each_pair([&](u32, float4 entry, bool exists) INLINED {
    if (exists) atomicAdd(next + u32(entry.x), 1);
  });
  if constexpr (Shape::workers > 1)
    count_other_pairs<TOP>(route, pairs, worker_first, worker_first + WARPS * each, scratch.next);
  sync_workers();

  u32 places = 0, groups = 0;
#pragma unroll 1
  for (int expert = thread_id(); expert < round_up(EXPERTS, WORKERS); expert += WORKERS) {
    u32 count = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) count += expert < EXPERTS ? scratch.next[warp][expert] : 0;
    count = count % (1 << 16) + (count >> 16);
    const u32 own_groups = ceil_div(count, TILE_ROWS);
    const PrefixSum octets_and_groups(ceil_div(count, 8) | own_groups << 16, scratch.of_warp);
    const u32 start = places + octets_and_groups.before % (1 << 16) * 8,
              first_group = groups + (octets_and_groups.before >> 16);
    places += octets_and_groups.total % (1 << 16) * 8, groups += octets_and_groups.total >> 16;
    if (!count) continue;
#pragma unroll
    for (u32 warp = 0, place = start + (scratch.next[0][expert] >> 16); warp < WARPS; warp++) {
      const u32 own = scratch.next[warp][expert] % (1 << 16);
      scratch.next[warp][expert] = place, place += own;
    }
    if (!writes_groups) continue;
#pragma unroll 1
    for (u32 gap = start + count; gap % 8; gap++) *reinterpret_cast<float4*>(table[gap]) = {float(expert), 0, 0, 0};
#pragma unroll 1
    for (u32 group = 0; group < own_groups; group++) {
      float* entry = table[first_group + group];
      entry[GROUP_EXPERT] = expert, entry[GROUP_FIRST] = start + group * TILE_ROWS;
      entry[GROUP_ROWS] = min(TILE_ROWS, count - group * TILE_ROWS);
    }
  }
  if (writes_groups && thread_id() == 0) table[0][PAIR_COUNT] = places, table[0][PAIR_GROUPS] = groups;
  sync_workers();

  each_pair([&](u32 pair, float4 entry, bool exists) INLINED {
    const u32 expert = entry.x, alike = __match_any_sync(ALL_LANES, exists ? expert : ~0u);
    const u32 before = __popc(alike & (1u << lane_id()) - 1), place = next[expert] + before;
    __syncwarp();
    if (exists && !before) next[expert] = place + __popc(alike);
    __syncwarp();
    if (exists) *reinterpret_cast<float4*>(table[place]) = entry, table[pair][PAIR_PLACE] = place;
  });
  worker.publish();
}
