// A run of columns of one row, shared out over a team of threads: what an expression is evaluated on.
#pragma once
#include "base/values.cuh"
#include "formats/layout.cuh"
#include "kernel/worker.cuh"

// TEAM threads (a power of two) each hold PACKETS runs of PACKET adjacent columns. `first` is a
// multiple of PACKET, and buffers are padded, so a packet that starts in range is safe to load whole.
// Columns from `count` on hold anything: every sum and store masks them by index.
// WHOLE says that `count` is a multiple of PACKET too.
template <int TEAM, int PACKET, int PACKETS, bool WHOLE = false>
struct Span {
  static constexpr int ADJACENT = PACKET, N = PACKET * PACKETS, COLUMNS = TEAM * N;
  int row, first, count;
  float* scratch;  // the team's own, for mean and swap
  u32 member = thread_id() % TEAM;

  INLINE int offset(int i) const { return (i / PACKET * TEAM + member) * PACKET + i % PACKET; }
  INLINE bool holds(int i) const { return offset(WHOLE ? i / PACKET * PACKET : i) < count; }

  template <bool IS_ACTIVATION, class T, class Address>
  INLINE Values<N> load_packets(Address address_of) const {
    Packet<T, PACKET> packets[PACKETS] = {};
#pragma unroll
    for (int p = 0; p < PACKETS; p++)
      if (holds(p * PACKET)) {
        const auto* own = reinterpret_cast<const Packet<T, PACKET>*>(address_of(offset(p * PACKET)));
        packets[p] = IS_ACTIVATION ? load_activation(own) : *own;
      }
    Values<N> values;
#pragma unroll
    for (int i = 0; i < N; i++) values.at[i] = to_float(packets[i / PACKET].at[i % PACKET]);
    return values;
  }

  template <bool IS_ACTIVATION = false, class T>
  INLINE Values<N> load(const T* from) const {
    return load_packets<IS_ACTIVATION, T>([&](int offset) INLINED { return from + offset; });
  }

  template <class T, int STRIDE>
  INLINE Values<N> read(Rows<T, STRIDE> buffer) const {
    return load<true>(buffer[row] + first);
  }

  template <int SIZE, int CAPACITY>
  INLINE Values<N> read(Operands<SIZE, CAPACITY> buffer) const {
    return load_packets<false, bf16>([&](int offset) INLINED { return buffer.address(row, first + offset); });
  }

  // The same columns of another row.
  template <class Buffer>
  INLINE Values<N> gather(Buffer buffer, u32 other_row) const {
    return Span{int(other_row), first, count, scratch, member}.read(buffer);
  }

  // The sum, in the order of the choices, of what this row's TOP experts made of it.
  template <int TOP, class Buffer, int STRIDE>
  INLINE Values<N> combine(Buffer shares, Rows<float, STRIDE> pairs) const {
    Values<N> sums = {};
#pragma unroll(N <= 16 ? 8 : 2)
    for (int choice = 0; choice < TOP; choice++) sums = sums + gather(shares, pairs[row * TOP + choice][PAIR_PLACE]);
    return sums;
  }

  INLINE bool all_written(float value) const { return is_written(value); }
  INLINE bool all_written(const Values<N>& values) const {
    u32 highest = 0;
#pragma unroll
    for (int i = 0; i < N; i++) highest = max(highest, __float_as_uint(WHOLE ? values.at[i] : masked(values, i)));
    return is_written(highest);
  }

  // The RUN columns from START in each PERIOD columns of a buffer.
  template <int START, int RUN, int PERIOD, int STRIDE>
  INLINE Values<N> pick(Rows<float, STRIDE> buffer) const {
    Values<N> values;
#pragma unroll
    for (int i = 0; i < N; i++) {
      const u32 own = first + offset(i);
      values.at[i] = holds(i) ? load_activation(buffer.address(row, own / RUN * PERIOD + START + own % RUN)) : 0.0f;
    }
    return values;
  }

  template <int STRIDE>
  INLINE float column(Rows<float, STRIDE> buffer, u32 index) const {
    return count > 0 ? load_activation(buffer.address(row, index)) : 0.0f;
  }

  // The ranks' terms, added in the same order on each. The sums look unwritten while any term does.
  template <int STRIDE>
  INLINE Values<N> total(Exchanged<STRIDE> terms) const {
    Values<N> sums = {};
    bool is_whole = true;
#pragma unroll(N <= 4 ? RANKS : N <= 16 && RANKS % 2 == 0 ? 2 : 1)
    for (int rank = 0; rank < RANKS; rank++) {
      const Values<N> term = read(terms.from(rank));
      sums = sums + term, is_whole &= all_written(term);
    }
    if (POLLS && !is_whole) sums.at[0] = __uint_as_float(UNWRITTEN);
    return sums;
  }

  // The ranks' pieces of PIECE columns, end to end.
  template <int PIECE, int STRIDE>
  INLINE Values<N> joined(Exchanged<STRIDE> pieces) const {
    return pick<0, PIECE, STRIDE>(pieces.from(0));
  }

  // A weight with an entry for each column, and one that every group of columns shares.
  INLINE Values<N> vector(const float* weight) const { return load(weight + first); }
  INLINE Values<N> group_vector(const float* weight) const { return load(weight); }

