// Hand-offs through the data itself, which steps of one row use when POLLS is set.
//
// Each value has a buffer of its own that starts the step as UNWRITTEN, and a reader loads it until no element is. Each
// element is thus its own flag, and relaxed accesses are enough. Steps alternate between two copies of the buffers.
// PTX leaves races between accesses of different sizes undefined. This relies on a wider load seeing each aligned
// 16-bit store whole or not at all.
#pragma once
#include "base/ptx.cuh"

// Every byte is 0xFF. Widened to a float, a bfloat16 keeps the upper two. Both are NaNs that arithmetic never gives.
constexpr u32 UNWRITTEN = 0xFFFF0000u;

INLINE bool is_written(u32 bits) { return bits < UNWRITTEN; }
INLINE bool is_written(float value) { return is_written(__float_as_uint(value)); }

// Eight bfloat16s.
INLINE bool is_written(uint4 words) {
  const u32 highest = __vmaxu2(__vmaxu2(words.x, words.y), __vmaxu2(words.z, words.w));
  return is_written(max(highest, highest << 16));
}

template <class T, int N>
struct alignas(sizeof(T) * N) Packet {
  T at[N];
};

template <class T, int N>
INLINE void assign(Packet<T, N>& packet, const float* values) {
  if constexpr (sizeof(T) == sizeof(bf16) && N % 2 == 0) {  // one instruction rounds two
    u32 pairs[N / 2];
#pragma unroll
    for (int i = 0; i < N / 2; i++) pairs[i] = pack_bf16(values[2 * i], values[2 * i + 1]);
    memcpy(&packet, pairs, sizeof(packet));
  } else {
#pragma unroll
    for (int i = 0; i < N; i++) assign(packet.at[i], values[i]);
  }
}

template <class T, int N>
INLINE void store_packet(T* to, Packet<T, N> packet) {
  *reinterpret_cast<Packet<T, N>*>(to) = packet;
}

// Left to the compiler, a packet of bfloat16s is stored a word at a time.
template <class T, int N>
INLINE void store_global(T* to, Packet<T, N> packet) {
  u32 w[ceil_div(sizeof(packet), 4)];
  memcpy(w, &packet, sizeof(packet));
  if constexpr (sizeof(packet) == 16)
    asm volatile("st.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
  else if constexpr (sizeof(packet) == 8)
    asm volatile("st.global.v2.u32 [%0], {%1,%2};" ::"l"(to), "r"(w[0]), "r"(w[1]));
  else store_packet(to, packet);
}

#define RELAXED_LOAD "ld.relaxed." HANDOFF_SCOPE ".global"
#define RELAXED_STORE "st.relaxed." HANDOFF_SCOPE ".global"

// From L2, where the SMs meet.
template <class P>
INLINE P load_relaxed(const P* from) {
  union {
    P packet;
    unsigned short half;
    u32 words[4];
  } own;
  u32* w = own.words;
  if constexpr (sizeof(P) == 2) asm volatile(RELAXED_LOAD ".u16 %0, [%1];" : "=h"(own.half) : "l"(from));
  if constexpr (sizeof(P) == 4) asm volatile(RELAXED_LOAD ".u32 %0, [%1];" : "=r"(w[0]) : "l"(from));
  if constexpr (sizeof(P) == 8)
    asm volatile(RELAXED_LOAD ".v2.u32 {%0,%1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from));
  if constexpr (sizeof(P) == 16)
    asm volatile(RELAXED_LOAD ".v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(from));
  if constexpr (sizeof(P) == 32) {
    const auto* halves = reinterpret_cast<const Packet<float, 4>*>(from);
    const auto low = load_relaxed(halves), high = load_relaxed(halves + 1);
#pragma unroll
    for (int i = 0; i < 4; i++) own.packet.at[i] = low.at[i], own.packet.at[i + 4] = high.at[i];
  }
  return own.packet;
}

template <class P>
INLINE P load_activation(const P* from) {
  if constexpr (POLLS) return load_relaxed(from);
  return *from;
}

// A NaN that was merely copied from a weight could look unwritten, so it becomes another.
INLINE void store_activation(float* to, float value) {
  if constexpr (!POLLS) return assign(*to, value);
  asm volatile(RELAXED_STORE ".u32 [%0], %1;" ::"l"(to), "r"(min(__float_as_uint(value), UNWRITTEN - 1)));
}

INLINE void store_activation(bf16* to, float value) {
  if constexpr (!POLLS) return assign(*to, value);
  asm volatile(RELAXED_STORE ".u16 [%0], %1;" ::"l"(to), "h"((unsigned short)pack_bf16(value, 0.0f)));
}

INLINE char* activations_of(const Launch& launch, u32 step) {
  return launch.activations + step % 2 * launch.copy_bytes;
}
