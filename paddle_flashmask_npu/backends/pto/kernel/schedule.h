// Reading a group's steps from the int32 table that schedule.py builds. Offsets in it count words from its start.
//
//   groups   [groups][2]    the offset of the group's first task, and the number of steps in all of its tasks
//   tasks    [tasks][8]     one strip under one query head: see TaskField
//   steps    [steps][8]     see StepField. All heads with the same mask share them
//   bits                    for each masked step, [kTile own tokens][tiles * kTile bits], where 1 is visible
#pragma once

#include "workspace.h"

namespace flashmask {

constexpr int32_t kWordBytes = 4;
constexpr int32_t kRecordWords = 8;

// The key gradients of grouped heads are summed over several tasks in a row. Only the first opens the strip, and only
// the last closes it.
enum TaskField : int32_t { kBatch, kHead, kFirstOwnToken, kFirstStep, kStepCount, kOpensStrip, kClosesStrip };

// kBits is 0 if the step's tiles are wholly visible. Each tile's first token follows from kFirstOtherTokens on.
enum StepField : int32_t { kTileCount, kBits, kFirstOtherTokens };

struct Step {
  Head head;
  int32_t first_own_token;
  int32_t tiles;
  int32_t first_other_tokens[kStepTiles];
  uint64_t bits;  // An address, or 0.
  bool opens_strip;
  bool closes_strip;
  int32_t slot;
  int32_t strip_slot;
};

// Gives one group's steps in order. Each stage of the pipeline has a reader of its own.
class StepReader {
 public:
  AICORE StepReader(uint64_t schedule, int32_t group) : schedule_(schedule) {
    task_ = word(2 * group);
    count_ = word(2 * group + 1);
  }

  AICORE int32_t count() const { return count_; }

  AICORE Step next() {
    const int32_t record = word(task_ + kFirstStep) + step_in_task_ * kRecordWords;
    const int32_t bits = word(record + kBits);
    const bool ends_task = step_in_task_ + 1 == word(task_ + kStepCount);

    Step step;
    step.head = Head{word(task_ + kBatch), word(task_ + kHead)};
    step.first_own_token = word(task_ + kFirstOwnToken);
    step.tiles = word(record + kTileCount);
    for (int32_t tile = 0; tile < kStepTiles; ++tile) {
      step.first_other_tokens[tile] = word(record + kFirstOtherTokens + tile);
    }
    step.bits = bits == 0 ? 0 : schedule_ + static_cast<uint64_t>(bits) * kWordBytes;
    step.opens_strip = step_in_task_ == 0 && word(task_ + kOpensStrip) != 0;
    step.closes_strip = ends_task && word(task_ + kClosesStrip) != 0;
    step.slot = slot_;
    step.strip_slot = strip_slot_;

    slot_ = (slot_ + 1) % kSlots;
    if (step.closes_strip) strip_slot_ = (strip_slot_ + 1) % kSlots;
    step_in_task_ = ends_task ? 0 : step_in_task_ + 1;
    if (ends_task) task_ += kRecordWords;
    return step;
  }

 private:
  AICORE int32_t word(int32_t offset) const { return global_pointer<int32_t>(schedule_)[offset]; }

  uint64_t schedule_;
  int32_t task_;
  int32_t count_;
  int32_t step_in_task_ = 0;
  int32_t slot_ = 0;
  int32_t strip_slot_ = 0;
};

}  // namespace flashmask
