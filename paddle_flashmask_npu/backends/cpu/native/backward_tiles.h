// The backward pass's arithmetic, for one block of keys and one tile of slots. One recomputation of the weights
// gives all three gradients. For each panel of the block:
//
//   S     = scale * Q K^T          [slots][keys], then the score terms and the mask
//   dP    = dO V^T                 [slots][keys]
//   P     = exp(S - lse)           [slots][keys]
//   dS    = P * (dP - delta)       [slots][keys], where delta = dO . O
//   dV^T += dO^T P                 [value_dim][keys]
//   dK^T += Q^T dS                 [dim][keys]
//
// and then, for a group of panels at a time:
//
//   dQ   += dS K                   [slots][dim]
//
// dK and dQ get their factor of `scale` as they are written out.
#pragma once

#include "bias_gradient.h"
#include "matrix.h"
#include "query_tile.h"
#include "scores.h"

namespace flashmask {

using BackwardGrid = ScoreGrid<InLanes::kKeys, kQueryTile, kPanel>;

// Up to kPanel keys, each in a lane, with their values and their gradients.
struct KeyPanel {
  KeyList<kPanel> keys;
  RowBounds row_bounds;     // No row outside these sees any of the keys.
  CommonRows common_rows;   // These rows see all of them.
  float* key_lanes;         // K^T, [dim][kPanel], packed.
  float* value_lanes;       // V^T, [value_dim][kPanel], packed.
  float* grad_key_lanes;    // dK^T, [dim][kPanel].
  float* grad_value_lanes;  // dV^T, [value_dim][kPanel].

  // The floats that a panel needs for those four arrays.
  static int64_t storage_size(const PassArgs& args) {
    const int64_t operands = panel_size(packs_for(args.dim)) + panel_size(packs_for(args.value_dim));
    return operands + panel_size(args.dim) + panel_size(args.value_dim);
  }

  // Gives the panel its storage, which must outlive it.
  void use_storage(const PassArgs& args, float* storage) {
    key_lanes = storage;
    value_lanes = key_lanes + panel_size(packs_for(args.dim));
    grad_key_lanes = value_lanes + panel_size(packs_for(args.value_dim));
    grad_value_lanes = grad_key_lanes + panel_size(args.dim);
  }

  // Makes the panel ready for grids, once `keys` lists its keys and their runs.
  void prepare(const ScoreTerms* terms) {
    keys.prepare(terms);
    row_bounds = keys.runs.row_bounds(keys.count);
    common_rows = keys.runs.common_rows(keys.count);
  }
};

// Some keys of one head, in panels. It is one thread's whole scratch, and serves one task after another:
// start(), set_runs(), then backward_tile() and add_to_grad_query() for each tile of slots, and finish().
class KeyBlock {
 public:
  QueryTile tile;

  // `capacity` is the most keys that a task will have. `terms` and `grad_bias` may both be null.
  KeyBlock(const PassArgs& args, const GradArgs& grads, const ScoreTerms* terms, QueryState& state,
           BiasGradient* grad_bias, int64_t capacity)
      : tile(args),
        args_(args),
        grads_(grads),
        terms_(terms),
        state_(state),
        grad_bias_(grad_bias),
        capacity_(round_up(capacity, kPanel)),
        row_stride_(padded_stride(std::max(args.dim, args.value_dim))),
        tokens_(capacity_),
        panels_(new KeyPanel[capacity_ / kPanel]),
        panel_storage_(capacity_ / kPanel * KeyPanel::storage_size(args)),
        key_strips_(capacity_ / kPack * round_up(args.dim, kStrip)),
        rows_(2 * kLanes * row_stride_),
        grids_(4 * kGridSize),
        group_grad_scores_(kQueryTile * kGroupStride) {
    for (int64_t i = 0; i < capacity_ / kPanel; ++i) {
      panels_[i].use_storage(args, panel_storage_ + i * KeyPanel::storage_size(args));
    }
  }

