// A checked call of FlashAttentionScore, its variable-length form, or the gradient of either.
#pragma once

#include "operators.h"

namespace fake {

enum class Pse { kNone, kSlopes, kEveryRow, kOneRow, kLastRows };
constexpr int64_t kLastRows = 1024;  // of a compressed ALiBi bias

struct Attention {
  AttentionArguments given;  // only its scalars outlive the first phase
  Pass::Tensors tensors;
  Tensor pse, drop, mask;
  std::vector<Sequence> sequences;
  int64_t longest_queries = 0, longest_keys = 0, pairs = 0;  // pairs counts hidden ones too, for one head
  Ints prefix;
  size_t band_sequence = 0;  // in modes 7 and 8
  int64_t alibi_shift = 0;   // kvStartIdx - qStartIdx
  Pse pse_form = Pse::kNone;
  bool statistics_by_token = false;
  bool pse_is_shared = false;  // between the sequences

  bool has_dense_mask() const {
    return mask && (given.mode == kWindowedMask || given.mode == kWholeMask || given.mode == kPrefixMask);
  }
  // The keys that the sparse mode leaves to a row. A dense mask hides more of them.
  Span window(size_t sequence, int64_t row) const;
};

void run_attention(const Attention& attention);

}  // namespace fake
