// The backward pass under a FlashMask: cutting it into tasks, and finding the slots that each must visit.
//
//   for each task, a block of one key head's keys:           in parallel, the heaviest first; see key_order.h
//     load its keys and values into panels                   [dim][kPanel], [value_dim][kPanel] each
//     for each tile of slots that may see them, last first:
//       load the tile's Q and dO                             [kQueryTile][dim], [kQueryTile][value_dim]
//       compute delta = dO . O, if no task has yet           [kQueryTile]
//       add to the block's dK and dV, and compute dS K       backward_tiles.h
//       wait for the task's turn, and add that to dQ         turns.h, query_gradient.h
//     write the block's dK and dV
//
// A task owns its keys' gradients. Only dQ, and perhaps the bias's gradient, are shared between tasks.
#pragma once

#include "backward_tiles.h"
#include "bundles.h"
#include "key_order.h"
#include "turns.h"

namespace flashmask {

// Here key heads are counted over all the batch rows: number i is head i % args.kv_heads of row i / args.kv_heads.
class BackwardPass {
 public:
  BackwardPass(const PassArgs& args, const GradArgs& grads, const MaskArgs& mask, const TableArgs* table,
               const ScoreTerms* terms)
      : args_(args),
        grads_(grads),
        terms_(terms),
        bundles_(args, mask, table),
        kv_head_count_(args.batch * args.kv_heads),
        bundles_per_kv_head_(bundles_.count / kv_head_count_),
        planes_per_order_(std::max<int64_t>(1, mask.heads / args.kv_heads)),
        orders_(order_keys(mask, /* must_ascend = */ table)),
        block_size_(choose_block_size(/* has_table = */ table)),
        grad_bias_(args, terms) {}

  void compute() {
    std::vector<Task> tasks = list_tasks();
    std::vector<TaskRows> task_rows;
    task_rows.reserve(tasks.size());
    for (const Task& task : tasks) task_rows.push_back({.kv_head = task.kv_head, .rows = task.block.rows});
    QueryState state(args_, grads_, task_rows);

    // Tasks that add to the same entries of a broadcast bias's gradient must not run together.
    PassArgs launch_args = args_;
    if (blocks_share_grad_bias()) launch_args.threads = 1;
    if (kv_heads_share_grad_bias()) {
      std::vector<std::vector<Task>> tasks_of_kv_head(kv_head_count_);
      for (const Task& task : tasks) tasks_of_kv_head[task.kv_head].push_back(task);
      for (const std::vector<Task>& own_tasks : tasks_of_kv_head) compute_tasks(launch_args, own_tasks, state);
    } else {
      compute_tasks(launch_args, tasks, state);
    }
    state.gradient.finish();
    grad_bias_.finish();
  }

 private:
  // Some neighbours in a KeyOrder. Either each is seen by some row, or none is.
  struct Block {
    Range positions;
    int64_t visible_pairs = 0;
    Range rows;  // No other row sees any of the keys.
  };

  struct Task {
    int64_t kv_head;
    Block block;
  };

  // ---- Planning ----

  bool learns_bias() const { return terms_ && terms_->grad_bias; }
  bool blocks_share_grad_bias() const { return learns_bias() && terms_->bias_key_stride == 0; }
  bool kv_heads_share_grad_bias() const {
    if (!learns_bias()) return false;
    const bool across_batch = terms_->bias_batch_stride == 0 && args_.batch > 1;
    const bool across_heads = terms_->bias_head_stride == 0 && args_.kv_heads > 1;
    return across_batch || across_heads;
  }

  Range bundles_of(int64_t kv_head) const { return nth_piece(kv_head, bundles_per_kv_head_, bundles_.count); }

  // The planes of the mask that serve one key head share an order.
  int64_t order_count() const { return bundles_.plane_count() / planes_per_order_; }
  Range planes_of(int64_t order) const { return nth_piece(order, planes_per_order_, bundles_.plane_count()); }
  int64_t order_of(int64_t kv_head) const {
    return bundles_.plane_index_of(bundles_of(kv_head).begin) / planes_per_order_;
  }

  std::vector<KeyOrder> order_keys(const MaskArgs& mask, bool must_ascend) const {
    std::vector<KeyOrder> orders;
    orders.reserve(order_count());
    for (int64_t i = 0; i < order_count(); ++i) orders.emplace_back(mask, planes_of(i), args_.keys, must_ascend);
    return orders;
  }

