// Where keys and values lie in the paged cache. mpkspec/ir/state.py gives the sizes.
//
// A page holds PAGE_TOKENS tokens of a group of layers, head after head. A head's share is, for each eight tokens,
// their keys and then their values, each as [DIMS / 8] matrices of [8 tokens][8 dims]. Both ldmatrix and wgmma read
// those.
#pragma once
#include "base/ptx.cuh"

constexpr u32 PAGE_SLABS = PAGE_TOKENS / SLAB_TOKENS;

template <int DIMS>
INLINE constexpr u32 key_index(u32 token, u32 dim) {
  return token / 8 * 16 * DIMS + dim / 8 * 64 + token % 8 * 8 + dim % 8;
}

template <int DIMS>
INLINE constexpr u32 value_index(u32 token, u32 dim) {
  return 8 * DIMS + key_index<DIMS>(token, dim);
}

INLINE const u32* page_table_of(const Launch& launch, u32 slot, u32 page_group) {
  return launch.page_tables + u64(slot * PAGE_GROUPS + page_group) * launch.table_pages;
}

// The pool grows by extents, and an entry of a page table names an extent and a page in it.
INLINE char* page_address(const Launch& launch, u32 entry) {
  return launch.extents[entry >> EXTENT_SHIFT] + (entry & (1u << EXTENT_SHIFT) - 1) * PAGE_BYTES;
}

// One layer's cache.
struct CachePlace {
  u64 offset_bytes;  // from the start of a page
  u32 page_group;

  // One head's share of the page that holds the row's own token.
  template <int DIMS>
  INLINE bf16* page_of(const Launch& launch, const Row& row, int kv_head) const {
    char* page = page_address(launch, page_table_of(launch, row.slot, page_group)[row.position / PAGE_TOKENS]);
    return reinterpret_cast<bf16*>(page + offset_bytes) + kv_head * 2 * PAGE_TOKENS * DIMS;
  }
};

// The slabs [first, last) that one of `parts` parts takes, of the tokens before `end` that the token at `position`
// sees. Parts begin at whole tiles, the first at that in which the window does. A window of 0 is no window.
struct Slabs {
  u32 first, last;

  INLINE Slabs(int position, int end, int window, u32 tile_slabs, u32 part, u32 parts) {
    first = window ? max(0, position + 1 - window) / SLAB_TOKENS / tile_slabs * tile_slabs : 0;
    last = ceil_div(end, SLAB_TOKENS);
    if (parts > 1) {
      const u32 tiles = ceil_div(last - first, tile_slabs);
      last = min(last, first + tiles * (part + 1) / parts * tile_slabs);
      first += tiles * part / parts * tile_slabs;
    }
  }
};

struct AttentionSettings {
  float scale;
  const float* sinks;
};
