// The backward pass of one block of keys over one tile of queries. It makes all three gradients from one
// recomputation of the weights.
#pragma once

#include "bias_gradient.h"
#include "forward_tiles.h"
#include "query_tile.h"
#include "visibility.h"

namespace flashmask {

// Up to kPanel keys, each in a lane.
struct KeyPanel {
  Keys<kPanel> keys;
  Reach reach;
  Reach common;  // For each run, the rows that see all the keys.

  void describe(const Terms* terms) {
    keys.describe(terms);
    reach = Reach(Plane{keys.starts[0], keys.ends[0], keys.runs, kPanel}, {0, keys.count});
    common = Reach();
    for (int run = 0; run < keys.runs; ++run) {
      common.runs[run] = {*std::max_element(keys.starts[run], keys.starts[run] + keys.count),
                          *std::min_element(keys.ends[run], keys.ends[run] + keys.count)};
    }
  }

  bool is_whole(Range rows) const {
    const auto covers = [&](Range run) { return run.within(rows) == rows; };
    return std::any_of(common.runs.begin(), common.runs.end(), covers);
  }
};

// A run of one head's keys and values, in panels, with their gradients. It is one thread's whole scratch.
class KeyBlock {
 public:
  QueryTile tile;

  KeyBlock(const Call& call, const Gradients& grads, const Terms* terms, const QueryState& state,
           BiasGradient* grad_bias, int64_t capacity)
      : tile(call),
        call_(call),
        grads_(grads),
        terms_(terms),
        state_(state),
        grad_bias_(grad_bias),
        capacity_(round_up(capacity, kPanel)),
        values_at_(panel_size(cells_for(call.dim))),
        grad_keys_at_(values_at_ + panel_size(cells_for(call.value_dim))),
        grad_values_at_(grad_keys_at_ + panel_size(call.dim)),
        panel_size_(grad_values_at_ + panel_size(call.value_dim)),
        row_stride_(padded_stride(std::max(call.dim, call.value_dim))),
        panels_(new KeyPanel[ceil_div(capacity, kPanel)]),
        storage_(ceil_div(capacity, kPanel) * panel_size_),
        key_strips_(capacity_ / kPack * round_up(call.dim, kStrip)),
        rows_(2 * kLanes * row_stride_),
        grids_(4 * kQueryTile * kPanel),
        grad_scores_(kQueryTile * kGroupStride) {}

  void start(int64_t batch, int64_t kv_head, Range keys) {
    batch_ = batch, kv_head_ = kv_head, keys_ = keys;
    count_ = int(ceil_div(keys.size(), kPanel));
    for (int first = 0; first < keys.size(); first += kLanes) {
      float *const key_rows = rows_ + kLanes * row_stride_, *const panel = storage_of(first / kPanel) + first % kPanel;
      bool poisoned[kLanes] = {};
      for (int n = 0; n < kLanes; ++n) {
        const int64_t key = keys.first + first + n, ahead = std::min(key + kRowsAhead, keys.last - 1);
        prefetch_row(call_.key, batch, ahead, kv_head, call_.dim);
        prefetch_row(call_.value, batch, ahead, kv_head, call_.value_dim);
        KeyTile::load_key(call_, batch, std::min(key, keys.last - 1), kv_head, key_rows + n * row_stride_,
                          rows_ + n * row_stride_, [&](float*) { poisoned[n] = true; });
      }
      for (int at = 0; at < call_.dim; at += kLanes)
        pack_down(key_rows + at, row_stride_, {0, std::min(kLanes, keys.size() - first)}, 1, key_strip(first, at),
                  kStrip);
      pack_into_panel(key_rows, row_stride_, call_.dim, panel);
      pack_into_panel(rows_, row_stride_, call_.value_dim, panel + values_at_);
      for (int n = 0; n < kLanes; ++n) panel[n] = poisoned[n] ? kNotANumber : panel[n];
    }
    for (int n = 0; n < count_; ++n) clear(storage_of(n) + grad_keys_at_, panel_size_ - grad_keys_at_);
  }

  // append(list, key) adds one key with its runs. Returns the reach of the whole block.
  template <class Append>
  Reach set_runs(int runs, Append append) {
    Reach reach;
    for (int n = 0; n < count_; ++n) {
      KeyPanel& panel = panels_[n];
      panel.keys.count = 0;
      panel.keys.runs = runs;
      for (int64_t key = keys_.first + n * kPanel; key < keys_.last && panel.keys.count < kPanel; ++key)
        append(panel.keys, key);
      panel.describe(terms_);
      reach |= panel.reach;
    }
    return reach;
  }