  // Returns the most keys in a task: enough to repay the loading of the queries, and few enough to make many tasks.
  // This size shapes the sums of dQ, so it must not follow the thread count.
  int64_t choose_block_size(bool has_table) const {
    constexpr int64_t kEnoughTasks = 64;
    constexpr int64_t kMinKeys = 96;
    int64_t seen_keys = 1;
    for (const KeyOrder& order : orders_) seen_keys = std::max(seen_keys, order.seen_count());
    const int64_t for_balance = kv_head_count_ * seen_keys / kEnoughTasks;
    // Keys that lie much further apart than the number of rows that see each one have few rows in common.
    const int64_t rows_per_key = bundles_.pairs_per_head() / seen_keys;
    const int64_t for_reuse = 2 * rows_per_key;
    const int64_t size = std::max(kMinKeys, std::min({largest_block(args_), for_balance, for_reuse}));
    return std::min(args_.keys, round_up(size, has_table ? kTableSide : kPanel));
  }

  // Returns the block of seen keys that begins at a position. If it can, it ends where a document does, so that its
  // rows are not shared with the next block.
  Range positions_from(const KeyOrder& order, int64_t begin) const {
    const int64_t limit = begin + block_size_;
    if (limit >= order.seen_count()) return {begin, order.seen_count()};
    int64_t end = limit;
    int64_t end_row = 0;
    for (int64_t next = begin + 1; next <= limit; ++next) {
      end_row = std::max(end_row, order.rows(next - 1).end);
      const bool is_large_enough = next - begin >= block_size_ / 4;
      if (is_large_enough && order.rows(next).begin >= end_row) end = next;
    }
    return {begin, end};
  }

  // Cuts all the keys of one order into blocks.
  std::vector<Block> list_blocks(int64_t order_index) const {
    const KeyOrder& order = orders_[order_index];
    const Range planes = planes_of(order_index);
    std::vector<Block> blocks;
    for (int64_t begin = 0; begin < order.seen_count(); begin = blocks.back().positions.end) {
      Block& block = blocks.emplace_back();
      block.positions = positions_from(order, begin);
      for (int64_t position = begin; position < block.positions.end; ++position) {
        block.rows = block.rows.hull(order.rows(position));
        for (int64_t i = planes.begin; i < planes.end; ++i) {
          block.visible_pairs += bundles_.plane(i).count_rows(order.token(position));
        }
      }
    }
    for (int64_t begin = order.seen_count(); begin < args_.keys; begin += block_size_) {
      blocks.emplace_back().positions = {begin, std::min(begin + block_size_, args_.keys)};
    }
    return blocks;
  }

  // Returns the block without the rows and the pairs that a key head's tables hide.
  Block trim_to_tables(Block block, int64_t kv_head) const {
    const Range bundles = bundles_of(kv_head);
    if (block.rows.empty() || !bundles_.table_of(bundles.begin, args_.keys).exists()) return block;
    const Range tokens = orders_[order_of(kv_head)].tokens(block.positions);
    Range rows;
    int64_t pairs = 0;
    for (int64_t bundle = bundles.begin; bundle < bundles.end; ++bundle) {
      const TablePlane table = bundles_.table_of(bundle, args_.keys);
      rows = rows.hull(table.trim(tokens, block.rows));
      pairs += std::min(block.visible_pairs, table.most_pairs(tokens));
    }
    return {.positions = block.positions, .visible_pairs = pairs, .rows = rows};
  }

  // Returns every task, the heaviest first.
  // Equal tasks of different key heads end up side by side, so that threads seldom wait for their turn.
  std::vector<Task> list_tasks() const {
    std::vector<std::vector<Block>> blocks_of_order;
    size_t most_blocks = 0;
    for (int64_t i = 0; i < order_count(); ++i) {
      most_blocks = std::max(most_blocks, blocks_of_order.emplace_back(list_blocks(i)).size());
    }
    std::vector<Task> tasks;
    tasks.reserve(kv_head_count_ * most_blocks);
    for (size_t i = 0; i < most_blocks; ++i) {
      for (int64_t kv_head = 0; kv_head < kv_head_count_; ++kv_head) {
        const std::vector<Block>& blocks = blocks_of_order[order_of(kv_head)];
        if (i < blocks.size()) tasks.push_back({.kv_head = kv_head, .block = trim_to_tables(blocks[i], kv_head)});
      }
    }
    const auto is_heavier = [](const Task& task, const Task& other) {
      return task.block.visible_pairs > other.block.visible_pairs;
    };
    std::stable_sort(tasks.begin(), tasks.end(), is_heavier);
    return tasks;
  }

  // For taking turns, the slots of a key head's bundles are numbered one bundle after another.
  // Returns the number of a bundle's first slot.
  int64_t slot_offset_of(int64_t bundle) const { return bundle % bundles_per_kv_head_ * bundles_.slots; }

