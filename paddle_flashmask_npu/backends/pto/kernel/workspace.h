// The pipeline of a group, and the global memory through which its cores pass data. They share nothing else.
//
// A step has four stages. The cube core starts kLag steps ahead, so that neither kind of core waits for the other:
//
//   cube core      scores 0 | scores 1 | scores 2 | products 0 | scores 3 | products 1 | scores 4 | ...
//   vector cores            | weights 0 | weights 1 | weights 2 | totals 0 | weights 3 | totals 1 | ...
//
// Steps take turns over kSlots copies of each buffer. No signal says that a slot is free, as the order above implies
// it: "scores 3" reuses slot 0, and follows "products 0", which waited for the vector cores to finish "weights 0".
// The pipeline runs on from one strip to the next. Strips take turns over the slots of the totals in the same way.
#pragma once

#include "blocks.h"

namespace flashmask {

constexpr int32_t kLag = 2;
constexpr int32_t kSlots = kLag + 1;

class Workspace {
 public:
  AICORE Workspace(const LaunchArgs& args, int32_t group)
      : base_(args.workspace + static_cast<uint64_t>(group) * kGroupBytes) {}

  // float32 [kTile, tiles in the step * kTile]
  AICORE uint64_t scores(int32_t slot, int32_t which) const { return at(slot, kScores + which * kScoreBytes); }

  // The same shape, in half precision.
  AICORE uint64_t weights(int32_t slot, int32_t which) const { return at(slot, kWeights + which * kWeightBytes); }

  // float32 [kTile, kTile]: what one step adds to the forward pass's totals.
  AICORE uint64_t product(int32_t slot, int32_t dim_block) const { return at(slot, kProducts + dim_block * kSumBytes); }

  // float32 [kTile, kTile]: the sum of a strip's products so far.
  AICORE uint64_t total(int32_t strip_slot, int32_t which, int32_t dim_block) const {
    return at(strip_slot, kTotals + (which * kDimBlocks + dim_block) * kSumBytes);
  }

 private:
  static constexpr uint32_t kScoreBytes = kStepTiles * kTileElements * kFloatBytes;
  static constexpr uint32_t kWeightBytes = kStepTiles * kTileElements * kHalfBytes;
  static constexpr uint32_t kSumBytes = kTileElements * kFloatBytes;

  static constexpr uint32_t kScores = 0;
  static constexpr uint32_t kWeights = kScores + 2 * kScoreBytes;
  static constexpr uint32_t kProducts = kWeights + 2 * kWeightBytes;
  static constexpr uint32_t kTotals = kProducts + kDimBlocks * kSumBytes;
  static constexpr uint32_t kSlotBytes = kTotals + 2 * kDimBlocks * kSumBytes;
  static constexpr uint32_t kGroupBytes = kSlots * kSlotBytes;
  static_assert(kGroupBytes == 3456 * kKiB, "structs.py has this size");

  AICORE uint64_t at(int32_t slot, uint32_t offset) const { return base_ + slot * kSlotBytes + offset; }

  uint64_t base_;
};

}  // namespace flashmask
