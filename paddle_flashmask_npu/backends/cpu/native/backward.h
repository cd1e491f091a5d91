// The backward pass under a FlashMask: cutting it into tasks, and finding the slots that each must visit.
//
//   compute delta = dO . O for every slot                    [batch, heads, queries]
//   for each task, a block of one key head's keys:           in parallel, the heaviest first
//     load its keys and values into panels                   [dim][kPanel], [value_dim][kPanel] each
//     for each tile of slots that may see them, last first:
//       load the tile's Q and dO                             [kQueryTile][dim], [kQueryTile][value_dim]
//       add to the block's dK and dV, and compute dS K       backward_tiles.h
//       wait for the task's turn, and add that to dQ         turns.h
//     write the block's dK and dV
//
// A task owns its keys' gradients. Only dQ, and perhaps the bias's gradient, are shared between tasks.
#pragma once

#include "backward_tiles.h"
#include "bundles.h"
#include "turns.h"

namespace flashmask {

// Here key heads are counted over all the batch rows: number i is head i % args.kv_heads of row i / args.kv_heads.
class BackwardPass {
 public:
  BackwardPass(const PassArgs& args, const GradArgs& grads, const MaskArgs& mask, const ScoreTerms* terms)
      : args_(args),
        grads_(grads),
        terms_(terms),
        bundles_(args, mask),
        kv_head_count_(args.batch * args.kv_heads),
        bundles_per_kv_head_(bundles_.count / kv_head_count_),
        block_size_(choose_block_size(mask)),
        state_(args, grads),
        grad_bias_(args, terms) {}

  void compute() {
    const std::vector<BlockWork> work = measure_blocks();
    // Tasks that add to the same entries of a broadcast bias's gradient must not run together.
    PassArgs launch_args = args_;
    if (blocks_share_grad_bias()) launch_args.threads = 1;
    const int64_t kv_heads_at_once = kv_heads_share_grad_bias() ? 1 : kv_head_count_;
    for (int64_t first = 0; first < kv_head_count_; first += kv_heads_at_once) {
      compute_kv_heads(launch_args, {first, first + kv_heads_at_once}, work);
    }
    state_.finish();
    grad_bias_.finish();
  }

 private:
  // What the mask says about one block of keys.
  struct BlockWork {
    int64_t visible_pairs = 0;
    Range rows;  // No other row sees any of the keys.
  };

  struct Task {
    int64_t kv_head;
    Range keys;
    BlockWork work;  // Over all the bundles of the key head.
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

  // Returns the keys in a task: enough to repay the loading of the queries, and few enough to make many tasks.
  // This size shapes the sums of dQ, so it must not follow the thread count.
  int64_t choose_block_size(const MaskArgs& mask) const {
    constexpr int64_t kEnoughTasks = 64;
    constexpr int64_t kMinKeys = 96;
    const int64_t for_balance = kv_head_count_ * args_.keys / kEnoughTasks;
    // Keys that lie much further apart than the number of rows that see each one have few rows in common.
    const int64_t rows_per_key = mask.visible_pairs / (bundles_.plane_count() * args_.keys);
    const int64_t for_reuse = 2 * rows_per_key;
    const int64_t size = std::max(kMinKeys, std::min({largest_block(args_), for_balance, for_reuse}));
    return round_up(std::min(args_.keys, size), kPanel);
  }

  int64_t block_count() const { return ceil_div(args_.keys, block_size_); }
  Range keys_of(int64_t block) const { return nth_piece(block, block_size_, args_.keys); }
  Range bundles_of(int64_t kv_head) const { return nth_piece(kv_head, bundles_per_kv_head_, bundles_.count); }

  // Returns [planes][blocks]: the work of each block of keys under each plane of the mask.
  std::vector<BlockWork> measure_blocks() const {
    std::vector<BlockWork> work;
    work.reserve(bundles_.plane_count() * block_count());
    for (int64_t i = 0; i < bundles_.plane_count(); ++i) {
      const MaskPlane plane = bundles_.plane(i);
      for (int64_t block = 0; block < block_count(); ++block) {
        const Range keys = keys_of(block);
        const Range rows = RowBounds(plane, keys).trim({0, args_.queries});
        work.push_back({.visible_pairs = plane.count_pairs(keys), .rows = rows});
      }
    }
    return work;
  }

