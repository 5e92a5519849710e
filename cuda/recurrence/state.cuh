// Some columns of a head's recurrent state in registers, and what one row does to them:
//
//   S = exp(decay) * S;  u = write * v - erase * (S^T k);  S += k u^T;  y = S^T q
//
// No column depends on another. In memory a head is a block of [value_dim][key_dim] floats, so a column is contiguous.
#pragma once
#include "kernel/columns.cuh"
#include "recurrence/place.cuh"

constexpr int COLUMN_LANES = 16;  // the team that shares a column's key dims

// One head's inputs for one row, in shared or global memory. `v` begins at the team's first column.
struct RowInputs {
  const float *q, *k, *v, *decay, *write, *erase;
};

// Shape gives:
//   key_dim, value_dim, heads
//   group          heads that share a query and a key
//   decay_dim      1, or key_dim
//   erases         0 where `erase` is left out
//   unit_columns   of a head, that an SM takes for one row or for a prompt
//   team_columns   of those, that one team holds
template <class Shape>
struct StagedRow {
  alignas(16) float q[round_up(Shape::key_dim, 4)], k[round_up(Shape::key_dim, 4)];
  alignas(16) float v[round_up(Shape::unit_columns, 4)], decay[round_up(Shape::decay_dim, 4)];
  float write, erase;

  INLINE RowInputs inputs(int first_column) const { return {q, k, v + first_column, decay, &write, &erase}; }
};

// A team's COLUMNS adjacent columns, of which the first `count` exist. Each lane has some key dims of all of them, and
// also stands for one column: it reads that column's v, and ends up with its y.
template <class Shape, int COLUMNS>
struct StateColumns {
  static constexpr int KEY_DIM = Shape::key_dim, PACKET = KEY_DIM % 4 ? 1 : 4;
  static constexpr int N = ceil_div(KEY_DIM, COLUMN_LANES* PACKET) * PACKET;
  static constexpr int LANES_OF_COLUMN = COLUMN_LANES / COLUMNS;
  using Dims = Span<COLUMN_LANES, PACKET, N / PACKET>;

  float* const stored;
  const int count;
  const Dims dims{0, 0, KEY_DIM};  // loads give zeros past the last
  Values<N> columns[COLUMNS];

  INLINE int own_column() const { return dims.member / LANES_OF_COLUMN; }
  INLINE bool writes() const { return dims.member % LANES_OF_COLUMN == 0 && own_column() < count; }

  // A sequence starts from zeros, whatever its pages hold.
  INLINE void load(u32 position) {
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      const Dims own{0, 0, position && c < count ? KEY_DIM : 0, nullptr, dims.member};
      columns[c] = own.load(stored + c * KEY_DIM);
    }
  }

  INLINE void store() const {
#pragma unroll
    for (int c = 0; c < COLUMNS; c++)
#pragma unroll
      for (int i = 0; i < N; i += PACKET) {
        Packet<float, PACKET> packet;
#pragma unroll
        for (int j = 0; j < PACKET; j++) packet.at[j] = columns[c].at[i + j];
        if (c < count && dims.holds(i)) store_packet(stored + c * KEY_DIM + dims.offset(i), packet);
      }
  }

  // The dot product of own_column() with a vector. Each of the first shuffles halves the columns that a lane has sums
  // of.
  INLINE float times(const Values<N>& vector) const {
    float sums[COLUMNS] = {};
#pragma unroll
    for (int c = 0; c < COLUMNS; c++)
#pragma unroll
      for (int i = 0; i < N; i++) sums[c] += columns[c].at[i] * vector.at[i];
#pragma unroll
    for (int half = COLUMNS / 2; half; half /= 2) {
      const bool is_upper = dims.member & half * LANES_OF_COLUMN;
#pragma unroll
      for (int c = 0; c < COLUMNS / 2; c++)
        if (c < half) {
          const float kept = is_upper ? sums[c + half] : sums[c], given = is_upper ? sums[c] : sums[c + half];
          sums[c] = kept + __shfl_xor_sync(ALL_LANES, given, half * LANES_OF_COLUMN);
        }
    }
    return warp_sum<LANES_OF_COLUMN>(sums[0]);
  }

  // Gives y of the own column. The whole warp calls it.
  INLINE float advance(const RowInputs& row) {
    const Values<N> query = dims.load(row.q), key = dims.load(row.k);
    float update = own_column() < count ? *row.write * row.v[own_column()] : 0.0f;
    const float erase = Shape::erases ? *row.erase : 0.0f;
    const auto kept = [&]() INLINED {
      if constexpr (Shape::decay_dim == 1) return __expf(*row.decay);
      else return each<N>([](float decay) { return __expf(decay); }, dims.load(row.decay));
    }();
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) columns[c] = columns[c] * kept;
    if constexpr (Shape::erases) update -= erase * times(key);
#pragma unroll
    for (int c = 0; c < COLUMNS; c++)
      columns[c] = columns[c] + key * __shfl_sync(ALL_LANES, update, c * LANES_OF_COLUMN, COLUMN_LANES);
    return times(query);
  }
};

// A unit is `unit_columns` columns of one head, which all the workers share.
template <class Shape>
struct StateUnit {
  static constexpr int OF_HEAD = Shape::value_dim / Shape::unit_columns, COUNT = Shape::heads * OF_HEAD;
  using Columns = StateColumns<Shape, Shape::team_columns>;
  static_assert(Shape::unit_columns <= WORKERS / COLUMN_LANES * Shape::team_columns);

  const u32 number, head = number / OF_HEAD;
  const int skipped = thread_id() / COLUMN_LANES * Shape::team_columns;  // columns that the earlier teams hold

  INLINE int first_column() const { return number * Shape::unit_columns; }  // of v and of the output
  INLINE int first_key() const { return head / Shape::group * Shape::key_dim; }

  template <class Place>
  INLINE Columns columns(const Launch& launch, Place place, u32 slot) const {
    const int first = number % OF_HEAD * Shape::unit_columns + skipped;
    return {place.block(launch, slot, head) + first * Shape::key_dim, Shape::unit_columns - skipped};
  }
};
