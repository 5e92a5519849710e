// Where keys and values lie in the paged cache. mpkspec/ir/state.py gives the sizes.
//
// A page holds PAGE_TOKENS tokens of a group of layers, head after head. A token of a head is a row of 16-bit words,
// and each eight tokens are a run of matrices of [8 tokens][8 words], which both ldmatrix and wgmma read. A row is the
// key and then the value, or just the key where the value is its first dims. In FP8, a word holds a dim of both. A slab
// is SLAB_TOKENS tokens of one head.
#pragma once
#include "kernel/polling.cuh"

constexpr u32 PAGE_SLABS = PAGE_TOKENS / SLAB_TOKENS;

// What the cached numbers are multiplied by.
struct CacheScales {
  float key = 1.0f, value = 1.0f;
};

INLINE CacheScales scales_at(const float* pair) { return {pair[0], pair[1]}; }

// How keys and values are stored, and how loaded words become operands of an mma. See also attention/fp8_cache.cuh.
template <bool IS_FP8>
struct CacheFormat;

template <>
struct CacheFormat<false> {
  static constexpr bool HOLDS_NAN = true;

  INLINE static uint4 keys(uint4 words) { return words; }
  INLINE static uint4 values(uint4 words) { return words; }

  // Stores the packet of a thread's keys, or values, that starts at numbers.at[first].
  template <bool ARE_VALUES, class Span, class Numbers>
  INLINE static void put(bf16* to, const Span& span, const Numbers& numbers, int first, CacheScales) {
    store_packet(to, span.bf16_packet(numbers, first));
  }

  template <class Span, class Numbers>
  INLINE static void put_both(bf16* to_keys, bf16* to_values, const Span& span, const Numbers& keys,
                              const Numbers& values, int first, CacheScales) {
    store_global(to_keys, span.bf16_packet(keys, first));
    store_global(to_values, span.bf16_packet(values, first));
  }
};

// Shape gives token_words, first_value (the word of a row at which its value begins) and is_fp8.
template <class Shape>
struct Cached : CacheFormat<Shape::is_fp8> {
  static constexpr int SLAB_WORDS = SLAB_TOKENS * Shape::token_words;

  INLINE static constexpr u32 key_index(u32 token, u32 dim) {
    return token / 8 * 8 * Shape::token_words + dim / 8 * 64 + token % 8 * 8 + dim % 8;
  }
  INLINE static constexpr u32 value_index(u32 token, u32 dim) { return 8 * Shape::first_value + key_index(token, dim); }

  // A team zeroes the values after a prompt's last token, to the end of its tile of Shape::prefill_slabs. Prefill
  // multiplies whole tiles, and a softmax weight of zero would not cancel a NaN there.
  template <int DIMS, int TEAM>
  INLINE static void clear_values_after(bf16* head, u32 token, u32 member) {
#pragma unroll 1
    for (u32 later = token + 1; later % (Shape::prefill_slabs * SLAB_TOKENS); later++)
#pragma unroll 1
      for (u32 dim = member * 8; dim < DIMS; dim += TEAM * 8)
        *reinterpret_cast<uint4*>(head + value_index(later, dim)) = {};
  }
};

// A mask for a register with the values of `token` and `token + 1`, which clears those from `end` on. An unused slot of
// the cache may hold a NaN, which a softmax weight of zero would not cancel.
INLINE u32 token_pair_mask(int token, int end) {
  return (token < end ? 0xFFFFu : 0u) | (token + 1 < end ? 0xFFFF0000u : 0u);
}

// With a window, how many tokens the one at `position` attends to, itself included. Shape gives window, skips_first,
// and is_chunked, where the window restarts at each multiple of its size.
template <class Shape>
INLINE int reach_of(int position) {
  if constexpr (Shape::skips_first) return position;  // see ir/state.py
  else if constexpr (Shape::is_chunked) return u32(position) % Shape::window + 1;
  return Shape::window;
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
  template <class Shape>
  INLINE bf16* page_of(const Launch& launch, const Row& row, int kv_head) const {
    char* page = page_address(launch, page_table_of(launch, row.slot, page_group)[row.position / PAGE_TOKENS]);
    return reinterpret_cast<bf16*>(page + offset_bytes) + kv_head * PAGE_TOKENS * Shape::token_words;
  }
};

// The slabs [first, last) of one of `parts` parts of a context. The context is the tokens before `end` that the query
// at `position` attends to. Parts begin on tile boundaries, and the first at the tile where the window starts. A window
// of 0 is no window.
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

// A slab that is too large for a slot of a ring comes as two tiles, of eight tokens each.
INLINE constexpr u32 tiles_of_a_slab(u32 slab_bytes) { return HALVES_SLABS && slab_bytes > MOST_SLAB_BYTES ? 2 : 1; }

// Calls send(source, bytes) for the tile of `slabs` slabs, or for each half of a slab that takes two tiles.
template <class Send>
INLINE void each_tile_of(const char* source, u32 slabs, u32 slab_bytes, Send send) {
  const u32 tiles = tiles_of_a_slab(slab_bytes), bytes = slabs * slab_bytes >> (tiles - 1);
#pragma unroll 1
  for (u32 tile = 0; tile < tiles; tile++) send(source + tile * bytes, bytes);
}

struct AttentionSettings {
  float scale;
  const float* sinks;
  CacheScales scales;

  // The scale of q . k, where k is as cached.
  INLINE float product_scale() const { return scale * scales.key; }
};
