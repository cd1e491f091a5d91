// What the vector cores' sweeps have in common: a step's small inputs, the terms of a score, and writing a result.
#pragma once

#include "schedule.h"
#include "vector_unit.h"

namespace flashmask {

class VectorSweep {
 public:
  // `half_of_strip` is 0 on one of the group's vector cores, and 1 on the other.
  AICORE VectorSweep(const LaunchArgs& args, const SweepArgs& sweep, int32_t group, int32_t half_of_strip,
                     VectorUnit& unit)
      : args_(args), sweep_(sweep), half_of_strip_(half_of_strip), workspace_(args, group), unit_(unit) {}

 protected:
  // ---- Addresses ----

  AICORE int32_t first_row(const Step& step) const { return step.first_own_token + half_of_strip_ * kCoreRows; }

  // Returns the address of one of this core's slabs, in a buffer that holds `slabs` for each core.
  AICORE uint64_t slab_address(uint64_t buffer, int32_t element_bytes, int32_t slabs, int32_t slab) const {
    return buffer + (half_of_strip_ * slabs + slab) * kSlab * element_bytes;
  }

  AICORE uint64_t total_address(const Step& step, int32_t which, int32_t dims) const {
    return slab_address(workspace_.total(step.strip_slot, which, dims), kFloatBytes, 1, 0);
  }

  // ---- Loads and stores ----

  // Fills a buffer with the step's bits and positions, to which the caller may add. It needs no publishing, as the
  // flag of the step's first slab also covers every load before it.
  AICORE Buffer load_step_inputs(const Step& step) {
    const Buffer inputs = unit_.step_inputs.acquire();
    if (step.bits != 0) {
      const int32_t bytes = step.tiles * kSlabBitBytes;
      const Block bits = flat_block(step.bits + half_of_strip_ * bytes, bytes);
      load_block<uint8_t, 1, kStepTiles * kSlabBitBytes>(inputs.address + kBitsOffset, bits);
    }
    if (args_.alibi != kNoAlibi) {
      load_per_row(inputs.address + kOwnPositionsOffset, sweep_.own_positions, step);
      load_per_column(inputs.address + kOtherPositionsOffset, sweep_.other_positions, step);
    }
    return inputs;
  }

  // Loads this core's part of `floats`, which has one for each own token.
  AICORE void load_per_row(uint32_t address, uint64_t floats, const Step& step) {
    load_block<float, 1, kCoreRows>(address, float_block(floats, sweep_.own[0].length, first_row(step), kCoreRows));
  }

  // Loads the step's part of `floats`, which has one for each other token.
  AICORE void load_per_column(uint32_t address, uint64_t floats, const Step& step) {
    for (int32_t tile = 0; tile < step.tiles; ++tile) {
      const Block block = float_block(floats, sweep_.other[0].length, step.first_other_tokens[tile], kTile);
      load_block<float, 1, kTile>(address + tile * kTile * kFloatBytes, block);
    }
  }

  AICORE Buffer load_scores(const Step& step, int32_t which, int32_t slab) {
    return unit_.load_slab(slab_address(workspace_.scores(step.slot, which), kFloatBytes, step.tiles, slab));
  }

  AICORE Block weights_block(const Step& step, int32_t which, int32_t slab) const {
    return flat_block(slab_address(workspace_.weights(step.slot, which), kHalfBytes, step.tiles, slab), kSlab);
  }

  // Writes a finished total to its result, in the result's dtype, and releases the total.
  AICORE void write_result(const Step& step, int32_t which, int32_t dims, Buffer total) {
    const TokenTensor& result = sweep_.results[which];
    const Block block = token_block(result, step.head, first_row(step), kCoreRows, dims);
    const Buffer outgoing = unit_.outgoing.acquire();
    auto sums = tile_at<Slab<>>(total.address);
    if (result.element_bytes == kFloatBytes) {
      auto scaled = tile_at<Slab<>>(outgoing.address);
      ORDERED(TMULS(scaled, sums, result.result_scale));
      unit_.store_outgoing<float, kCoreRows, kTile>(block, outgoing);
    } else {
      if (result.result_scale != 1.0f) ORDERED(TMULS(sums, sums, result.result_scale));
      round_slab(outgoing.address, total.address);
      unit_.store_outgoing<Half, kCoreRows, kTile>(block, outgoing);
    }
    unit_.incoming.release(total);
  }

