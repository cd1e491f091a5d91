// The vector cores' stages of the forward pass: the online softmax, with one rescaling for all of a step's tiles.
//
//   weights:   row_max = max(previous row_max, the step's scores)
//              P       = exp(scores - row_max)
//              rescale = exp(previous row_max - row_max)
//              row_sum = rescale * previous row_sum + sum(P)
//   totals:    total   = rescale * total + P V
//              at the end of the strip: O = total / row_sum, and LSE = row_max + log(row_sum)
//
// The totals are kLag steps behind, so each slot has its own copy of the three statistics.
#pragma once

#include "vector_sweep.h"

namespace flashmask {

class ForwardSweep : public VectorSweep {
 public:
  AICORE ForwardSweep(const LaunchArgs& args, int32_t group, int32_t half_of_strip, VectorUnit& unit)
      : VectorSweep(args, args.by_queries, group, half_of_strip, unit) {}

  template <int32_t kTiles>
  AICORE void compute_weights(const Step& step) {
    const Buffer inputs = load_step_inputs(step);
    for (int32_t slab = 0; slab < kTiles; ++slab) softmax_slab<kTiles>(step, inputs, slab);
    unit_.step_inputs.release(inputs);
    if (!step.opens_strip) carry_row_sums(step);
  }

  AICORE void update_totals(const Step& step) {
    if (step.opens_strip && !step.closes_strip) return;  // The cube core has started the total.
    if (step.closes_strip) finish_statistics(step);
    const int32_t turn = unit_.totals.acquire();
    for (int32_t dims = 0; dims < dim_blocks(sweep_.results[0]); ++dims) {
      const Buffer total = unit_.load_slab(total_address(step, 0, dims));
      if (step.closes_strip) {
        if (!step.opens_strip) add_product(total.address, step, dims, total);
        multiply_rows(total.address, kRowScratch);
        write_result(step, 0, dims, total);
      } else {
        const Buffer outgoing = unit_.outgoing.acquire();
        add_product(outgoing.address, step, dims, total);
        unit_.incoming.release(total);
        unit_.store_outgoing<float, 1, kSlab>(flat_block(total_address(step, 0, dims), kSlab), outgoing);
      }
    }
    unit_.totals.release(turn);
  }

 private:
  // A row that has seen nothing has this maximum, and hidden scores lie far below it. So their weights are 0.
  static constexpr float kLowestMax = -1e38f;
  static constexpr float kHiddenScore = -2e38f;

  AICORE static uint32_t current(uint32_t statistic, const Step& step) { return statistic + step.slot * kPerRowBytes; }

  AICORE static uint32_t previous(uint32_t statistic, const Step& step) {
    return statistic + (step.slot + kSlots - 1) % kSlots * kPerRowBytes;
  }

  // Writes one slab's weights, and gives its rows their new maximum and the sum of those weights.
  template <int32_t kTiles>
  AICORE void softmax_slab(const Step& step, Buffer inputs, int32_t slab) {
    constexpr int32_t kRows = kCoreRows / kTiles;
    const uint32_t row_offset = slab * kRows * kFloatBytes;
    const Buffer incoming = load_scores(step, 0, slab);
    const Buffer outgoing = unit_.outgoing.acquire();
    scale_and_cap(incoming.address, outgoing.address);
    add_alibi<kTiles>(incoming.address, outgoing.address, step, inputs, slab);
    if (step.bits != 0) {
      fill_slab(outgoing.address, kHiddenScore);
      replace_hidden(incoming.address, outgoing.address, inputs, slab);
    }

    auto scores = tile_at<Slab<kTiles>>(incoming.address);
    auto scratch = tile_at<Slab<kTiles>>(outgoing.address);
    auto max_column = tile_at<Column<kRows>>(current(kRowMaxes, step) + row_offset);
    auto row_max = tile_at<Row<kRows>>(current(kRowMaxes, step) + row_offset);
    auto previous_max = tile_at<Row<kRows>>(previous(kRowMaxes, step) + row_offset);
    auto sum_column = tile_at<Column<kRows>>(current(kRowSums, step) + row_offset);
    ORDERED(TROWMAX(max_column, scores, scratch));
    if (step.opens_strip) {
      ORDERED(TMAXS(row_max, row_max, kLowestMax));
    } else {
      ORDERED(TMAX(row_max, row_max, previous_max));
    }
    ORDERED(TROWEXPANDSUB(scores, scores, max_column));
    ORDERED(TEXP(scores, scores));
    ORDERED(TROWSUM(sum_column, scores, scratch));

    round_slab(outgoing.address, incoming.address);
    unit_.incoming.release(incoming);
    unit_.store_outgoing<Half, 1, kSlab>(weights_block(step, 0, slab), outgoing);
  }

