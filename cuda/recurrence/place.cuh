// Where a sequence's fixed-size state lies. mpkspec/lower/schedule/page_groups.py lays it out.
//
// Its pages come from the same pool as the KV cache, and are listed in the sequence's last page table. A layer's state
// is a run of equal blocks, and no block straddles two pages.
#pragma once
#include "attention/cache.cuh"

template <int BLOCK_BYTES>
struct FixedPlace {
  u32 first_block;

  INLINE float* block(const Launch& launch, u32 slot, u32 number) const {
    constexpr u32 IN_A_PAGE = PAGE_BYTES / BLOCK_BYTES;
    const u32 own = first_block + number;
    char* page = page_address(launch, page_table_of(launch, slot, PAGE_GROUPS - 1)[own / IN_A_PAGE]);
    return reinterpret_cast<float*>(page + own % IN_A_PAGE * BLOCK_BYTES);
  }
};
