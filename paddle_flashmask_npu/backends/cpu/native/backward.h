// The backward pass under a FlashMask. A task is a block of one head's keys: it owns their gradients, and takes
// turns with the head's other tasks to add to the query's.
#pragma once

#include "backward_tiles.h"

namespace flashmask {

class Backward {
 public:
  Backward(const Call& call, const Gradients& grads, const Mask& mask, const Terms* terms)
      : call_(call),
        grads_(grads),
        terms_(terms),
        teams_(call, mask),
        chains_(call.batch * call.kv_heads),
        teams_per_chain_(teams_.count / chains_),
        block_(choose_block(mask)),
        state_(call, grads),
        grad_bias_(call, terms) {}

  void run() {
    const std::vector<Summary> summaries = summarise_blocks();
    // Tasks that share cells of a broadcast bias must not run together.
    const int64_t* const strides = terms_ && terms_->grad_bias ? terms_->bias_strides : nullptr;
    const bool chains_collide = strides && ((!strides[0] && call_.batch > 1) || (!strides[1] && call_.kv_heads > 1));
    Call team = call_;
    if (strides && !strides[3]) team.threads = 1;
    const int64_t step = chains_collide ? 1 : chains_;
    for (int64_t first = 0; first < chains_; first += step)
      run_tasks(team, {first, first + step}, heaviest_first({first, first + step}, summaries));
    state_.finish();
    grad_bias_.finish();
  }

 private:
  struct Summary {
    int64_t pairs = 0;
    Range rows;
  };
  struct Task {
    int64_t chain;  // A batch row and key head.
    Range keys;
    Summary summary;
  };

  // As in the forward pass, but without regard to the thread count, because this size does shape the sums.
  int64_t choose_block(const Mask& mask) const {
    constexpr int64_t kEnoughTasks = 64, kSmallest = 96;
    const int64_t rows_per_key = mask.visible_pairs / (teams_.planes() * call_.keys);
    const int64_t cached = largest_block(call_);
    const int64_t wanted = std::min({cached, chains_ * call_.keys / kEnoughTasks, 2 * rows_per_key});
    return round_up(std::min(call_.keys, std::max(wanted, kSmallest)), kPanel);
  }

  int64_t blocks() const { return ceil_div(call_.keys, block_); }
  Range keys_of(int64_t block) const { return {block * block_, std::min((block + 1) * block_, call_.keys)}; }

  // [planes, blocks]
  std::vector<Summary> summarise_blocks() const {
    std::vector<Summary> summaries(teams_.planes() * blocks());
    for (int64_t n = 0; n < int64_t(summaries.size()); ++n) {
      const Plane plane = teams_.plane(n / blocks());
      const Range keys = keys_of(n % blocks());
      summaries[n].rows = Reach(plane, keys).within({0, call_.queries});
      for (int run = 0; run < plane.runs; ++run) {
        for (int64_t key = keys.first; key < keys.last; ++key) summaries[n].pairs += plane.run(run, key).size();
      }
    }
    return summaries;
  }

  // Equal tasks of different chains end up side by side, so that threads seldom wait for their turn.
  std::vector<Task> heaviest_first(Range chains, const std::vector<Summary>& summaries) const {
    std::vector<Task> tasks;
    tasks.reserve(chains.size() * blocks());
    for (int64_t block = 0; block < blocks(); ++block) {
      for (int64_t chain = chains.first; chain < chains.last; ++chain) {
        Summary total;
        for (int64_t team = chain * teams_per_chain_; team < (chain + 1) * teams_per_chain_; ++team) {
          const Summary& own = summaries[teams_.plane_of(team) * blocks() + block];
          total = {total.pairs + own.pairs, total.rows.hull(own.rows)};
        }
        tasks.push_back({chain, keys_of(block), total});
      }
    }
    std::stable_sort(tasks.begin(), tasks.end(),
                     [](const Task& a, const Task& b) { return a.summary.pairs > b.summary.pairs; });
    return tasks;
  }

  // A position in a chain counts the slots of its teams, one team after another.
  void run_tasks(const Call& team, Range chains, const std::vector<Task>& tasks) {
    Turns turns(tasks.size(), chains.size(), [&](int64_t number) {
      const auto& [chain, keys, summary] = tasks[number];
      const int64_t last = (teams_per_chain_ - 1) * teams_.slots + summary.rows.last * teams_.size;
      return summary.rows.empty() ? Turns::Span{chain - chains.first, 0, 0}
                                  : Turns::Span{chain - chains.first, summary.rows.first * teams_.size, last};
    });
    share_tasks(team, tasks.size(), [&] {
      return [&, block = std::make_unique<KeyBlock>(call_, grads_, terms_, state_, &grad_bias_, block_),
              turn = Turns::Taker(turns, team.threads)](int64_t number) mutable {
        const Task& task = tasks[number];
        turn.start(number);
        block->start(task.chain / call_.kv_heads, task.chain % call_.kv_heads, task.keys);
        for (int64_t member = teams_per_chain_ - 1; member >= 0; --member) {
          meet_team(task.chain * teams_per_chain_ + member, member * teams_.slots, *block, turn);
        }
        turn.done_from(0);
        block->finish();
      };
    });
  }

  void meet_team(int64_t team, int64_t origin, KeyBlock& block, Turns::Taker& turn) const {
    const Plane plane = teams_.plane(teams_.plane_of(team));
    const Reach reach = block.set_runs(int(plane.runs), [&](auto& list, int64_t key) { plane.append_to(list, key); });
    const auto reached = [&](Range slots) {
      const Range rows = slots.empty() ? slots : reach.within(teams_.rows_of(slots));
      return slots.within({rows.first * teams_.size, rows.last * teams_.size});
    };
    for (Range left = reached({0, teams_.slots}); !left.empty() && !call_.interrupted();) {
      const Range slots = reached(left.within({left.last - kQueryTile, left.last}));
      block.tile.slots.number(slots, teams_.first_head(team), teams_.size);
      if (block.meet_tile()) {
        turn.wait_for(origin + slots.first, origin + slots.last);
        block.tile.add_gradient(call_, state_, teams_.batch(team));
      }
      left = reached({left.first, slots.first});
      turn.done_from(origin + (left.empty() ? 0 : left.last));
    }
  }

  const Call& call_;
  const Gradients& grads_;
  const Terms* terms_;
  const Teams teams_;
  const int64_t chains_, teams_per_chain_, block_;
  const QueryState state_;
  BiasGradient grad_bias_;
};

}  // namespace flashmask
