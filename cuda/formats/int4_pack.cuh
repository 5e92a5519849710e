// Kernels that quantise to INT4 and pack it, with the same bits as `encode` in mpkspec/ir/formats/int4.py.
#pragma once
#include "formats/int4.cuh"
#include "formats/nibble_pack.cuh"

// A group's word is its scale, with the zero point in the lowest byte.
struct Int4Codec {
  u32 group;

  INLINE u32 scales_of(float least, float most) const {
    const float scale = round_up_to_bf16((most - least) / 15.0f);
    return __float_as_uint(scale) | int(rintf(-least / scale));
  }
  INLINE u32 code_of(float number, u32 scales) const {
    return min(max(int(rintf(number / float_part(scales))) + int(scales & 0xFFu), 0), 15);
  }
  INLINE u32 placed(u32 code, int reg, u32) const { return code << 4 * reg; }
  INLINE u32 slice_bytes() const { return NIBBLE_CODES_BYTES + int4_scales_bytes(group); }
  INLINE void store(unsigned char* slice, u32 row, u32 k, u32 scales) const {
    const u32 index = (k % NIBBLE_SLICE_K / group * 8 + row % 8) * 2 + row % BLOCK_ROWS / 8;
    const u32 word = __float_as_uint(float_part(scales) * 64.0f) & ~0xFFu | scales & 0xFFu;
    reinterpret_cast<u32*>(slice + NIBBLE_CODES_BYTES)[index] = word;
  }
};

NIBBLE_KERNELS(int4, Int4Codec)