  // One row of a packed matrix.
  INLINE Values<N> lookup(const bf16* matrix, int padded_k, u32 entry) const {
    Values<N> values;
#pragma unroll
    for (int i = 0; i < N; i++)
      values.at[i] = holds(i) ? to_float(matrix[matrix_index(entry, first + offset(i), padded_k)]) : 0.0f;
    return values;
  }

  // Of a rank's `entries` rows. Another rank has any other, and this one gives zeros.
  INLINE Values<N> lookup_if_held(const bf16* matrix, int padded_k, u32 entry, u32 entries) const {
    return entry < entries ? lookup(matrix, padded_k, entry) : Values<N>{};
  }

  // A put: the same stores, to every rank's memory. Each starts with its next peer, so that all links are busy.
  template <int STRIDE>
  INLINE void write(Exchanged<STRIDE> value, const Values<N>& values) const {
#pragma unroll(N == 1 ? RANKS : 1)
    for (u32 later = 1; later <= RANKS; later++) write(value.to((value.launch.rank + later) % RANKS), values);
  }

  template <class Buffer>
  INLINE void write(Buffer buffer, const Values<N>& values) const {
    if constexpr (ROWS > 1 && Buffer::COLUMNS % STRIP_K == 0) {  // whole packets, of which many are written
#pragma unroll
      for (int i = 0; i < N; i += PACKET) {
        Packet<typename Buffer::Element, PACKET> packet;
        assign(packet, values.at + i);
        if (holds(i)) store_global(buffer.address(row, first + offset(i)), packet);
      }
    } else {
#pragma unroll
      for (int i = 0; i < N; i++)
        if (holds(i)) buffer.store(row, first + offset(i), values.at[i]);
    }
  }

  INLINE float masked(const Values<N>& values, int i) const { return holds(i) ? values.at[i] : 0.0f; }

  // The packet that begins with value `first`, with zeros past the span's end.
  INLINE Packet<bf16, PACKET> bf16_packet(const Values<N>& values, int first) const {
    Packet<bf16, PACKET> packet;
#pragma unroll
    for (int i = 0; i < PACKET; i++) assign(packet.at[i], masked(values, first + i));
    return packet;
  }

  INLINE float thread_sum(const Values<N>& values) const {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < N; i++) sum += masked(values, i);
    return sum;
  }

  INLINE float mean(const Values<N>& values) const { return team_sum(thread_sum(values)) * (1.0f / count); }

  // Teams within a warp call it together.
  INLINE float team_sum(float share) const {
    float sum = warp_sum<smaller(TEAM, 32)>(share);
    if constexpr (TEAM > 32) {
      sync_team<TEAM>();  // the last sum has been read
      if (lane_id() == 0) scratch[member / 32] = sum;
      sync_team<TEAM>();
      sum = 0.0f;
#pragma unroll
      for (int warp = 0; warp < TEAM / 32; warp++) sum += scratch[warp];
    }
    return sum;
  }

  // Exchanges columns DISTANCE apart within each run of 2 * DISTANCE, in the first LIMIT columns.
  template <int DISTANCE, int LIMIT>
  INLINE Values<N> swap(const Values<N>& values) const {
    static_assert(TEAM <= 32);
    Values<N> swapped;
    if constexpr (DISTANCE % (TEAM * PACKET) == 0) {  // a thread holds both of each pair
      constexpr int APART = DISTANCE / TEAM;
#pragma unroll
      for (int i = 0; i < N; i++)
        swapped.at[i] = values.at[i >= LIMIT / TEAM ? i : i / APART % 2 ? i - APART : i + APART];
    } else {
      __syncwarp();  // the last swap has been read
#pragma unroll
      for (int i = 0; i < N; i++) scratch[offset(i)] = values.at[i];
      __syncwarp();
#pragma unroll
      for (int i = 0; i < N; i++) {
        u32 own = offset(i);
        swapped.at[i] = scratch[own >= LIMIT ? own : own / DISTANCE % 2 ? own - DISTANCE : own + DISTANCE];
      }
    }
    return swapped;
  }
};

template <class Columns>
INLINE float position_of(const Worker& worker, const Columns& span) {
  return worker.row(span.row).position;
}

// An expression that is evaluated on this only pulls the activations that it reads into L2.
template <class Columns>
struct Prefetching : Columns {
  using Result = Values<Columns::N>;

  template <class Buffer>
  INLINE Result read(Buffer buffer) const {
    constexpr int IN_LINE = 128 / sizeof(typename Buffer::Element), TEAM = Columns::COLUMNS / Columns::N;
#pragma unroll
    for (int start = 0; start < Columns::COLUMNS; start += TEAM * IN_LINE)
      if (const int own = start + this->member * IN_LINE; own < min(this->count, Columns::COLUMNS))
        prefetch_line(buffer.address(this->row, this->first + own));
    return {};
  }

  template <class Buffer>
  INLINE void write(Buffer, const Result&) const {}
  INLINE float mean(const Result&) const { return 0.0f; }
  template <int, int>
  INLINE Result swap(const Result& values) const {
    return values;
  }
};
