// What the host passes to a launch. structs.py mirrors these records, field by field.
//
// A launch runs one or two *sweeps*. A sweep gives each group of cores some *strips* of 128 tokens, which are the
// strip's *own* tokens, and visits the live tiles of *other* tokens, a *step* of 1, 2 or 4 tiles at a time:
//
//   sweep            own       other     scores           weights   summed    results
//   forward          Q         K         S                P         V         O
//   query gradient   Q, dO     K, V      S, dP            dS        K         dQ
//   key gradients    K, V      Q, dO     S^T, dP^T        dS, P     Q, dO     dK, dV
//
//   scores[i] = own[i] other[i]^T      on the cube core
//   weights   = f(scores)              on the vector cores
//   results[i] += weights[i] summed[i] on the cube core
//
// One group computes all of a strip's results, in a fixed order. So the same call gives the same bits every time.
#pragma once

#include <cstdint>

namespace flashmask {

enum class Sweep { kForward, kQueryGradient, kKeyGradients };

// What one launch does. The backward pass needs the deltas first.
enum Stage : int32_t { kForwardStage, kDeltaStage, kBackwardStage };

enum Alibi : int32_t { kNoAlibi, kLinearAlibi, kSqrtAlibi };

// A contiguous [batch, length, heads, dim] tensor.
struct TokenTensor {
  uint64_t address;
  int32_t length;
  int32_t heads;
  int32_t dim;
  int32_t element_bytes;
  int32_t query_heads_per_head;
  float result_scale;  // For a result: the factor on its sums.
};

struct SweepArgs {
  TokenTensor own[2];
  TokenTensor other[2];
  TokenTensor summed[2];
  TokenTensor results[2];
  uint64_t schedule;         // See schedule.h.
  uint64_t own_positions;    // float32 [own length]. ALiBi's distance is the difference of two positions.
  uint64_t other_positions;  // float32 [other length]
  int32_t score_count;       // How many of own and other are used.
  int32_t result_count;      // How many of summed and results are used.
};

struct LaunchArgs {
  SweepArgs by_queries;  // The forward sweep, or that of the query gradient.
  SweepArgs by_keys;     // The sweep of the key gradients.
  TokenTensor out;       // The forward pass's output, for the deltas.
  uint64_t lse;          // float32 [batch, heads, queries]
  uint64_t deltas;       // float32 [batch, heads, queries]: each row's dO . O
  uint64_t slopes;       // float32 [batch or 1, heads]
  uint64_t zeros;        // One tile of zeros: 32 KiB.
  uint64_t workspace;    // See workspace.h.
  int32_t stage;
  int32_t groups;
  int32_t batch;
  int32_t heads;
  int32_t queries;
  int32_t alibi;
  int32_t slopes_per_batch;  // 0 if all batch rows share their slopes, or else the number of heads.
  float scale;
  float softcap;  // 0 for none.
  float scale_over_softcap;
};

}  // namespace flashmask
