// The vector cores' stages of the backward pass's two sweeps.
//
//   weights:   P  = exp(scores - LSE)
//              dS = P * (dP - delta), times 1 - tanh^2 under a softcap
//   totals:    the cube core adds them up. At the end of the strip, they are scaled and rounded
//
// The key gradients' sweep has every matrix transposed, so there the LSE and the deltas belong to columns.
#pragma once

#include "vector_sweep.h"

namespace flashmask {

template <Sweep kSweep>
class BackwardSweep : public VectorSweep {
 public:
  AICORE BackwardSweep(const LaunchArgs& args, int32_t group, int32_t half_of_strip, VectorUnit& unit)
      : VectorSweep(args, kByKeys ? args.by_keys : args.by_queries, group, half_of_strip, unit) {}

  template <int32_t kTiles>
  AICORE void compute_weights(const Step& step) {
    const Buffer inputs = load_step_inputs(step);
    load_per_query(inputs.address + kLseOffset, statistics_of(args_, args_.lse, step.head), step);
    load_per_query(inputs.address + kDeltasOffset, statistics_of(args_, args_.deltas, step.head), step);
    for (int32_t slab = 0; slab < kTiles; ++slab) gradient_slab<kTiles>(step, inputs, slab);
    unit_.step_inputs.release(inputs);
  }

  AICORE void update_totals(const Step& step) {
    if (!step.closes_strip) return;
    for (int32_t which = 0; which < sweep_.result_count; ++which) {
      for (int32_t dims = 0; dims < dim_blocks(sweep_.results[which]); ++dims) {
        write_result(step, which, dims, unit_.load_slab(total_address(step, which, dims)));
      }
    }
  }

 private:
  static constexpr bool kByKeys = kSweep == Sweep::kKeyGradients;

  AICORE void load_per_query(uint32_t address, uint64_t floats, const Step& step) {
    if constexpr (kByKeys) {
      load_per_column(address, floats, step);
    } else {
      load_per_row(address, floats, step);
    }
  }

  // Subtracts from each pair of a slab the number that belongs to its query.
  template <int32_t kTiles>
  AICORE static void subtract_per_query(uint32_t address, uint32_t numbers, int32_t slab) {
    constexpr int32_t kRows = kCoreRows / kTiles;
    auto values = tile_at<Slab<kTiles>>(address);
    if constexpr (kByKeys) {
      auto row = tile_at<Row<kTiles * kTile>>(numbers);
      ORDERED(TCOLEXPANDSUB(values, values, row));
    } else {
      auto column = tile_at<Column<kRows>>(numbers + slab * kRows * kFloatBytes);
      ORDERED(TROWEXPANDSUB(values, values, column));
    }
  }

  // Returns a buffer with dP - delta.
  template <int32_t kTiles>
  AICORE Buffer load_centred_gradients(const Step& step, Buffer inputs, int32_t slab) {
    const Buffer gradients = load_scores(step, 1, slab);
    subtract_per_query<kTiles>(gradients.address, inputs.address + kDeltasOffset, slab);
    return gradients;
  }

  // Multiplies the gradients by 1 - tanh^2. It overwrites the tanh.
  AICORE static void differentiate_softcap(uint32_t gradients_address, uint32_t tanh_address) {
    auto gradients = tile_at<Slab<>>(gradients_address);
    auto derivative = tile_at<Slab<>>(tanh_address);
    ORDERED(TMUL(derivative, derivative, derivative));
    ORDERED(TMUL(derivative, derivative, gradients));
    ORDERED(TSUB(gradients, gradients, derivative));
  }

  // Writes one slab of dS, and for the key gradients also of P.
  template <int32_t kTiles>
  AICORE void gradient_slab(const Step& step, Buffer inputs, int32_t slab) {
    const Buffer scores = load_scores(step, 0, slab);
    const Buffer outgoing = unit_.outgoing.acquire();
    scale_and_cap(scores.address, outgoing.address);

    // dP is needed as late as possible, so that its load overlaps the work on the scores.
    Buffer gradients{};
    if (has_softcap()) {
      gradients = load_centred_gradients<kTiles>(step, inputs, slab);
      differentiate_softcap(gradients.address, outgoing.address);
    }
    add_alibi<kTiles>(scores.address, outgoing.address, step, inputs, slab);
    subtract_per_query<kTiles>(scores.address, inputs.address + kLseOffset, slab);
    auto weights = tile_at<Slab<>>(scores.address);
    ORDERED(TEXP(weights, weights));
    if (!has_softcap()) gradients = load_centred_gradients<kTiles>(step, inputs, slab);
    auto score_gradients = tile_at<Slab<>>(gradients.address);
    ORDERED(TMUL(score_gradients, score_gradients, weights));

    // The mask comes last, and so also removes whatever an LSE of -inf or a missing token has led to.
    if (step.bits != 0) {
      fill_slab(outgoing.address, 0.0f);
      replace_hidden(gradients.address, outgoing.address, inputs, slab);
      if constexpr (kByKeys) replace_hidden(scores.address, outgoing.address, inputs, slab);
    }

    const uint32_t rounded_weights = outgoing.address + kSlab * kHalfBytes;
    if constexpr (kByKeys) round_slab(rounded_weights, scores.address);
    unit_.incoming.release(scores);
    round_slab(outgoing.address, gradients.address);
    unit_.incoming.release(gradients);

    unit_.outgoing.publish(outgoing);
    store_block<Half, 1, kSlab>(weights_block(step, 0, slab), outgoing.address);
    if constexpr (kByKeys) store_block<Half, 1, kSlab>(weights_block(step, 1, slab), rounded_weights);
    unit_.outgoing.release(outgoing);
  }
};

}  // namespace flashmask