  // Returns the tasks of these key heads, the heaviest first. `work` is from measure_blocks().
  // Equal tasks of different key heads end up side by side, so that threads seldom wait for their turn.
  std::vector<Task> list_tasks(Range kv_heads, const std::vector<BlockWork>& work) const {
    const int64_t blocks = block_count();
    std::vector<Task> tasks;
    tasks.reserve(kv_heads.size() * blocks);
    for (int64_t block = 0; block < blocks; ++block) {
      for (int64_t kv_head = kv_heads.begin; kv_head < kv_heads.end; ++kv_head) {
        const Range bundles = bundles_of(kv_head);
        BlockWork total;
        for (int64_t bundle = bundles.begin; bundle < bundles.end; ++bundle) {
          const BlockWork& of_bundle = work[bundles_.plane_index_of(bundle) * blocks + block];
          total.visible_pairs += of_bundle.visible_pairs;
          total.rows = total.rows.hull(of_bundle.rows);
        }
        tasks.push_back({.kv_head = kv_head, .keys = keys_of(block), .work = total});
      }
    }
    const auto is_heavier = [](const Task& task, const Task& other) {
      return task.work.visible_pairs > other.work.visible_pairs;
    };
    std::stable_sort(tasks.begin(), tasks.end(), is_heavier);
    return tasks;
  }

  // For taking turns, the slots of a key head's bundles are numbered one bundle after another.
  // Returns the number of a bundle's first slot.
  int64_t slot_offset_of(int64_t bundle) const { return bundle % bundles_per_kv_head_ * bundles_.slots; }

  // Returns the slots, so numbered, to whose dQ a task may add.
  Range claimed_slots(const Task& task) const {
    if (task.work.rows.empty()) return {};
    const Range slots = bundles_.slots_of(task.work.rows);
    const int64_t last_bundle = bundles_of(task.kv_head).end - 1;
    return {slots.begin, slot_offset_of(last_bundle) + slots.end};
  }

  // ---- Computing ----

  // Does all the tasks of these key heads, on launch_args.threads threads.
  void compute_kv_heads(const PassArgs& launch_args, Range kv_heads, const std::vector<BlockWork>& work) {
    const std::vector<Task> tasks = list_tasks(kv_heads, work);
    Turns turns(tasks.size(), kv_heads.size(), [&](int64_t index) {
      return Claim{.kv_head = tasks[index].kv_head - kv_heads.begin, .slots = claimed_slots(tasks[index])};
    });
    parallel_for(launch_args, tasks.size(), [&] {
      return [&, block = std::make_unique<KeyBlock>(args_, grads_, terms_, state_, &grad_bias_, block_size_),
              turn = Turns::Taker(turns, launch_args.threads)](int64_t index) mutable {
        turn.start(index);
        compute_task(tasks[index], *block, turn);
      };
    });
  }

  void compute_task(const Task& task, KeyBlock& block, Turns::Taker& turn) const {
    block.start(task.kv_head / args_.kv_heads, task.kv_head % args_.kv_heads, task.keys);
    const Range bundles = bundles_of(task.kv_head);
    for (int64_t bundle = bundles.end - 1; bundle >= bundles.begin; --bundle) backward_bundle(bundle, block, turn);
    turn.release_all();
    block.finish();
  }

  // Takes the block through the slots of one bundle that may see it, a tile at a time, from the last slot down.
  void backward_bundle(int64_t bundle, KeyBlock& block, Turns::Taker& turn) const {
    const MaskPlane plane = bundles_.plane(bundles_.plane_index_of(bundle));
    const RowBounds bounds = block.set_runs([&](KeyList<kPanel>& list, int64_t key) { list.append(key, plane); });
    // Trims from both ends of `slots` those that can't see the block.
    const auto trim = [&](Range slots) {
      if (slots.empty()) return Range{};
      return slots.intersect(bundles_.slots_of(bounds.trim(bundles_.rows_of(slots))));
    };

    const int64_t offset = slot_offset_of(bundle);
    Range remaining = trim({0, bundles_.slots});
    while (!remaining.empty() && !args_.interrupted()) {
      const Range slots = trim(remaining.intersect({remaining.end - kQueryTile, remaining.end}));
      block.tile.slots.assign(slots, bundles_.first_head_of(bundle), bundles_.heads);
      if (block.backward_tile()) {
        turn.wait_for({offset + slots.begin, offset + slots.end});
        block.tile.add_to_grad_query(args_, state_, bundles_.batch_of(bundle));
      }
      remaining = trim({remaining.begin, slots.begin});
      turn.release_from(offset + (remaining.empty() ? 0 : remaining.end));
    }
  }

  const PassArgs& args_;
  const GradArgs& grads_;
  const ScoreTerms* terms_;
  const HeadBundles bundles_;
  const int64_t kv_head_count_;
  const int64_t bundles_per_kv_head_;
  const int64_t block_size_;
  const QueryState state_;
  BiasGradient grad_bias_;
};

}  // namespace flashmask
