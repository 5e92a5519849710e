// Runs cuda/kernel/dispatcher.cuh on the host. Each line of input is an op in a step, and gives a line of its jobs.
// The test puts the constants, the records and the headers in place of the markers.
#include <iostream>
#include <vector>
using u32 = unsigned;
using u64 = unsigned long long;
using bf16 = short;
#define INLINE inline
#define INLINED
auto min(auto a, auto b) { return a < b ? a : b; }
auto max(auto a, auto b) { return a < b ? b : a; }
constexpr u32 ceil_div(u32 value, u32 step) { return (value + step - 1) / step; }
constexpr u32 round_up(u32 value, u32 step) { return ceil_div(value, step) * step; }
// CONSTANTS
constexpr bool HAS_LARGE_HEADS = true, HAS_BANDS = true, VERIFIES = true;
constexpr u32 CHOICES = 1, CLUSTER = 2, PAGE_SLABS = PAGE_TOKENS / SLAB_TOKENS, INPUT_SLOT_BYTES = TILE_BYTES;
u32 ROWS, TILE_ROWS, THIN_BLOCKS, rows;
// RECORDS

struct Step {
  std::vector<Piece> piece;
};
struct Launch {
  char *activations, *weights;
  u32* events;
  Step* steps;
  Fetch* fetches;
  struct {
    u32 position;
  } sequences[1];
};
struct JobRing {
  struct Cursor {
    u32 slot = 0, parity = 0;
    void advance() {}
  };
};
std::vector<Job> given;
struct Barrier {
  bool try_wait(u32) { return true; }
  void arrive();
};
struct {
  struct {
    Barrier empty[1], full[1];
  } jobs;
  Job job[1];
  Fetch fetch;
  StepHead step;
  u32 steps_opened, steps_noted;
} control;
void Barrier::arrive() { given.push_back(control.job[0]); }
bool workers_have_left() { return false; }
bool has_reached(u32, u32) { return true; }
u32 acquire_global(const u32*) { return 0; }
u32 acquire_shared(const u32*) { return 0; }
void release_shared(u32*, u32) {}
int lane_id() { return 0; }
int uniform(int value) { return value; }
void __syncwarp() {}
u32 live_rows() { return rows; }
u32 live_outputs() { return rows; }
const u32* page_table_of(const Launch&, u32, u32) { return nullptr; }
// DISPATCHER

int main() {
  for (char kind; std::cin >> kind; std::cout << "\n") {
    Fetch fetch{};
    Step step;
    std::vector<float> pairs(4096 * PAIR_STRIDE);
    u32 count;
    std::cin >> fetch.workers;
    fetch.source = kind == 'a' ? FETCH_HISTORY : FETCH_MATRIX;
    u32 chunk_start = 0, chunk_end = 0;
    if (kind == 'b') std::cin >> chunk_start >> chunk_end, kind = 'a', fetch.source = FETCH_BLOCK;
    if (kind == 'a') {
      std::cin >> fetch.kv_heads >> fetch.group >> fetch.bundles >> fetch.window >> fetch.prefill_slabs >> fetch.decode_slabs;
      std::cin >> fetch.prefill_queries >> fetch.prefill_passes >> control.step.prefill_pieces >> count;
      control.step.decode_pieces = count - control.step.prefill_pieces;
      step.piece.resize(count);
      for (Piece& piece : step.piece) std::cin >> piece.position >> piece.rows >> piece.part >> piece.parts;
      for (Piece& piece : step.piece) piece.first_new = chunk_start;
    } else {
      std::cin >> fetch.blocks >> fetch.strips >> fetch.slice_strips >> TILE_ROWS >> THIN_BLOCKS >> fetch.cluster;
      std::cin >> fetch.band_blocks >> count;
      fetch.band_blocks = fetch.band_blocks ? fetch.band_blocks : fetch.blocks;
      ROWS = THIN_BLOCKS ? THIN_ROWS : 2 * THIN_ROWS;
      fetch.row_set = kind == 'e' ? ROWS_OF_PAIRS : ROWS_OF_STEP;
      u32 groups = 0;
      while (count-- && std::cin >> rows) {  // of an expert, or all
        for (u32 first = 0; first < rows; first += TILE_ROWS) pairs[groups++ * PAIR_STRIDE + GROUP_ROWS] = min(TILE_ROWS, rows - first);
        pairs[PAIR_COUNT] += round_up(rows, 8);
      }
      pairs[PAIR_GROUPS] = groups;
    }
    const Launch launch{reinterpret_cast<char*>(pairs.data()), nullptr, nullptr, &step, nullptr, {chunk_end}};
    for (; fetch.worker < fetch.workers; fetch.worker++, given.clear()) {
      Dispatcher{launch}.give_jobs(fetch);
      for (const Job& job : given)
        if (job.is_last != (&job == &given.back())) return 1;
      if (given.empty()) return 1;
      if (given.back().kind == Job::NONE) given.pop_back();
      for (const Job& job : given) {
        std::cout << fetch.worker << " ";
        if (kind == 'a') std::cout << job.attention.last_slab - job.attention.first_slab << " ";
        else std::cout << job.matmul.rows << " " << job.matmul.blocks << " " << job.matmul.slices << " " << job.matmul.strips << " ";
      }
    }
  }
}