  // ---- The terms of a score ----

  AICORE bool has_softcap() const { return args_.softcap != 0.0f; }

  // Turns dot products into scores, in place: scale * x, or softcap * tanh(scale * x / softcap).
  // With a softcap, it leaves the tanh in `scratch`.
  AICORE void scale_and_cap(uint32_t address, uint32_t scratch) {
    auto scores = tile_at<Slab<>>(address);
    if (!has_softcap()) {
      ORDERED(TMULS(scores, scores, args_.scale));
      return;
    }
    // tanh(y) = 1 - 2 / (exp(2 y) + 1), which still holds when the exponential overflows.
    auto bounded = tile_at<Slab<>>(scratch);
    ORDERED(TMULS(scores, scores, 2.0f * args_.scale_over_softcap));
    ORDERED(TEXP(scores, scores));
    ORDERED(TADDS(scores, scores, 1.0f));
    ORDERED(TEXPANDS(bounded, -2.0f));
    ORDERED(TDIV(bounded, bounded, scores));
    ORDERED(TADDS(bounded, bounded, 1.0f));
    ORDERED(TMULS(scores, bounded, args_.softcap));
  }

  // Subtracts the head's slope times each pair's distance, or times its root.
  template <int32_t kTiles>
  AICORE void add_alibi(uint32_t address, uint32_t scratch, const Step& step, Buffer inputs, int32_t slab) {
    if (args_.alibi == kNoAlibi) return;
    constexpr int32_t kRows = kCoreRows / kTiles;
    const int32_t slope_index = step.head.batch * args_.slopes_per_batch + step.head.number;
    const float slope = global_pointer<float>(args_.slopes)[slope_index];
    auto own = tile_at<Column<kRows>>(inputs.address + kOwnPositionsOffset + slab * kRows * kFloatBytes);
    auto other = tile_at<Row<kTiles * kTile>>(inputs.address + kOtherPositionsOffset);
    auto scores = tile_at<Slab<kTiles>>(address);
    auto distances = tile_at<Slab<kTiles>>(scratch);
    ORDERED(TCOLEXPAND(distances, other));
    ORDERED(TROWEXPANDSUB(distances, distances, own));
    ORDERED(TABS(distances, distances));
    if (args_.alibi == kSqrtAlibi) ORDERED(TSQRT(distances, distances));
    ORDERED(TMULS(distances, distances, slope));
    ORDERED(TSUB(scores, scores, distances));
  }

  // ---- The mask ----

  AICORE static void fill_slab(uint32_t address, float value) {
    auto slab = tile_at<Slab<>>(address);
    ORDERED(TEXPANDS(slab, value));
  }

  // Replaces the hidden pairs of a slab by those of `filling`, even where they hold NaN. As one long row, the slab
  // takes one instruction, however many runs its columns have.
  AICORE static void replace_hidden(uint32_t address, uint32_t filling, Buffer inputs, int32_t slab) {
    auto values = tile_at<Row<kSlab>>(address);
    auto replacements = tile_at<Row<kSlab>>(filling);
    auto visible = tile_at<Rows<uint8_t, 1, kSlabBitBytes>>(inputs.address + kBitsOffset + slab * kSlabBitBytes);
    auto scratch = tile_at<Rows<uint8_t, 1, kPerRowBytes>>(kSelectScratch);
    ORDERED(TSEL(values, visible, values, replacements, scratch));
  }

  const LaunchArgs& args_;
  const SweepArgs& sweep_;
  int32_t half_of_strip_;
  Workspace workspace_;
  VectorUnit& unit_;
};

}  // namespace flashmask