  // Loads a task's keys and values, and zeroes their gradients. Its tokens are token_at(j), for j in `positions`.
  template <class TokenAt>
  void start(int64_t batch, int64_t kv_head, Range positions, TokenAt token_at) {
    batch_ = batch;
    kv_head_ = kv_head;
    key_count_ = positions.size();
    panel_count_ = int(ceil_div(key_count_, kPanel));
    for (int j = 0; j < key_count_; ++j) tokens_[j] = int32_t(token_at(positions.begin + j));
    for (int first_key = 0; first_key < key_count_; first_key += kLanes) load_vector_of_keys(first_key);
    for (int i = 0; i < panel_count_; ++i) {
      fill_zeros(panels_[i].grad_key_lanes, panel_size(args_.dim));
      fill_zeros(panels_[i].grad_value_lanes, panel_size(args_.value_dim));
    }
  }

  // Says which rows see each key: append(list, token) must add the key, with its runs, to a KeyList.
  // Returns bounds on the rows that see any key of the block.
  template <class Append>
  RowBounds set_runs(Append append) {
    RowBounds block_bounds;
    for (int i = 0; i < panel_count_; ++i) {
      KeyPanel& panel = panels_[i];
      const Range keys = nth_piece(i, kPanel, key_count_);
      panel.keys.count = 0;
      for (int64_t j = keys.begin; j < keys.end; ++j) append(panel.keys, tokens_[j]);
      panel.prepare(terms_);
      block_bounds.include(panel.row_bounds);
    }
    return block_bounds;
  }

  // For the slots that tile.slots lists, adds to the block's dK and dV, and leaves their dS K in the tile.
  // Returns false, and leaves nothing there, if they see none of the keys.
  bool backward_tile(const TablePlane& table) {
    tile.slots.prepare(terms_, batch_);
    bool is_loaded = false;
    for (int first_panel = 0; first_panel < panel_count_; first_panel += kGroupPanels) {
      Range live_slots[kGroupPanels];  // For each panel of the group, the slots whose dS it has computed.
      for (int i = 0; i < std::min(kGroupPanels, panel_count_ - first_panel); ++i) {
        const KeyPanel& panel = panels_[first_panel + i];
        const Range rows = panel.row_bounds.trim(tile.slots.mask_rows());
        if (rows.empty()) continue;
        const bool runs_hide_some = !panel.common_rows.contain(rows);
        BackwardGrid grid(tile.slots, panel.keys, tile.slots.find_mask_rows(rows), runs_hide_some);
        grid.trim_to_table(table);
        if (grid.lines().empty()) continue;

        if (!is_loaded) tile.load_rows(args_, grads_, state_.deltas, batch_);
        is_loaded = true;
        live_slots[i] = grid.lines();
        backward_panel(panel, i, grid);
      }
      add_group_to_grad_queries(first_panel, live_slots);
    }
    return is_loaded;
  }

  // Adds to dQ what backward_tile() left. The caller must have waited for its turn.
  void add_to_grad_query() { tile.add_to_grad_query(args_, state_.gradient, batch_); }

  // Writes the block's dK and dV.
  void finish() const {
    // The queries in dK's sum already carry the rest of the scale.
    write_gradient(&KeyPanel::grad_key_lanes, args_.qk_scale(), int(args_.dim), grads_.key);
    write_gradient(&KeyPanel::grad_value_lanes, 1, int(args_.value_dim), grads_.value);
  }

 private:
  static constexpr int kGridSize = kQueryTile * kPanel;
  static constexpr int kPanelPacks = kPanel / kPack;
  // dQ waits for a group of panels, so that its product is deep enough to run at full speed.
  static constexpr int kGroupPanels = 192 / kPanel;
  static constexpr int kGroupStride = padded_stride(kGroupPanels * kPanelPacks);

  // ---- Loading and storing. Here keys are counted from the block's first. ----

  // The address of number `at` of a key's row in key_strips_. `key` must be the first of a pack.
  float* in_key_strips(int key, int at) const {
    const int strip = at / kStrip;
    return key_strips_ + (strip * capacity_ + key) / kPack * kStrip + at % kStrip;
  }

