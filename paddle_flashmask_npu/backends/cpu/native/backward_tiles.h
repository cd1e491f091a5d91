// The backward pass of one block of keys over one tile of queries. It makes all three gradients from one
// recomputation of the weights.
#pragma once

#include "forward_tiles.h"
#include "threads.h"
#include "visibility.h"

#ifndef QTILE
#define QTILE 96
#endif
#ifndef GROUPK
#define GROUPK 192
#endif
namespace flashmask {

constexpr int kQueryTile = QTILE;

// What all tasks share: each row's dO.O, and the float32 sum of the query's gradient.
class QueryState {
 public:
  QueryState(const Call& call, const Gradients& grads)
      : call_(call),
        grads_(grads),
        in_place_(grads.query.dtype == Dtype::kFloat32),
        expected_(call.batch * call.heads * call.queries),
        own_sums_(in_place_ ? 0 : call.batch * grads.query.batch_stride),
        sums_(grads.query) {
    if (!in_place_) sums_.data = reinterpret_cast<char*>(static_cast<float*>(own_sums_)), sums_.dtype = Dtype::kFloat32;
    for (const Tensor& result : {sums_, grads.query, grads.key, grads.value}) {
      prefer_huge_pages(result.data, call.batch * result.batch_stride * result.element_size());
    }
    each_row([&](int64_t batch, int64_t row, int64_t head, float* scratch) {
      float* const grad_out = scratch + round_up(call.value_dim, kLanes);
      load_row(call.out.row(batch, row, head), call.out.dtype, call.value_dim, scratch);
      load_row(grads.out.row(batch, row, head), grads.out.dtype, call.value_dim, grad_out);
      Floats products{};
      for (int at = 0; at < call.value_dim; at += kLanes) products += load(scratch + at) * load(grad_out + at);
      expected_[call.lse_index(batch, row, head)] = sum_of_lanes(products);
      clear(sum(batch, row, head), call.dim);
    });
  }

  const Tensor& sums() const { return sums_; }
  float* sum(int64_t batch, int64_t row, int64_t head) const { return reinterpret_cast<float*>(sums_.row(batch, row, head)); }
  float expected(int64_t index) const { return expected_[index]; }

  void finish() const {
    if (in_place_) return;
    each_row([&](int64_t batch, int64_t row, int64_t head, float* scratch) {
      load_row(sums_.row(batch, row, head), Dtype::kFloat32, call_.dim, scratch);
      store_row(scratch, call_.dim, grads_.query.row(batch, row, head), grads_.query.dtype);
    });
  }

 private:
  template <class Visit>
  void each_row(Visit visit) const {
    const int64_t tokens = call_.batch * call_.queries, width = std::max(call_.dim, call_.value_dim);
    const int64_t step = ceil_div(1 << 19, call_.heads * width);  // A huge page of sums.
    share_tasks(call_, ceil_div(tokens, step), [&] {
      return [&, scratch = Buffer(2 * round_up(width, kLanes))](int64_t task) {
        for (int64_t token = task * step; token < std::min((task + 1) * step, tokens); ++token) {
          const int64_t batch = token / call_.queries, row = token % call_.queries;
          for (int64_t head = 0; head < call_.heads; ++head) visit(batch, row, head, scratch);
        }
      };
    });
  }

  const Call& call_;
  const Gradients& grads_;
  const bool in_place_;
  const Buffer expected_, own_sums_;
  Tensor sums_;
};

// Up to kQueryTile slots as float32 rows, and their gradient from one block of keys.
class QueryTile {
 public:
  Slots<kQueryTile> slots;
  float lse[kQueryTile], expected[kQueryTile];
  const int stride, out_stride;
  const Buffer queries, grad_out, grad_queries;

  explicit QueryTile(const Call& call)
      : stride(padded_stride(call.dim)),
        out_stride(padded_stride(call.value_dim)),
        queries(kQueryTile * stride),
        grad_out(kQueryTile * out_stride),
        grad_queries(kQueryTile * stride) {}

  void load_rows(const Call& call, const Gradients& grads, const QueryState& state, int64_t batch) {
    for (int n = 0; n < slots.count; ++n) {
      const int ahead = std::min(n + kRowsAhead, slots.count - 1);
      prefetch_row(call.query, call.query.row(batch, slots.row[ahead], slots.head[ahead]), call.dim);
      prefetch_row(grads.out, grads.out.row(batch, slots.row[ahead], slots.head[ahead]), call.value_dim);
      const int64_t row = slots.row[n], head = slots.head[n], index = call.lse_index(batch, row, head);
      float *const query = queries + n * stride, *const out = grad_out + n * out_stride;
      lse[n] = std::max(call.lse[index], kLowest);
      expected[n] = state.expected(index);
      const bool finite = load_row(call.query.row(batch, row, head), call.query.dtype, call.dim, query, float(call.scale));
      if (!load_row(grads.out.row(batch, row, head), grads.out.dtype, call.value_dim, out) || !finite) {
        // As for keys: the NaN must reach the keys that this row sees, and no others.
        clear(query, call.dim);
        clear(out, call.value_dim);
        lse[n] = kNotANumber;
      }
    }
    clear(grad_queries, slots.count * stride);
  }

