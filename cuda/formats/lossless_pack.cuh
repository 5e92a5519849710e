// The kernel that turns strips of bfloat16 into those of formats/lossless.cuh.
#pragma once
#include "formats/lossless.cuh"
#include "formats/pack.cuh"

constexpr u32 WINDOW = 15;                           // nonzero exponents that four bits hold
constexpr u32 MOST_TOP = 127 + WINDOW, UNFIT = ~0u;  // a row's power of two must be a bfloat16

// The weight divided by 2^(top - WINDOW), or UNFIT if that is inexact or its exponent needs over four bits.
INLINE u32 within_window(u32 bits, u32 top) {
  const int exponent = bits >> 7 & 0xFFu, own = exponent - int(top - WINDOW);
  if (own > int(WINDOW)) return UNFIT;
  if (own >= 1 || top == WINDOW) return bits - ((top - WINDOW) << 7);
  if (!(bits & 0x7FFFu)) return bits;
  const u32 mantissa = bits & 0x7Fu | (exponent ? 0x80u : 0), shift = min(int(exponent ? 1 : 0) - own, 8);
  return mantissa >> shift << shift == mantissa ? bits & 0x8000u | mantissa >> shift : UNFIT;
}

// The largest exponent field in row `row` of the strip, or with `is_lower` in the row eight below. It is clamped to
// [WINDOW, MOST_TOP].
INLINE u32 top_exponent(const u32* strip, u32 row, u32 is_lower) {
  u32 top = WINDOW;
  for (u32 i = 0; i < 32; i++) {
    const u32 pair = strip[(i / 8 * 32 + row * 4 + i % 8 / 2) * 4 + i % 2 * 2 + is_lower];
    top = max(top, max(pair >> 7 & 0xFFu, pair >> 23 & 0xFFu));
  }
  return min(top, MOST_TOP);
}

// A thread takes a strip. `spills->count` may pass the capacity, which tells the host how much room to make.
extern "C" __global__ void compress_strips(uint4* pack, const uint4* plain, Spills* spills, u32 strips) {
  for (u32 number = grid_thread(); number < strips; number += grid_threads()) {
    const uint4* whole = plain + u64(number) * Lossless::SPILLED_SIZE;
    const u32* pairs = reinterpret_cast<const u32*>(whole);
    u32* words = reinterpret_cast<u32*>(pack + u64(number) * Lossless::SIZE);
    u32 *patches = words + Lossless::PATCHES_AT * 4, unfit = 0;
    for (u32 row = 0; row < 8; row++) {
      const u32 upper_top = top_exponent(pairs, row, false), lower_top = top_exponent(pairs, row, true);
      reinterpret_cast<unsigned short*>(words + Lossless::POWERS_AT * 4)[row] =
          (upper_top - WINDOW + 127) | (lower_top - WINDOW + 127) << 8;
      for (u32 lane = row * 4; lane < row * 4 + 4; lane++)
        for (u32 fragment = 0; fragment < 4; fragment++) {
          u32 high = 0;
          for (u32 word = fragment * 2; word < fragment * 2 + 2; word++) {
            u32 low = 0, own_high = 0;
            for (u32 i = 0; i < 4; i++) {
              const u32 reg = word * 2 + i / 2,
                        bits = pairs[(fragment * 32 + lane) * 4 + reg % 4] >> i % 2 * 16 & 0xFFFFu;
              const u32 code = within_window(bits, reg % 2 ? lower_top : upper_top);
              if (code != UNFIT) low |= (code & 0xFFu) << 8 * i, own_high |= code >> 8 << 8 * i;
              else if (unfit++ < Lossless::PATCHES) patches[unfit - 1] = Lossless::patch_of(lane, reg, i % 2, bits);
            }
            words[(word / 4 * 32 + lane) * 4 + word % 4] = low;
            high |= word % 2 ? own_high << 4 | own_high >> 28 : own_high;
          }
          words[(Lossless::HIGH_AT + lane) * 4 + fragment] = high;
        }
    }
    if (unfit <= Lossless::PATCHES) continue;
    patches[0] = Lossless::SPILLED, patches[1] = atomicAdd(&spills->count, 1u);
    if (patches[1] < spills->capacity)
      for (u32 i = 0; i < Lossless::SPILLED_SIZE; i++)
        const_cast<uint4*>(spills->strips)[u64(patches[1]) * Lossless::SPILLED_SIZE + i] = whole[i];
  }
}
