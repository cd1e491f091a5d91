// The forward pass's arithmetic: one step of the online softmax, for one panel of slots and one tile of keys.
//
//   S       = scale * K Q^T                      [keys][slots], then the score terms and the mask
//   new_max = max(row_max, max of S)             [slots]
//   P       = exp(S - new_max)                   [keys][slots]
//   rescale = exp(row_max - new_max)             [slots]
//   row_sum = rescale * row_sum + sum of P       [slots]
//   O^T     = rescale * O^T + V^T P              [value_dim][slots]
//
// After the last tile, out = O / row_sum and lse = row_max + log(row_sum).
#pragma once

#include "matrix.h"
#include "operands.h"
#include "rows.h"
#include "scores.h"

namespace flashmask {

constexpr int kKeyTile = 192;

// Up to kKeyTile keys and values of one head, as operands.
struct KeyTile {
  KeyList<kKeyTile> keys;
  const int key_stride;
  const int value_stride;
  const Buffer key_rows;    // K, [keys][dim], packed along each row.
  const Buffer value_rows;  // V, [keys][value_dim], packed down the rows.

  explicit KeyTile(const PassArgs& args)
      : key_stride(padded_stride(args.dim)),
        value_stride(padded_stride(args.value_dim)),
        key_rows(std::min<int64_t>(kKeyTile, args.keys) * key_stride),
        value_rows(std::min<int64_t>(kKeyTile, args.keys) * value_stride) {}

  // Loads the keys that `keys` lists, and their values.
  void load_rows(const PassArgs& args, int64_t batch, int64_t kv_head) {
    for (int j = 0; j < keys.count; ++j) {
      const int ahead = keys.token[std::min(j + kPrefetchDistance, keys.count - 1)];
      prefetch_row(args.key, batch, ahead, kv_head, args.dim);
      prefetch_row(args.value, batch, ahead, kv_head, args.value_dim);

      float* const key = key_rows + j * key_stride;
      float* const value = value_rows + j * value_stride;
      const bool is_finite = load_key_and_value(args, batch, keys.token[j], kv_head, key, value);
      if (!is_finite) key[0] = kNotANumber;  // Its scores are NaN, until a mask replaces them.
      pack_along(key, args.dim, key);
    }
    pack_down(value_rows, value_stride, {0, keys.count}, vectors_for(args.value_dim), value_rows, value_stride);
  }
};

// The scratch that all of one thread's QueryPanels share.
struct PanelScratch {
  const int row_stride;
  const Buffer rows;    // [kLanes][dim or value_dim]: rows on their way into or out of a panel.
  const Buffer scores;  // [kKeyTile][kPanel]: S, and then P.

  explicit PanelScratch(const PassArgs& args)
      : row_stride(padded_stride(std::max(args.dim, args.value_dim))),
        rows(kLanes * row_stride),
        scores(kKeyTile * kPanel) {}

  float* row(int i) const { return rows + i * row_stride; }
};

using ForwardGrid = ScoreGrid<InLanes::kSlots, kPanel, kKeyTile>;

// Up to kPanel slots, each in a lane, with their queries and their running softmax.
// Fill in `slots`, then call start(), attend() for each tile, and finish().
class QueryPanel {
 public:
  SlotList<kPanel> slots;

  // The floats that a panel needs for Q^T and O^T.
  static int64_t storage_size(const PassArgs& args) {
    return panel_size(packs_for(args.dim)) + panel_size(args.value_dim);
  }

  // Gives the panel its storage, which must outlive it.
  void use_storage(const PassArgs& args, float* storage) {
    queries_ = storage;
    out_ = storage + panel_size(packs_for(args.dim));
  }

  // Loads the slots' queries, and begins a softmax over no keys.
  void start(const PassArgs& args, int64_t batch, const PanelScratch& scratch) {
    const float query_scale = args.query_scale();
    for (int lane = 0; lane < slots.count; lane += kLanes) {
      for (int i = lane; i < lane + kLanes; ++i) {
        const int ahead = slots.ahead_of(i);
        prefetch_row(args.query, batch, slots.row[ahead], slots.head[ahead], args.dim);
        load_row(args.query, batch, slots.row[i], slots.head[i], args.dim, scratch.row(i - lane), query_scale);
      }
      rows_to_panel(scratch.rows, scratch.row_stride, args.dim, queries_ + lane);
    }
    fill_zeros(out_, panel_size(args.value_dim));
    std::fill_n(row_max_, kPanel, kLowest);
    std::fill_n(row_sum_, kPanel, 0.f);
  }

