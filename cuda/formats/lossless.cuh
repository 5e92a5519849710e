// Lossless compression of bfloat16 weights, to 12.25 bits each.
//
// A weight keeps its sign and mantissa. Its exponent is cut to four bits, relative to the largest exponent of its row
// in the strip. Read as a bfloat16, that code is the weight divided by the row's power of two, and zero is still zero.
// The few weights that do not fit are coded as zero, and patched in registers. A strip with more than PATCHES of them
// is *spilled*: it is stored elsewhere, uncompressed, in the layout of formats/bf16.cuh.
//
// A strip is:
//   [2][32 lanes][4 words]   the weights' low bytes, with two registers in a word
//   [32 lanes][4 words]      a fragment's high bytes in each word: those of its first two registers under HIGH_BITS,
//                            and the others rotated left by four
//   [8 rows][upper, lower]   a byte for the exponent field of each row's power of two
//   [4 words]                patches, and then zeros; or SPILLED and its index among the spills
#pragma once
#include "base/pairs.cuh"
#include "formats/layout.cuh"

// The header at the start of the weights' memory, if any matrix is lossless.
struct Spills {
  const uint4* strips;
  u32 count, capacity;
};

struct Lossless {
  static constexpr int SLICE_STRIPS = 1, REGISTERS = 16, PATCHES = 4;
  // Offsets and sizes, in units of 16 bytes.
  static constexpr int HIGH_AT = 64, POWERS_AT = 96, PATCHES_AT = 97, SIZE = 98, SPILLED_SIZE = 128;
  static constexpr u32 HIGH_BITS = 0x87878787u, SPILLED = 1u << 31;
  u32 registers[REGISTERS];

  // A patch is never 0, since a weight of zero always fits. So 0 ends the list.
  INLINE static u32 patch_of(u32 lane, u32 reg, u32 half, u32 bits) {
    return lane << 21 | reg << 17 | half << 16 | bits;
  }

  INLINE void load(const uint4* tile, u32 number, u32 lane, const char* weights) {
    const uint4* strip = tile + number * SIZE;
    const uint4 first = strip[lane], second = strip[32 + lane], highs = strip[HIGH_AT + lane];
    const u32 exponents = reinterpret_cast<const unsigned short*>(strip + POWERS_AT)[lane / 4];
    const uint4 patches = strip[PATCHES_AT];
    const u32 powers = pick_bytes<0x4140>(exponents) << 7;
    const u32 low[] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
    const u32 high[] = {highs.x, highs.y, highs.z, highs.w};
#pragma unroll
    for (int i = 0; i < REGISTERS / 2; i++) {
      const u32 own = (i % 2 ? high[i / 2] >> 4 | high[i / 2] << 28 : high[i / 2]) & HIGH_BITS;
      registers[2 * i] = fma_pairs(pick_bytes<0x5140>(low[i], own), half_twice(powers, false));
      registers[2 * i + 1] = fma_pairs(pick_bytes<0x7362>(low[i], own), half_twice(powers, true));
    }
    if (patches.x) apply_patches(patches, lane, *reinterpret_cast<const Spills*>(weights));
  }

  // A warp may load a strip past the end of its tile, so this must be safe on arbitrary bytes.
  INLINE void apply_patches(uint4 patches, u32 lane, const Spills& spills) {
    if (patches.x == SPILLED && patches.y < spills.count) {
#pragma unroll
      for (int i = 0; i < REGISTERS; i += 4) {
        const uint4 own = spills.strips[u64(patches.y) * SPILLED_SIZE + i * 8 + lane];
        registers[i] = own.x, registers[i + 1] = own.y, registers[i + 2] = own.z, registers[i + 3] = own.w;
      }
      return;
    }
#pragma unroll 1
    for (; patches.x; patches = {patches.y, patches.z, patches.w, 0}) {
      const u32 bits = (patches.x & 0xFFFFu) << (patches.x >> 12 & 16), reg = (patches.x >> 17) - lane * REGISTERS;
#pragma unroll
      for (int i = 0; i < REGISTERS; i++) registers[i] |= reg == i ? bits : 0;
    }
  }

  INLINE uint4 fragment(int i) const {
    return {registers[4 * i], registers[4 * i + 1], registers[4 * i + 2], registers[4 * i + 3]};
  }
  INLINE u32 loaded() const { return registers[0] | registers[REGISTERS - 1]; }
};
