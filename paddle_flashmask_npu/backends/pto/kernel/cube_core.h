// The cube core's two stages of a step: the scores, and the products of the weights. They serve every sweep.
#pragma once

#include "cube_unit.h"
#include "schedule.h"

namespace flashmask {

class CubeSweep {
 public:
  AICORE CubeSweep(const LaunchArgs& args, const SweepArgs& sweep, int32_t group, CubeUnit& unit)
      : sweep_(sweep), group_(group), is_forward_(args.stage == kForwardStage), workspace_(args, group), unit_(unit) {}

  AICORE void run() {
    StepReader leading(sweep_.schedule, group_);
    StepReader lagging(sweep_.schedule, group_);
    for (int32_t turn = 0; turn < leading.count() + kLag; ++turn) {
      if (turn < leading.count()) {
        compute_scores(leading.next());
        send_signal<PIPE_FIX>(kScoresReady);
      }
      if (turn >= kLag) {
        await_signal(kWeightsReady);
        compute_products(lagging.next());
        send_signal<PIPE_FIX>(kProductsReady);
      }
    }
  }

 private:
  AICORE void load_own_blocks(const Step& step) {
    unit_.acquire_own();
    for (int32_t which = 0; which < sweep_.score_count; ++which) {
      const TokenTensor& own = sweep_.own[which];
      for (int32_t dims = 0; dims < dim_blocks(own); ++dims) {
        unit_.load_own(which * kDimBlocks + dims, token_block(own, step.head, step.first_own_token, kTile, dims));
      }
    }
  }

  // Writes own[i] other[i]^T, with the step's tiles side by side.
  AICORE void compute_scores(const Step& step) {
    if (step.opens_strip) load_own_blocks(step);
    for (int32_t which = 0; which < sweep_.score_count; ++which) {
      const TokenTensor& other = sweep_.other[which];
      for (int32_t tile = 0; tile < step.tiles; ++tile) {
        unit_.begin_sum();
        for (int32_t dims = 0; dims < dim_blocks(other); ++dims) {
          const Block tokens = token_block(other, step.head, step.first_other_tokens[tile], kTile, dims);
          unit_.add_scores(which * kDimBlocks + dims, tokens);
        }
        unit_.store_sum(tile_of(workspace_.scores(step.slot, which), kFloatBytes, step, tile));
      }
    }
    if (step.closes_strip) unit_.release_own();
  }

  // Computes weights[i] summed[i] over all of the step's tiles.
  AICORE void compute_products(const Step& step) {
    for (int32_t which = 0; which < sweep_.result_count; ++which) {
      const TokenTensor& summed = sweep_.summed[which];
      for (int32_t dims = 0; dims < dim_blocks(summed); ++dims) {
        unit_.begin_sum();
        for (int32_t tile = 0; tile < step.tiles; ++tile) {
          const Block weights = tile_of(workspace_.weights(step.slot, which), kHalfBytes, step, tile);
          unit_.add_product(weights, token_block(summed, step.head, step.first_other_tokens[tile], kTile, dims));
        }
        store_product(step, which, dims);
      }
    }
  }

  // A strip's first product starts its total. Forward, the vector cores add the others, as they must rescale first.
  AICORE void store_product(const Step& step, int32_t which, int32_t dims) {
    const Block total{workspace_.total(step.strip_slot, which, dims), kTile, kTile, kTile};
    if (step.opens_strip) {
      unit_.store_sum(total);
    } else if (is_forward_) {
      unit_.store_sum(Block{workspace_.product(step.slot, dims), kTile, kTile, kTile});
    } else {
      unit_.accumulate_sum(total);
    }
  }

  // Returns one tile of a step's scores or weights.
  AICORE static Block tile_of(uint64_t address, int32_t element_bytes, const Step& step, int32_t tile) {
    return Block{address + tile * kTile * element_bytes, kTile, kTile, step.tiles * kTile};
  }

  const SweepArgs& sweep_;
  int32_t group_;
  bool is_forward_;
  Workspace workspace_;
  CubeUnit& unit_;
};

AICORE inline void run_cube_core(const LaunchArgs& args, int32_t group) {
  if (args.stage == kDeltaStage) return;
  CubeUnit unit(args.zeros);
  unit.open();
  if (args.stage == kBackwardStage) CubeSweep(args, args.by_keys, group, unit).run();
  CubeSweep(args, args.by_queries, group, unit).run();
  unit.close();
}

}  // namespace flashmask