  // Takes the grid's keys into the softmax.
  void attend(const PassArgs& args, const ScoreTerms* terms, const KeyTile& tile, const ForwardGrid& grid,
              const PanelScratch& scratch) {
    const Range keys = grid.lines();

    // S[keys][slots] = scale * K[keys][dim] @ Q^T[dim][slots]
    float* const scores = scratch.scores;
    const Product keys_by_queries = {
        .left = tile.key_rows + keys.begin * tile.key_stride,
        .left_stride = tile.key_stride,
        .right = queries_,
        .result = scores,
        .result_stride = kPanel,
        .depth = packs_for(args.dim),
        .scale = args.qk_scale(),
    };
    multiply<Left::kAsIs>(keys_by_queries, keys.size(), grid.vectors());
    if (terms) grid.apply_terms(*terms, scores);
    grid.apply_mask(scores);

    // P[keys][slots] = exp(S - new_max), in place.
    float rescale[kPanel];
    for (int lane = 0; lane < slots.count; lane += kLanes)
      store(rescale + lane, softmax_step(scores, keys.size(), lane));
    float* const weights = scores;
    // Dropout's scale comes after the product, so that packing leaves a row's largest weight exact.
    if (terms && terms->dropout) grid.apply_dropout(*terms, weights, 1);

    // O^T[value_dim][slots] = rescale * O^T + V^T[value_dim][keys] @ P[keys][slots]
    pack_down(weights, kPanel, keys, grid.vectors(), weights, kPanel);
    const Range packed_keys = packed_lines(keys);
    const Product values_by_weights = {
        .left = tile.value_rows + packed_keys.begin * tile.value_stride,
        .left_stride = tile.value_stride,
        .right = weights,
        .result = out_,
        .result_stride = kPanel,
        .depth = packed_keys.size(),
        .scale = terms ? terms->dropout_scale() : 1,
        .accumulate = true,
        .rescale = rescale,
    };
    multiply<Left::kTransposed>(values_by_weights, int(args.value_dim), grid.vectors());
  }

  // Takes in the same slots' softmax over other keys.
  void merge(const PassArgs& args, const QueryPanel& other) {
    for (int lane = 0; lane < slots.count; lane += kLanes) {
      const Floats own_max = load(row_max_ + lane);
      const Floats other_max = load(other.row_max_ + lane);
      const Floats new_max = maximum(own_max, other_max);
      const Floats own_rescale = exponential(own_max - new_max);
      const Floats other_rescale = exponential(other_max - new_max);
      store(row_max_ + lane, new_max);
      store(row_sum_ + lane, load(row_sum_ + lane) * own_rescale + load(other.row_sum_ + lane) * other_rescale);
      for (int64_t at = lane; at < args.value_dim * kPanel; at += kPanel) {
        store(out_ + at, load(out_ + at) * own_rescale + load(other.out_ + at) * other_rescale);
      }
    }
  }

  // Writes each slot's output and LSE. One that saw nothing gets 0 and -inf.
  void finish(const PassArgs& args, int64_t batch, const PanelScratch& scratch) const {
    const ResultWriter out(args.out, args.batch, args.value_dim);
    for (int i = 0; i < slots.count; ++i) {
      if (i % kLanes == 0) panel_to_rows(out_ + i, args.value_dim, scratch.rows, scratch.row_stride);
      const float normalizer = row_sum_[i] == 0 ? 0 : 1 / row_sum_[i];
      out.write(batch, slots.row[i], slots.head[i], scratch.row(i % kLanes), normalizer);
      if (!args.lse) continue;
      args.lse[args.lse_index(batch, slots.row[i], slots.head[i])] = row_max_[i] + std::log(row_sum_[i]);
    }
  }

 private:
  // For the vector of slots that begins at `lane`, turns scores[key_count][kPanel] into weights, and updates row_max
  // and row_sum. Returns the factor by which the earlier tiles' output must be rescaled.
  FLASHMASK_INLINE Floats softmax_step(float* scores, int key_count, int lane) {
    float* const end = scores + key_count * kPanel;
    const Floats old_max = load(row_max_ + lane);

    // Two running maxima hide each other's latency. The last line is taken again, in case the count is odd.
    Floats even_max = old_max;
    Floats odd_max = old_max;
    for (const float* line = scores; line + kPanel < end; line += 2 * kPanel) {
      even_max = maximum(load(line + lane), even_max);
      odd_max = maximum(load(line + kPanel + lane), odd_max);
    }
    const Floats new_max = maximum(load(end - kPanel + lane), maximum(even_max, odd_max));

    Floats tile_sum{};
    for (float* line = scores; line < end; line += kPanel) {
      const Floats weight = exponential(load(line + lane) - new_max);
      store(line + lane, weight);
      tile_sum += weight;
    }

    const Floats rescale = exponential(old_max - new_max);
    store(row_max_ + lane, new_max);
    store(row_sum_ + lane, load(row_sum_ + lane) * rescale + tile_sum);
    return rescale;
  }

  float* queries_;  // Q^T, [dim][kPanel], packed.
  float* out_;      // O^T, [value_dim][kPanel], not yet divided by row_sum.
  float row_max_[kPanel];
  float row_sum_[kPanel];
};

// Some QueryPanels, with their storage.
class QueryPanels {
 public:
  QueryPanels(const PassArgs& args, int64_t count)
      : panels_(new QueryPanel[count]), storage_(count * QueryPanel::storage_size(args)) {
    for (int64_t i = 0; i < count; ++i) panels_[i].use_storage(args, storage_ + i * QueryPanel::storage_size(args));
  }

  QueryPanel& operator[](int64_t i) const { return panels_[i]; }

 private:
  std::unique_ptr<QueryPanel[]> panels_;
  Buffer storage_;
};

}  // namespace flashmask