  // Loads kLanes keys and values into their panel's lanes, and the keys into the strips too.
  // Lanes past the end of the block repeat its last key.
  void load_vector_of_keys(int first_key) {
    float* const value_rows = rows_;
    float* const key_rows = rows_ + kLanes * row_stride_;
    bool is_finite[kLanes];
    for (int j = 0; j < kLanes; ++j) {
      const int64_t token = tokens_[std::min(first_key + j, key_count_ - 1)];
      const int64_t ahead = tokens_[std::min(first_key + j + kPrefetchDistance, key_count_ - 1)];
      prefetch_row(args_.key, batch_, ahead, kv_head_, args_.dim);
      prefetch_row(args_.value, batch_, ahead, kv_head_, args_.value_dim);
      is_finite[j] =
          load_key_and_value(args_, batch_, token, kv_head_, key_rows + j * row_stride_, value_rows + j * row_stride_);
    }

    const Range real_keys = {0, std::min(kLanes, key_count_ - first_key)};
    for (int at = 0; at < args_.dim; at += kLanes) {
      pack_down(key_rows + at, row_stride_, real_keys, 1, in_key_strips(first_key, at), kStrip);
    }

    const KeyPanel& panel = panels_[first_key / kPanel];
    const int lane = first_key % kPanel;
    rows_to_panel(key_rows, row_stride_, args_.dim, panel.key_lanes + lane);
    rows_to_panel(value_rows, row_stride_, args_.value_dim, panel.value_lanes + lane);
    // A key that isn't finite gets scores of NaN. Its strips stay zero, or 0 * NaN would reach every row's dQ.
    for (int j = 0; j < kLanes; ++j) {
      if (!is_finite[j]) panel.key_lanes[lane + j] = kNotANumber;
    }
  }

  // Transposes one of the panels' two gradients, multiplies it by `scale`, and writes it to the caller's tensor.
  void write_gradient(float* KeyPanel::* gradient, float scale, int dim, const TensorView& tensor) const {
    const ResultWriter writer(tensor, args_.batch, dim);
    for (int j = 0; j < key_count_; ++j) {
      if (j % kLanes == 0) panel_to_rows(panels_[j / kPanel].*gradient + j % kPanel, dim, rows_, row_stride_);
      writer.write(batch_, tokens_[j], kv_head_, rows_ + j % kLanes * row_stride_, scale);
    }
  }

  // ---- One panel ----

  // Adds the grid's slots to a panel's dK and dV, and keeps their dS for dQ. The panel is number `index_in_group` of
  // its group.
  void backward_panel(const KeyPanel& panel, int index_in_group, const BackwardGrid& grid) {
    float* const weights = grids_;                  // S, and then P.
    float* const grad_scores = grids_ + kGridSize;  // dP, and then dS.

    // S = scale * Q K^T, and dP = dO V^T
    multiply_rows_by_lanes(grid, tile.queries, panel.key_lanes, args_.qk_scale(), weights);
    multiply_rows_by_lanes(grid, tile.grad_out, panel.value_lanes, 1, grad_scores);

    // P = exp(S - lse), and dS = P * (dP - delta)
    if (terms_) {
      softmax_backward_with_terms(grid, panel.keys.count, weights, grad_scores);
    } else if (!grid.hides_some()) {
      softmax_backward</* kSomeHidden = */ false>(grid, weights, grad_scores);
    } else {
      grid.apply_mask(weights);
      softmax_backward</* kSomeHidden = */ true>(grid, weights, grad_scores);
    }

    // Keep dS beside that of the group's other panels.
    const Range slots = grid.lines();
    float* const kept = in_group_grad_scores(slots.begin, index_in_group);
    for (int i = 0; i < slots.size(); ++i) pack_along(grad_scores + i * kPanel, kPanel, kept + i * kGroupStride);

    // dV^T += dO^T P, and dK^T += Q^T dS
    add_weighted_rows_to_lanes(grid, tile.grad_out, weights, panel.grad_value_lanes);
    add_weighted_rows_to_lanes(grid, tile.queries, grad_scores, panel.grad_key_lanes);
  }

