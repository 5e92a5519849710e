// Kernels that quantise to MXFP4 and NVFP4 and pack them, with the same bits as `encode` in mpkspec/ir/formats/fp4.py.
#pragma once
#include "formats/fp4.cuh"
#include "formats/nibble_pack.cuh"

// Rounds to nearest, ties to even, and saturates at 6.
INLINE u32 to_e2m1(float x) {
  const float size = __uint_as_float(__float_as_uint(x) & MAGNITUDE_BITS);
  const u32 code = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) + (size > 2.5f) +
                   (size >= 3.5f) + (size > 5.0f);
  return __float_as_uint(x) >> 31 << 3 | code;
}

// A group's word is its scale.
struct Mxfp4Codec {
  static constexpr u32 group = Mxfp4::GROUP_K;
  u32 unused;  // NIBBLE_KERNELS gives every codec a setting

  // A power of two that scales the largest magnitude to between 3.5 and 7.
  INLINE u32 scales_of(float least, float most) const {
    const u32 exponent = ((__float_as_uint(max(-least, most)) & MAGNITUDE_BITS) + (1 << 21)) >> 23;
    return (max(exponent, 3u) - 2) << 23;
  }
  INLINE u32 code_of(float number, u32 scales) const { return to_e2m1(number / __uint_as_float(scales)); }
  INLINE u32 placed(u32 code, int reg, u32) const { return place_e2m1(code, reg); }
  INLINE u32 slice_bytes() const { return Mxfp4::SLICE_BYTES; }
  INLINE void store(unsigned char* slice, u32 row, u32 k, u32 scales) const {
    slice[fp4_scale_offset(row, k, group)] = (scales >> 23) + Mxfp4::SCALE_EXPONENT;
  }
};

// A group's word is the matrix's scale, with the group's own, in e4m3, in the lowest byte.
struct Nvfp4Codec {
  static constexpr u32 group = Nvfp4::GROUP_K;
  u32 matrix_scale;  // to quantise with

  INLINE static float group_scale(u32 scales) {
    const u32 code = scales & 0x7Fu;
    return code < 8 ? code * 0x1p-9f : __uint_as_float((code + ((127 - 7) << 3)) << 20);
  }

  INLINE u32 scales_of(float least, float most) const {
    return matrix_scale | to_e4m3(max(-least, most) / (6.0f * __uint_as_float(matrix_scale))) & 0x7Fu;
  }
  INLINE u32 code_of(float number, u32 scales) const {
    return scales & 0xFFu ? to_e2m1(number / (group_scale(scales) * float_part(scales))) : 0;
  }
  // A packed scale cannot represent zero, so such a group's codes are zeroed instead.
  INLINE u32 placed(u32 code, int reg, u32 scales) const { return scales & 0xFFu ? place_e2m1(code, reg) : 0; }
  INLINE u32 slice_bytes() const { return Nvfp4::SLICE_BYTES; }
  INLINE void store(unsigned char* slice, u32 row, u32 k, u32 scales) const {
    slice[fp4_scale_offset(row, k, group)] = __float_as_uint(group_scale(scales) * 0x1p74f) >> 20 & 0xFFu;
    reinterpret_cast<float*>(slice + Nvfp4::FACTORS_OFFSET)[row % BLOCK_ROWS / 8] = float_part(scales) * 0x1p52f;
  }
};

NIBBLE_KERNELS(mxfp4, Mxfp4Codec)
NIBBLE_KERNELS(nvfp4, Nvfp4Codec)