  void add_gradient(const Call& call, const QueryState& state, int64_t batch) const {
    for (int n = 0; n < slots.count; ++n) {
      const int ahead = std::min(n + kRowsAhead, slots.count - 1);
      prefetch_row(state.sums(), state.sums().row(batch, slots.row[ahead], slots.head[ahead]), call.dim);
      add_row(grad_queries + n * stride, call.dim, state.sum(batch, slots.row[n], slots.head[n]), float(call.scale));
    }
  }

  Range ranks() const { return {slots.rank[0], slots.rank[slots.count - 1] + 1}; }

  Range slots_of(Range wanted) const {
    if (wanted.empty()) return {};
    if (wanted == ranks()) return {0, slots.count};
    const auto find = [&](int64_t rank) { return std::lower_bound(slots.rank, slots.rank + slots.count, rank) - slots.rank; };
    return {find(wanted.first), find(wanted.last)};
  }
};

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

  KeyBlock(const Call& call, const Gradients& grads, const Terms* terms, const QueryState& state, int64_t capacity)
      : tile(call),
        call_(call),
        grads_(grads),
        terms_(terms),
        state_(state),
        key_size_(panel_size(call.dim)),
        value_size_(panel_size(call.value_dim)),
        row_stride_(padded_stride(std::max(call.dim, call.value_dim))),
        panels_(new KeyPanel[ceil_div(capacity, kPanel)]),
        storage_(ceil_div(capacity, kPanel) * 2 * (key_size_ + value_size_)),
        key_rows_(round_up(capacity, kPanel) * tile.stride),
        rows_(kLanes * row_stride_),
        grids_(4 * kQueryTile * kPanel),
        grad_scores_(kQueryTile * kGroupStride) {}

  void start(int64_t batch, int64_t kv_head, Range keys) {
    batch_ = batch, kv_head_ = kv_head, keys_ = keys;
    count_ = int(ceil_div(keys.size(), kPanel));
    for (int first = 0; first < keys.size(); first += kLanes) {
      float *const key_rows = key_rows_ + first * tile.stride, *const panel = keys_of(first / kPanel) + first % kPanel;
      bool poisoned[kLanes] = {};
      for (int n = 0; n < kLanes; ++n) {
        const int64_t key = keys.first + first + n, ahead = std::min(key + kRowsAhead, keys.last - 1);
        prefetch_row(call_.key, call_.key.row(batch, ahead, kv_head), call_.dim);
        prefetch_row(call_.value, call_.value.row(batch, ahead, kv_head), call_.value_dim);
        KeyTile::load_key(call_, batch, std::min(key, keys.last - 1), kv_head, key_rows + n * tile.stride,
                          rows_ + n * row_stride_, [&](float*) { poisoned[n] = true; });
      }
      rows_to_panel(key_rows, tile.stride, call_.dim, panel);
      rows_to_panel(rows_, row_stride_, call_.value_dim, panel + key_size_);
      for (int n = 0; n < kLanes; ++n) panel[n] = poisoned[n] ? kNotANumber : panel[n];
    }
    for (int n = 0; n < count_; ++n) clear(grad_keys_of(n), key_size_ + value_size_);
  }

