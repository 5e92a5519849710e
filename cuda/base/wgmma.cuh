// Hopper's asynchronous tensor core instruction, which four warps issue together.
#pragma once
#include "base/ptx.cuh"

// Describes a B operand in shared memory that is stored as plain 8 x 8 matrices of 128 bytes. The strides lead to the
// next matrix along K and along N.
INLINE u64 describe_matrices(const void* start, u64 k_stride_bytes, u64 n_stride_bytes) {
  return (shared_address(start) & 0x3FFFF) / 16 | k_stride_bytes / 16 << 16 | n_stride_bytes / 16 << 32;
}

// Describes one that is stored as rows of 128 bytes with the 128-byte swizzle, from an address aligned to 1,024.
INLINE u64 describe_swizzled_rows(const void* start) { return describe_matrices(start, 16, 1024) | 1ull << 62; }

// The same operand, so many bytes on. The address has 14 bits to itself, so nothing carries, and the halves are joined
// out of the optimiser's sight, or it would add all 64 bits.
INLINE u64 moved_on(u64 descriptor, u32 bytes) {
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(u32(descriptor) + bytes / 16), "r"(u32(descriptor >> 32)));
  return descriptor;
}

// clang-format off
#define SUMS_AT(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
                   "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define SUMS_16 SUMS_AT(0)
#define SUMS_32 SUMS_16, SUMS_AT(8)
#define SUMS_48 SUMS_32, SUMS_AT(16)
#define SUMS_64 SUMS_48, SUMS_AT(24)
#define SUMS_80 SUMS_64, SUMS_AT(32)
#define SUMS_96 SUMS_80, SUMS_AT(40)
#define SUMS_112 SUMS_96, SUMS_AT(48)
#define SUMS_128 SUMS_112, SUMS_AT(56)
#define SUMS_144 SUMS_128, SUMS_AT(64)
#define SUMS_160 SUMS_144, SUMS_AT(72)
#define SUMS_176 SUMS_160, SUMS_AT(80)
#define SUMS_192 SUMS_176, SUMS_AT(88)
#define SUMS_208 SUMS_192, SUMS_AT(96)
#define SUMS_224 SUMS_208, SUMS_AT(104)
#define SUMS_240 SUMS_224, SUMS_AT(112)
#define SUMS_256 SUMS_240, SUMS_AT(120)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_96 NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_112 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_128 NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_144 NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NAMES_160 NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_176 NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_192 NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_208 NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NAMES_224 NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_240 NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NAMES_256 NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA(n, a_names, b_name, adds_name, transposed_name) \
  if constexpr (N == n) \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, " adds_name ", 0; " \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" NAMES_##n "}, {" a_names "}, " \
                 b_name ", p, 1, 1, " transposed_name "; }" \
                 : SUMS_##n : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(u32(adds)), "n"(int(TRANSPOSED)));

// sums [64, N] += a [64, 16] x b [16, N], or without `adds` just the product. Each warp has 16 rows, laid out as in
// N / 8 calls of mma(). In a TRANSPOSED b, adjacent elements run along N.
template <int N, bool TRANSPOSED = false, int SUMS>
INLINE void start_wgmma(float (&sums)[SUMS], uint4 a, u64 b, bool adds = true) {
  static_assert(N % 16 == 0 && N <= 2 * SUMS);
  WGMMA(16, "%8, %9, %10, %11", "%12", "%13", "%14")
  WGMMA(32, "%16, %17, %18, %19", "%20", "%21", "%22")
  WGMMA(48, "%24, %25, %26, %27", "%28", "%29", "%30")
  WGMMA(64, "%32, %33, %34, %35", "%36", "%37", "%38")
  WGMMA(80, "%40, %41, %42, %43", "%44", "%45", "%46")
  WGMMA(96, "%48, %49, %50, %51", "%52", "%53", "%54")
  WGMMA(112, "%56, %57, %58, %59", "%60", "%61", "%62")
  WGMMA(128, "%64, %65, %66, %67", "%68", "%69", "%70")
  WGMMA(144, "%72, %73, %74, %75", "%76", "%77", "%78")
  WGMMA(160, "%80, %81, %82, %83", "%84", "%85", "%86")
  WGMMA(176, "%88, %89, %90, %91", "%92", "%93", "%94")
  WGMMA(192, "%96, %97, %98, %99", "%100", "%101", "%102")
  WGMMA(208, "%104, %105, %106, %107", "%108", "%109", "%110")
  WGMMA(224, "%112, %113, %114, %115", "%116", "%117", "%118")
  WGMMA(240, "%120, %121, %122, %123", "%124", "%125", "%126")
  WGMMA(256, "%128, %129, %130, %131", "%132", "%133", "%134")
}
// clang-format on

// Keeps the compiler from moving a use of these registers across this point.
template <int COUNT, int SUMS>
INLINE void pin(float (&sums)[SUMS]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

INLINE void pin(uint4& a) { asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory"); }

// Between writing a register and a wgmma that reads it.
INLINE void fence_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Makes a group of the wgmmas started since the last call.
INLINE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until at most PENDING groups are running.
template <int PENDING>
INLINE void await_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
