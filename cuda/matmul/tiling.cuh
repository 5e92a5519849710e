// How a matmul of many rows is cut into jobs. A tile is WARPS blocks of the matrix times one group of rows.
//
// The workers take whole tiles in rounds. If the last round would leave at least half of them idle, its tiles are split
// along K, and the workers of a tile add up their sums. So every SM streams weights, however few the tiles.
#pragma once
#include "base/ptx.cuh"

// A thin job has registers for the sums of THIN_BLOCKS blocks times four octets of rows. With fewer rows it takes more
// sets of so many blocks, which then share each load of the input. A fourth set would spill, and weights of 16 bits,
// whose slices are one strip, gain nothing from a second.
INLINE constexpr u32 thin_block_sets(u32 rows, u32 slice_strips) {
  return THIN_BLOCKS < 4 || slice_strips == 1 || rows > 16 ? 1 : rows > 8 ? 2 : 3;
}

// A tile of a thin job has room for one round of `slice_strips` blocks. Most jobs of a narrow 4-bit matrix have two
// blocks, and so take two rounds at once, if there are registers for the inputs of both.
INLINE constexpr u32 thin_tile_rounds(u32 rows, u32 blocks, u32 slice_strips) {
  return slice_strips == 4 && blocks <= 2 && thin_block_sets(rows, slice_strips) > 1 ? 2 : 1;
}

struct Tiling {
  u32 groups, group_rows;
  u32 whole_tiles, parts;  // each of the other tiles has so many
  u32 cycles;              // roughly, for choosing between tilings

  INLINE Tiling(u32 groups, u32 group_rows, u32 column_tiles, u32 strips, u32 workers)
      : groups(groups), group_rows(group_rows) {
    const u32 tiles = groups * column_tiles, rounds = tiles / workers, left = tiles % workers;
    const u32 tile_cycles = strips * (4 * group_rows + 300), finish_cycles = 1000 + 34 * group_rows;
    const u32 sum_cycles = 3000 + 12 * group_rows;
    whole_tiles = tiles - left;
    parts = left ? max(1u, min(min(workers / left, strips / LEAST_PART_STRIPS), u32(MOST_K_PARTS))) : 1;
    if (tile_cycles / parts + sum_cycles >= tile_cycles) parts = 1;
    cycles = rounds * (tile_cycles + finish_cycles);
    if (left) cycles += (tile_cycles + finish_cycles) / parts + (parts > 1 ? sum_cycles : 0);
  }

  // Of the few that cut `rows` into equal groups.
  INLINE static Tiling best(u32 rows, u32 column_tiles, u32 strips, u32 workers) {
    auto with = [&](u32 groups) INLINED {
      const u32 group_rows = round_up(ceil_div(rows, groups), 16);
      return Tiling(ceil_div(rows, group_rows), group_rows, column_tiles, strips, workers);
    };
    const u32 fewest = ceil_div(rows, TILE_ROWS);
    Tiling chosen = with(fewest);
#pragma unroll 1
    for (u32 groups = fewest + 1; rows > MEMORY_BOUND_ROWS && groups <= fewest + 2; groups++)
      if (const Tiling other = with(groups); other.cycles < chosen.cycles) chosen = other;
    return chosen;
  }
};