  // append(list, key) adds one key with its runs. Returns the reach of the whole block.
  template <class Append>
  Reach set_runs(int runs, Append append) {
    Reach reach;
    for (int n = 0; n < count_; ++n) {
      KeyPanel& panel = panels_[n];
      panel.keys.count = 0;
      panel.keys.runs = runs;
      for (int64_t key = keys_.first + n * kPanel; key < keys_.last && panel.keys.count < kPanel; ++key) append(panel.keys, key);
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
    store_gradient(grads_.key, int(call_.dim), 0);
    store_gradient(grads_.value, int(call_.value_dim), key_size_);
  }

 private:
  using PanelGrid = Grid<false, Slots<kQueryTile>, Keys<kPanel>>;
  // The query's gradient waits for a group of panels, so that its product is deep enough to run at full speed.
  static constexpr int kGroupPanels = GROUPK / kPanel, kGroupStride = padded_stride(kGroupPanels * kPanel);

  // A panel's storage is its keys, its values, and their two gradients, each [dim][kPanel].
  float* keys_of(int panel) const { return storage_ + panel * 2 * (key_size_ + value_size_); }
  float* grad_keys_of(int panel) const { return keys_of(panel) + key_size_ + value_size_; }

  void meet_panel(int number, const PanelGrid& grid, bool whole) {
    const int first = int(grid.lines().first), count = grid.lines().size(), vectors = grid.vectors();
    const int dim = int(call_.dim), value_dim = int(call_.value_dim);
    const float *queries = tile.queries + first * tile.stride, *grad_out = tile.grad_out + first * tile.out_stride;
    float *const weights = grids_, *const grad_weights = weights + kQueryTile * kPanel;
    float* const grad_scores = grad_scores_ + first * kGroupStride + number % kGroupPanels * kPanel;
    float *const keys = keys_of(number), *const grad_keys = grad_keys_of(number);

    multiply<Layout::kByRows>({queries, tile.stride, keys, kPanel, weights, kPanel, dim}, count, vectors);
    multiply<Layout::kByRows>({grad_out, tile.out_stride, keys + key_size_, kPanel, grad_weights, kPanel, value_dim},
                              count, vectors);
    if (terms_) {
      differentiate_with_terms(grid, whole, panels_[number].keys.count, weights, grad_weights, grad_scores);
    } else if (whole) {
      differentiate<false>(grid, weights, grad_weights, grad_scores);
    } else {
      grid.hide_masked(weights);
      differentiate<true>(grid, weights, grad_weights, grad_scores);
    }
    multiply<Layout::kByColumns>({grad_out, tile.out_stride, weights, kPanel, grad_keys + key_size_, kPanel, count, true},
                                 value_dim, vectors);
    multiply<Layout::kByColumns>({queries, tile.stride, grad_scores, kGroupStride, grad_keys, kPanel, count, true}, dim,
                                 vectors);
  }

  // Turns scores into weights, and makes the scores' gradient. Hidden pairs give exact zeros, whatever else is NaN.
  template <bool kSomeHidden>
  void differentiate(const PanelGrid& grid, float* weights, const float* grad_weights, float* grad_scores) const {
    const int first = int(grid.lines().first);
    grid.each_vector([&](int line, int lane, int at) {
      const Floats score = load(weights + at);
      const Ints visible = kSomeHidden ? score != -kInfinity : splat(-1);
      const Floats weight = exponential(score - tile.lse[line]);
      store(weights + at, Ints(weight) & visible);
      store(grad_scores + (line - first) * kGroupStride + lane,
            Ints(weight * (load(grad_weights + at) - tile.expected[line])) & visible);
    });
  }

  void differentiate_with_terms(const PanelGrid& grid, bool whole, int keys, float* weights, float* grad_weights,
                                float* grad_scores) const {
    const Terms& terms = *terms_;
    float *const cap_slopes = grids_ + 2 * kQueryTile * kPanel, *const factors = cap_slopes + kQueryTile * kPanel;
    const auto grad_at = [&](int line, int lane) { return grad_scores + (line - grid.lines().first) * kGroupStride + lane; };
    grid.add_terms(terms, weights, cap_slopes);
    if (!whole) grid.hide_masked(weights);
    if (terms.dropout) grid.drop(terms, grad_weights, factors);
    differentiate<true>(grid, weights, grad_weights, grad_scores);
    if (terms.dropout) grid.each_vector([&](int, int, int at) { store(weights + at, load(weights + at) * load(factors + at)); });
    for (int line = int(grid.lines().first); terms.grad_bias && line < grid.lines().last; ++line) {
      for (int lane = 0; lane < keys; ++lane) terms.grad_bias[grid.bias_index(terms, line, lane)] += *grad_at(line, lane);
    }
    if (terms.softcap) {
      grid.each_vector([&](int line, int lane, int at) {
        const Floats grad = load(grad_at(line, lane));
        store(grad_at(line, lane), Ints(grad * load(cap_slopes + at)) & (grad != 0));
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
          for (; from < to; ++from) clear(grad_scores_ + from * kGroupStride + n * kPanel, kPanel);
        };
        zero(first, std::min<int64_t>(live[n].first, last));
        zero(std::max<int64_t>(live[n].last, first), last);
      }
      const int first_key = int(first_panel + panels.first) * kPanel;
      multiply_wide({grad_scores_ + first * kGroupStride + panels.first * kPanel, kGroupStride,
                     key_rows_ + first_key * tile.stride, tile.stride, tile.grad_queries + first * tile.stride, tile.stride,
                     std::min(panels.size() * kPanel, keys_.size() - first_key), true},
                    last - first, vectors_for(call_.dim));
    }
  }

  void store_gradient(const Tensor& result, int dim, int64_t offset) const {
    for (int n = 0; n < keys_.size(); ++n) {
      if (n % kLanes == 0) panel_to_rows(grad_keys_of(n / kPanel) + offset + n % kPanel, dim, rows_, row_stride_);
      store_row(rows_ + n % kLanes * row_stride_, dim, result.row(batch_, keys_.first + n, kv_head_), result.dtype);
    }
  }

  const Call& call_;
  const Gradients& grads_;
  const Terms* terms_;
  const QueryState& state_;
  const int64_t key_size_, value_size_;
  const int row_stride_;
  const std::unique_ptr<KeyPanel[]> panels_;
  const Buffer storage_, key_rows_, rows_, grids_, grad_scores_;
  int64_t batch_ = 0, kv_head_ = 0;
  Range keys_;
  int count_ = 0;
};

}  // namespace flashmask
