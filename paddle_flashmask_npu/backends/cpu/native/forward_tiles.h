// The forward pass of one panel of queries over one tile of keys: a step of the online softmax.
#pragma once

#include "matrix.h"
#include "operands.h"
#include "scores.h"

namespace flashmask {

constexpr int kKeyTile = 192;

// Up to kKeyTile keys and values of one head, as operands.
class KeyTile {
 public:
  Keys<kKeyTile> keys;
  const int key_stride, value_stride;
  const Buffer key_rows, value_rows;

  explicit KeyTile(const Call& call)
      : key_stride(padded_stride(call.dim)),
        value_stride(padded_stride(call.value_dim)),
        key_rows(std::min<int64_t>(kKeyTile, call.keys) * key_stride),
        value_rows(std::min<int64_t>(kKeyTile, call.keys) * value_stride) {}

  void load_rows(const Call& call, int64_t batch, int64_t kv_head) {
    for (int n = 0; n < keys.count; ++n) {
      const int ahead = keys.index[std::min(n + kRowsAhead, keys.count - 1)];
      prefetch_row(call.key, batch, ahead, kv_head, call.dim);
      prefetch_row(call.value, batch, ahead, kv_head, call.value_dim);
      load_key(call, batch, keys.index[n], kv_head, key_rows + n * key_stride, value_rows + n * value_stride,
               [](float* key) { key[0] = kNotANumber; });
      pack_along(key_rows + n * key_stride, call.dim, key_rows + n * key_stride);
    }
    pack_down(value_rows, value_stride, {0, keys.count}, vectors_for(call.value_dim), value_rows, value_stride);
  }

  // A weight of 0 doesn't hide an inf or a NaN. So such a key and value become zeros, and poison(key) makes sure
  // that the rows which do see them get a score of NaN.
  template <class Poison>
  FLASHMASK_INLINE static void load_key(const Call& call, int64_t batch, int64_t index, int64_t kv_head, float* key,
                                        float* value, Poison poison) {
    const bool key_is_finite = load_row(call.key, batch, index, kv_head, call.dim, key);
    if (load_row(call.value, batch, index, kv_head, call.value_dim, value) && key_is_finite) return;
    clear(key, call.dim);
    clear(value, call.value_dim);
    poison(key);
  }
};

// A thread's scratch for QueryPanel.
struct PanelScratch {
  const int row_stride;
  const Buffer rows, scores;

  explicit PanelScratch(const Call& call)
      : row_stride(padded_stride(std::max(call.dim, call.value_dim))),
        rows(kLanes * row_stride),
        scores(kKeyTile * kPanel) {}
};

// Up to kPanel slots, each in a lane, with their queries and their running softmax.
class QueryPanel {
 public:
  using PanelGrid = Grid<true, Slots<kPanel>, Keys<kKeyTile>>;
  Slots<kPanel> slots;

  static int64_t storage_size(const Call& call) { return panel_size(cells_for(call.dim)) + panel_size(call.value_dim); }

  void start(const Call& call, int64_t batch, float* storage, const PanelScratch& scratch) {
    const float query_scale = call.query_scale();
    queries_ = storage;
    out_ = storage + panel_size(cells_for(call.dim));
    for (int first = 0; first < slots.count; first += kLanes) {
      for (int n = first; n < first + kLanes; ++n) {
        const int ahead = std::min(n + kRowsAhead, slots.count - 1);
        prefetch_row(call.query, batch, slots.row[ahead], slots.head[ahead], call.dim);
        load_row(call.query, batch, slots.row[n], slots.head[n], call.dim,
                 scratch.rows + (n - first) * scratch.row_stride, query_scale);
      }
      pack_into_panel(scratch.rows, scratch.row_stride, call.dim, queries_ + first);
    }
    clear(out_, panel_size(call.value_dim));
    std::fill_n(highest_, kPanel, kLowest);
    std::fill_n(total_, kPanel, 0.f);
  }