  // result[slots][keys] = scale * rows[slots][dim] @ lanes[dim][keys], for the grid's slots.
  FLASHMASK_INLINE static void multiply_rows_by_lanes(const BackwardGrid& grid, const TwoWayRows& rows,
                                                      const float* lanes, float scale, float* result) {
    const Product product = {
        .left = rows.row(grid.lines().begin),
        .left_stride = rows.stride,
        .right = lanes,
        .result = result,
        .result_stride = kPanel,
        .depth = packs_for(rows.dim),
        .scale = scale,
    };
    multiply<Left::kAsIs>(product, grid.lines().size(), grid.vectors());
  }

  // lanes[dim][keys] += rows^T[dim][slots] @ factors[slots][keys], for the grid's slots. It packs `factors` in place.
  static void add_weighted_rows_to_lanes(const BackwardGrid& grid, const TwoWayRows& rows, float* factors,
                                         float* lanes) {
    pack_down(factors, kPanel, grid.lines(), grid.vectors(), factors, kPanel);
    const Range packed_slots = packed_lines(grid.lines());
    const Product product = {
        .left = rows.down + packed_slots.begin * rows.stride,
        .left_stride = rows.stride,
        .right = factors,
        .result = lanes,
        .result_stride = kPanel,
        .depth = packed_slots.size(),
        .accumulate = true,
    };
    multiply<Left::kTransposed>(product, rows.dim, grid.vectors());
  }

  // In place, turns `weights` from S into P = exp(S - lse), and `grad_scores` from dP into dS = P * (dP - delta).
  // A hidden pair, whose score is -inf, gives exact zeros, whatever else is NaN.
  template <bool kSomeHidden>
  void softmax_backward(const BackwardGrid& grid, float* weights, float* grad_scores) const {
    grid.for_each_vector([&](int slot, int, int at) {
      const Floats score = load(weights + at);
      const Ints visible = kSomeHidden ? score != -kInfinity : splat(-1);
      const Floats weight = exponential(score - tile.lse[slot]);
      store(weights + at, zero_unless(visible, weight));
      const Floats grad_score = weight * (load(grad_scores + at) - tile.delta[slot]);
      store(grad_scores + at, zero_unless(visible, grad_score));
    });
  }

  // As softmax_backward, for a call with score terms or dropout. It takes scale * q.k and dP. It leaves the weights
  // after dropout and the gradient of scale * q.k, and adds to the bias's gradient on the way.
  void softmax_backward_with_terms(const BackwardGrid& grid, int key_count, float* weights, float* grad_scores) const {
    const ScoreTerms& terms = *terms_;
    float* const cap_derivatives = grids_ + 2 * kGridSize;
    float* const dropout_factors = grids_ + 3 * kGridSize;

    grid.apply_terms(terms, weights, cap_derivatives);
    grid.apply_mask(weights);

    // Dropout comes after the softmax, so its factors go on dP before this step, and on P after it.
    if (terms.dropout) grid.apply_dropout(terms, grad_scores, terms.dropout_scale(), dropout_factors);
    softmax_backward</* kSomeHidden = */ true>(grid, weights, grad_scores);
    if (terms.dropout) {
      grid.for_each_vector(
          [&](int, int, int at) { store(weights + at, load(weights + at) * load(dropout_factors + at)); });
    }

    // The bias is added after the soft cap, so its gradient is dS before the cap's derivative.
    if (terms.grad_bias) {
      for (int i = 0; i < grid.lines().size(); ++i) {
        const int slot = int(grid.lines().begin) + i;
        grad_bias_->add(grad_scores + i * kPanel, key_count,
                        [&](int key) { return grid.bias_index(terms, slot, key); });
      }
    }
    if (terms.softcap) {
      grid.for_each_vector([&](int, int, int at) {
        const Floats grad_score = load(grad_scores + at);
        // A hidden pair must stay 0, even if its derivative is NaN.
        store(grad_scores + at, zero_unless(grad_score != 0, grad_score * load(cap_derivatives + at)));
      });
    }
  }

  // ---- One group of panels. Here panels are counted from the group's first. ----

  // The address of one slot's dS against one panel.
  float* in_group_grad_scores(int64_t slot, int64_t panel) const {
    return group_grad_scores_ + slot * kGroupStride + panel * kPanelPacks;
  }

