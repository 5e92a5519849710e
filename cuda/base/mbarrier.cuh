// A barrier in shared memory, whose phase ends with a set number of arrivals.
#pragma once
#include "base/ptx.cuh"

struct Mbarrier {
  u64 state;

  INLINE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  INLINE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // Whether the phase of this parity has ended. Never blocks. Before sm_90 the parity is made a constant, since ptxas
  // reserves a register for the whole kernel at each test where it is not.
  INLINE bool test(u32 parity) {
    if constexpr (HAS_BULK_COPIES) return has_ended(parity);
    else return parity ? has_ended(1) : has_ended(0);
  }
  INLINE bool has_ended(u32 parity) {
    u32 ended;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return ended;
  }
  // Like test(), but from sm_90 the thread may be suspended for a time that the hardware bounds.
  INLINE bool try_wait(u32 parity) {
    if constexpr (!HAS_BULK_COPIES) return test(parity);
    u32 ended;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return ended;
  }
  // The same, for about `nap_ns` at the most.
  INLINE bool try_wait(u32 parity, u32 nap_ns) {
    if constexpr (!HAS_BULK_COPIES) return test(parity) || (__nanosleep(nap_ns / 2), test(parity));
    u32 ended;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2, %3; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(shared_address(this)), "r"(parity), "r"(nap_ns)
                 : "memory");
    return ended;
  }
};