  // Works on the slots listed in `tile`. Returns false if they see none of the keys, and so have no gradient.
  bool meet_tile() {
    tile.slots.describe(terms_, batch_);
    bool loaded = false;
    for (int first = 0; first < count_; first += kGroupPanels) {
      Range live[kGroupPanels];
      for (int n = first; n < std::min(first + kGroupPanels, count_); ++n) {
        const Range ranks = panels_[n].reach.within(tile.ranks());
        PanelGrid grid(tile.slots, panels_[n].keys, tile.slots_of(ranks));
        if (terms_ && terms_->blocks) grid.trim_to_kept_blocks(*terms_);
        if (grid.lines().empty()) continue;
        if (!std::exchange(loaded, true)) tile.load_rows(call_, grads_, state_, batch_);
        live[n - first] = grid.lines();
        meet_panel(n, grid, panels_[n].is_whole(ranks));
      }
      add_query_gradient(first, live);
    }
    return loaded;
  }

  void finish() const {
    store_gradient(grads_.key, int(call_.dim), grad_keys_at_, call_.qk_scale());
    store_gradient(grads_.value, int(call_.value_dim), grad_values_at_, 1);
  }

 private:
  using PanelGrid = Grid<false, Slots<kQueryTile>, Keys<kPanel>>;
  // The query's gradient waits for a group of panels, so that its product is deep enough to run at full speed.
  static constexpr int kPanelCells = kPanel / kPack, kGroupPanels = 192 / kPanel,
                       kGroupStride = padded_stride(kGroupPanels * kPanelCells);

  // A panel's storage is its keys, its values, and their two gradients, each [dim][kPanel].
  float* storage_of(int panel) const { return storage_ + panel * panel_size_; }

  // The keys once more, for the query's gradient: [dim / kStrip][keys][kStrip].
  float* key_strip(int key, int at) const {
    return key_strips_ + (at / kStrip * capacity_ + key) / kPack * kStrip + at % kStrip;
  }

  void meet_panel(int number, const PanelGrid& grid, bool whole) {
    const int first = int(grid.lines().first), count = grid.lines().size(), vectors = grid.vectors();
    const int dim = int(call_.dim), value_dim = int(call_.value_dim);
    float *const weights = grids_, *const grads = weights + kQueryTile * kPanel, *const panel = storage_of(number);

    multiply<Layout::kByRows>(
        {tile.queries + first * tile.stride, tile.stride, panel, weights, kPanel, cells_for(dim), call_.qk_scale()},
        count, vectors);
    multiply<Layout::kByRows>({tile.grad_out + first * tile.out_stride, tile.out_stride, panel + values_at_, grads,
                               kPanel, cells_for(value_dim)},
                              count, vectors);
    if (terms_) {
      differentiate_with_terms(grid, whole, panels_[number].keys.count, weights, grads);
    } else if (whole) {
      differentiate<false>(grid, weights, grads);
    } else {
      grid.hide_masked(weights);
      differentiate<true>(grid, weights, grads);
    }
    float* const in_group = grad_scores_ + first * kGroupStride + number % kGroupPanels * kPanelCells;
    for (int n = 0; n < count; ++n) pack_along(grads + n * kPanel, kPanel, in_group + n * kGroupStride);
    add_key_gradient(grid, weights, tile.grad_out_down, tile.out_stride, value_dim, panel + grad_values_at_);
    add_key_gradient(grid, grads, tile.queries_down, tile.stride, dim, panel + grad_keys_at_);
  }

  // Adds the tile's rows, weighted by a grid, to a panel.
  static void add_key_gradient(const PanelGrid& grid, float* factors, const float* rows, int stride, int dim,
                               float* sums) {
    const Range cells = cells_for(grid.lines());
    pack_down(factors, kPanel, grid.lines(), grid.vectors(), factors, kPanel);
    multiply<Layout::kByColumns>({rows + cells.first * stride, stride, factors, sums, kPanel, cells.size(), 1, true},
                                 dim, grid.vectors());
  }