  // Finds the step's rescale, and adds the earlier steps' sums to its own.
  AICORE static void carry_row_sums(const Step& step) {
    auto row_max = tile_at<Row<kCoreRows>>(current(kRowMaxes, step));
    auto previous_max = tile_at<Row<kCoreRows>>(previous(kRowMaxes, step));
    auto row_sum = tile_at<Row<kCoreRows>>(current(kRowSums, step));
    auto previous_sum = tile_at<Row<kCoreRows>>(previous(kRowSums, step));
    auto rescale = tile_at<Row<kCoreRows>>(current(kRescales, step));
    auto carried = tile_at<Row<kCoreRows>>(kRowScratch);
    ORDERED(TSUB(rescale, previous_max, row_max));
    ORDERED(TEXP(rescale, rescale));
    ORDERED(TMUL(carried, previous_sum, rescale));
    ORDERED(TADD(row_sum, row_sum, carried));
  }

  AICORE static void multiply_rows(uint32_t address, uint32_t factors) {
    auto slab = tile_at<Slab<>>(address);
    auto column = tile_at<Column<kCoreRows>>(factors);
    ORDERED(TROWEXPANDMUL(slab, slab, column));
  }

  // Puts rescale * total + P V at `destination`.
  AICORE void add_product(uint32_t destination, const Step& step, int32_t dims, Buffer total) {
    multiply_rows(total.address, current(kRescales, step));
    const Buffer product = unit_.load_slab(slab_address(workspace_.product(step.slot, dims), kFloatBytes, 1, 0));
    auto sum = tile_at<Slab<>>(destination);
    auto earlier = tile_at<Slab<>>(total.address);
    auto latest = tile_at<Slab<>>(product.address);
    ORDERED(TADD(sum, earlier, latest));
    unit_.incoming.release(product);
  }

  // Writes the strip's LSE, and leaves 1 / row_sum in kRowScratch. A row that saw nothing has a sum of 0, and so an
  // LSE of -inf. Any other row's sum is at least 1.
  AICORE void finish_statistics(const Step& step) {
    const Buffer outgoing = unit_.outgoing.acquire();
    auto lse = tile_at<Row<kCoreRows>>(outgoing.address);
    auto row_max = tile_at<Row<kCoreRows>>(current(kRowMaxes, step));
    auto row_sum = tile_at<Row<kCoreRows>>(current(kRowSums, step));
    auto reciprocal = tile_at<Row<kCoreRows>>(kRowScratch);
    ORDERED(TLOG(lse, row_sum));
    ORDERED(TADD(lse, lse, row_max));
    const uint64_t lse_of_head = statistics_of(args_, args_.lse, step.head);
    const Block lse_block = float_block(lse_of_head, args_.queries, first_row(step), kCoreRows);
    unit_.store_outgoing<float, 1, kCoreRows>(lse_block, outgoing);

    ORDERED(TMAXS(row_sum, row_sum, 0.5f));
    ORDERED(TEXPANDS(reciprocal, 1.0f));
    ORDERED(TDIV(reciprocal, reciprocal, row_sum));
  }
};

}  // namespace flashmask