  // `whole` says that the keys' runs hide nothing in this grid.
  void attend(const Call& call, const Terms* terms, const KeyTile& tile, const PanelGrid& grid, bool whole,
              const PanelScratch& scratch) {
    const int first = int(grid.lines().first), count = grid.lines().size();
    float* const scores = scratch.scores;
    multiply<Layout::kByRows>({tile.key_rows + first * tile.key_stride, tile.key_stride, queries_, scores, kPanel,
                               cells_for(call.dim), call.qk_scale()},
                              count, grid.vectors());
    if (terms) grid.add_terms(*terms, scores);
    if (!whole) grid.hide_masked(scores);
    float fade[kPanel];
    for (int lane = 0; lane < slots.count; lane += kLanes) store(fade + lane, to_weights(scores, count, lane));
    // Dropout's boost comes after the product, so that packing leaves a row's largest weight exact.
    if (terms && terms->dropout) grid.drop(*terms, scores, 1);
    const float boost = terms ? terms->dropout_boost() : 1;
    pack_down(scores, kPanel, grid.lines(), grid.vectors(), scores, kPanel);
    const Range cells = cells_for(grid.lines());
    multiply<Layout::kByColumns>({tile.value_rows + cells.first * tile.value_stride, tile.value_stride, scores, out_,
                                  kPanel, cells.size(), boost, true, fade},
                                 int(call.value_dim), grid.vectors());
  }

  // Takes in the same slots' softmax over other keys.
  void absorb(const Call& call, const QueryPanel& other) {
    for (int lane = 0; lane < slots.count; lane += kLanes) {
      const Floats own = load(highest_ + lane), others = load(other.highest_ + lane), highest = larger(own, others);
      const Floats fade = exponential(own - highest), other_fade = exponential(others - highest);
      store(highest_ + lane, highest);
      store(total_ + lane, load(total_ + lane) * fade + load(other.total_ + lane) * other_fade);
      for (int64_t at = lane; at < call.value_dim * kPanel; at += kPanel) {
        store(out_ + at, load(out_ + at) * fade + load(other.out_ + at) * other_fade);
      }
    }
  }

  void finish(const Call& call, int64_t batch, const PanelScratch& scratch) const {
    const Result out(call.out, call.batch, call.value_dim);
    for (int n = 0; n < slots.count; ++n) {
      if (n % kLanes == 0) panel_to_rows(out_ + n, call.value_dim, scratch.rows, scratch.row_stride);
      out.put(batch, slots.row[n], slots.head[n], scratch.rows + n % kLanes * scratch.row_stride,
              total_[n] == 0 ? 0 : 1 / total_[n]);
      call.lse[call.lse_index(batch, slots.row[n], slots.head[n])] = highest_[n] + std::log(total_[n]);
    }
  }

 private:
  // Turns one vector's width of scores into weights, and returns the factor by which earlier weights fade.
  FLASHMASK_INLINE Floats to_weights(float* scores, int count, int lane) {
    float* const end = scores + count * kPanel;
    const Floats before = load(highest_ + lane);
    Floats highest = before, second = before, sum{};
    float* line = scores;
    for (; line + kPanel < end; line += 2 * kPanel) {  // Two chains, to hide the latency of each maximum.
      highest = larger(load(line + lane), highest);
      second = larger(load(line + kPanel + lane), second);
    }
    highest = larger(load(end - kPanel + lane), larger(highest, second));
    for (line = scores; line < end; line += kPanel) {
      const Floats weight = exponential(load(line + lane) - highest);
      store(line + lane, weight);
      sum += weight;
    }
    const Floats fade = exponential(before - highest);
    store(highest_ + lane, highest);
    store(total_ + lane, load(total_ + lane) * fade + sum);
    return fade;
  }

  float *queries_, *out_;  // [dim][kPanel], and [value dim][kPanel], not yet divided by the total.
  float highest_[kPanel], total_[kPanel];
};

}  // namespace flashmask