  // Turns scores into weights, and the weights' gradient into the scores'. Hidden pairs give exact zeros, whatever
  // else is NaN.
  template <bool kSomeHidden>
  void differentiate(const PanelGrid& grid, float* weights, float* grads) const {
    grid.each_vector([&](int line, int, int at) {
      const Floats score = load(weights + at);
      const Ints visible = kSomeHidden ? score != -kInfinity : splat(-1);
      const Floats weight = exponential(score - tile.lse[line]);
      store(weights + at, Ints(weight) & visible);
      store(grads + at, Ints(weight * (load(grads + at) - tile.expected[line])) & visible);
    });
  }

  void differentiate_with_terms(const PanelGrid& grid, bool whole, int keys, float* weights, float* grads) const {
    const Terms& terms = *terms_;
    float *const cap_slopes = grids_ + 2 * kQueryTile * kPanel, *const factors = cap_slopes + kQueryTile * kPanel;
    grid.add_terms(terms, weights, cap_slopes);
    if (!whole) grid.hide_masked(weights);
    if (terms.dropout) grid.drop(terms, grads, terms.dropout_boost(), factors);
    differentiate<true>(grid, weights, grads);
    if (terms.dropout)
      grid.each_vector([&](int, int, int at) { store(weights + at, load(weights + at) * load(factors + at)); });
    for (int n = 0; terms.grad_bias && n < grid.lines().size(); ++n) {
      const int line = int(grid.lines().first) + n;
      grad_bias_->add(grads + n * kPanel, keys, [&](int lane) { return grid.bias_index(terms, line, lane); });
    }
    if (terms.softcap) {
      grid.each_vector([&](int, int, int at) {
        const Floats grad = load(grads + at);
        store(grads + at, Ints(grad * load(cap_slopes + at)) & (grad != 0));
      });
    }
  }

  // Adds dS K for one group of panels, given the slots that each of them filled in.
  void add_query_gradient(int first_panel, const Range (&live)[kGroupPanels]) {
    constexpr int kStep = 12;  // Whole register tiles on every instruction set.
    const auto panels_of = [&](int first) {
      Range panels;
      for (int n = 0; n < kGroupPanels; ++n) {
        if (!live[n].within({first, first + kStep}).empty()) panels = panels.hull({n, n + 1});
      }
      return panels;
    };
    for (int first = 0, last; first < tile.slots.count; first = last) {
      const Range panels = panels_of(first);
      for (last = first + kStep; last < tile.slots.count && panels_of(last) == panels;) last += kStep;
      last = std::min(last, tile.slots.count);
      if (panels.empty()) continue;
      for (int64_t n = panels.first; n < panels.last; ++n) {
        const auto zero = [&](int64_t from, int64_t to) {
          for (; from < to; ++from) clear(grad_scores_ + from * kGroupStride + n * kPanelCells, kPanelCells);
        };
        zero(first, std::min<int64_t>(live[n].first, last));
        zero(std::max<int64_t>(live[n].last, first), last);
      }
      const int first_key = int(first_panel + panels.first) * kPanel;
      const int depth = cells_for(std::min(panels.size() * kPanel, keys_.size() - first_key));
      for (int at = 0; at < call_.dim; at += kStrip) {
        multiply<Layout::kByRows, kStrip, kStripVectors>(
            {grad_scores_ + first * kGroupStride + panels.first * kPanelCells, kGroupStride, key_strip(first_key, at),
             tile.grad_queries + first * tile.stride + at, tile.stride, depth, 1, true},
            last - first, std::min(kStripVectors, vectors_for(call_.dim - at)));
      }
    }
  }

  void store_gradient(const Tensor& tensor, int dim, int64_t offset, float scale) const {
    const Result result(tensor, call_.batch, dim);
    for (int n = 0; n < keys_.size(); ++n) {
      if (n % kLanes == 0) panel_to_rows(storage_of(n / kPanel) + offset + n % kPanel, dim, rows_, row_stride_);
      result.put(batch_, keys_.first + n, kv_head_, rows_ + n % kLanes * row_stride_, scale);
    }
  }

  const Call& call_;
  const Gradients& grads_;
  const Terms* terms_;
  const QueryState& state_;
  BiasGradient* const grad_bias_;
  const int64_t capacity_, values_at_, grad_keys_at_, grad_values_at_, panel_size_;
  const int row_stride_;
  const std::unique_ptr<KeyPanel[]> panels_;
  const Buffer storage_, key_strips_, rows_, grids_, grad_scores_;
  int64_t batch_ = 0, kv_head_ = 0;
  Range keys_;
  int count_ = 0;
};

}  // namespace flashmask