  // tile.grad_queries += dS K, for the group that begins at `first_panel` of the block.
  //
  // Each panel has computed dS for its own live slots (#). The slots go in steps, and neighbouring steps that need the
  // same panels make one product. What that rectangle holds besides is zeroed (0).
  //
  //   panel     0 1 2
  //   step 0    # . .     one product, over panel 0
  //   step 1    # 0 #  \  one product, over panels 0 to 2
  //   step 2    # # #  /
  void add_group_to_grad_queries(int first_panel, const Range (&live_slots)[kGroupPanels]) {
    constexpr int kStep = 12;  // A few registers' worth of rows on every instruction set.
    const auto panels_of_step = [&](int first_slot) {
      Range panels;
      for (int i = 0; i < kGroupPanels; ++i) {
        if (!live_slots[i].intersect({first_slot, first_slot + kStep}).empty()) panels = panels.hull({i, i + 1});
      }
      return panels;
    };

    int first_slot = 0;
    while (first_slot < tile.slots.count) {
      const Range panels = panels_of_step(first_slot);
      int end_slot = first_slot + kStep;
      while (end_slot < tile.slots.count && panels_of_step(end_slot) == panels) end_slot += kStep;
      const Range slots = {first_slot, std::min(end_slot, tile.slots.count)};
      first_slot = end_slot;
      if (panels.empty()) continue;

      for (int64_t i = panels.begin; i < panels.end; ++i) {
        zero_grad_scores({slots.begin, std::min(live_slots[i].begin, slots.end)}, i);
        zero_grad_scores({std::max(live_slots[i].end, slots.begin), slots.end}, i);
      }
      add_rectangle_to_grad_queries(slots, first_panel, panels);
    }
  }

  void zero_grad_scores(Range slots, int64_t panel) {
    for (int64_t slot = slots.begin; slot < slots.end; ++slot)
      fill_zeros(in_group_grad_scores(slot, panel), kPanelPacks);
  }

  // tile.grad_queries[slots][dim] += dS[slots][keys] @ K[keys][dim], one strip of the head dim at a time.
  // The keys are those of `panels`, in the group that begins at `first_panel` of the block.
  void add_rectangle_to_grad_queries(Range slots, int first_panel, Range panels) {
    const int first_key = int(first_panel + panels.begin) * kPanel;
    const int key_count = std::min(panels.size() * kPanel, key_count_ - first_key);
    for (int at = 0; at < args_.dim; at += kStrip) {
      const Product product = {
          .left = in_group_grad_scores(slots.begin, panels.begin),
          .left_stride = kGroupStride,
          .right = in_key_strips(first_key, at),
          .result = tile.grad_queries + slots.begin * tile.queries.stride + at,
          .result_stride = tile.queries.stride,
          .depth = packs_for(key_count),
          .accumulate = true,
      };
      const int vectors = std::min(kStripVectors, vectors_for(args_.dim - at));
      multiply<Left::kAsIs, kStrip, kStripVectors>(product, slots.size(), vectors);
    }
  }

  const PassArgs& args_;
  const GradArgs& grads_;
  const ScoreTerms* terms_;
  QueryState& state_;
  BiasGradient* const grad_bias_;
  const int64_t capacity_;  // In keys, and a multiple of kPanel.
  const int row_stride_;
  std::vector<int32_t> tokens_;  // Each key's index in the key tensor.
  const std::unique_ptr<KeyPanel[]> panels_;
  const Buffer panel_storage_;
  const Buffer key_strips_;         // K once more, for dQ: [dim / kStrip][keys][kStrip], packed down the keys.
  const Buffer rows_;               // [2][kLanes][dim or value_dim]: rows on their way into or out of a panel.
  const Buffer grids_;              // [4][kQueryTile][kPanel]: P, dS, the cap's derivatives, dropout's factors.
  const Buffer group_grad_scores_;  // dS, [kQueryTile][keys of a group], packed along the keys.

  // The current task.
  int64_t batch_ = 0;
  int64_t kv_head_ = 0;
  int key_count_ = 0;
  int panel_count_ = 0;
};

}  // namespace flashmask