  // Returns the slots, so numbered, to whose dQ a task may add.
  Range claimed_slots(const Task& task) const {
    if (task.block.rows.empty()) return {};
    const Range slots = bundles_.slots_of(task.block.rows);
    const int64_t last_bundle = bundles_of(task.kv_head).end - 1;
    return {slots.begin, slot_offset_of(last_bundle) + slots.end};
  }

  // ---- Computing ----

  // Does some tasks, on launch_args.threads threads.
  void compute_tasks(const PassArgs& launch_args, const std::vector<Task>& tasks, QueryState& state) {
    Turns turns(tasks.size(), kv_head_count_, [&](int64_t index) {
      return Claim{.kv_head = tasks[index].kv_head, .slots = claimed_slots(tasks[index])};
    });
    parallel_for(launch_args, tasks.size(), [&] {
      return [&, block = std::make_unique<KeyBlock>(args_, grads_, terms_, state, &grad_bias_, block_size_),
              turn = Turns::Taker(turns, launch_args.threads)](int64_t index) mutable {
        if (tasks[index].block.rows.empty()) return zero_gradients(tasks[index]);
        turn.start(index);
        compute_task(tasks[index], *block, turn);
      };
    });
  }

  // Writes the dK and dV of keys that no row sees.
  void zero_gradients(const Task& task) const {
    const KeyOrder& order = orders_[order_of(task.kv_head)];
    const int64_t batch = task.kv_head / args_.kv_heads;
    const int64_t head = task.kv_head % args_.kv_heads;
    const ResultWriter grad_key(grads_.key, args_.batch, args_.dim);
    const ResultWriter grad_value(grads_.value, args_.batch, args_.value_dim);
    for (int64_t position = task.block.positions.begin; position < task.block.positions.end; ++position) {
      grad_key.write_zeros(batch, order.token(position), head);
      grad_value.write_zeros(batch, order.token(position), head);
    }
  }

  void compute_task(const Task& task, KeyBlock& block, Turns::Taker& turn) const {
    const KeyOrder& order = orders_[order_of(task.kv_head)];
    const Range positions = task.block.positions;
    const auto token_at = [&](int64_t position) { return order.token(position); };
    block.start(task.kv_head / args_.kv_heads, task.kv_head % args_.kv_heads, positions, token_at);
    const Range bundles = bundles_of(task.kv_head);
    for (int64_t bundle = bundles.end - 1; bundle >= bundles.begin; --bundle) {
      backward_bundle(bundle, order.tokens(positions), block, turn);
    }
    turn.release_all();
    block.finish();
  }

  // Takes the block through the slots of one bundle that may see it, a tile at a time, from the last slot down.
  // Only a table reads `tokens`, which reach from the block's first to its last.
  void backward_bundle(int64_t bundle, Range tokens, KeyBlock& block, Turns::Taker& turn) const {
    const MaskPlane plane = bundles_.plane(bundles_.plane_index_of(bundle));
    const TablePlane table = bundles_.table_of(bundle, args_.keys);
    const RowBounds bounds = block.set_runs([&](KeyList<kPanel>& list, int64_t key) { list.append(key, plane); });
    // Trims from both ends of `slots` those that can't see the block.
    const auto trim = [&](Range slots) {
      if (slots.empty()) return Range{};
      return slots.intersect(bundles_.slots_of(table.trim(tokens, bounds.trim(bundles_.rows_of(slots)))));
    };

    const int64_t offset = slot_offset_of(bundle);
    Range remaining = trim({0, bundles_.slots});
    while (!remaining.empty() && !args_.interrupted()) {
      const Range untrimmed = remaining.intersect({remaining.end - kQueryTile, remaining.end});
      const Range slots = trim(untrimmed);
      block.tile.slots.assign(slots, bundles_.first_head_of(bundle), bundles_.heads);
      if (!slots.empty() && block.backward_tile(table)) {
        turn.wait_for({offset + slots.begin, offset + slots.end});
        block.add_to_grad_query();
      }
      remaining = trim({remaining.begin, untrimmed.begin});
      turn.release_from(offset + (remaining.empty() ? 0 : remaining.end));
    }
  }

  const PassArgs& args_;
  const GradArgs& grads_;
  const ScoreTerms* terms_;
  const HeadBundles bundles_;
  const int64_t kv_head_count_;
  const int64_t bundles_per_kv_head_;
  const int64_t planes_per_order_;
  const std::vector<KeyOrder> orders_;
  const int64_t block_size_;
  BiasGradient grad_bias_;
};

}  // namespace flashmask
