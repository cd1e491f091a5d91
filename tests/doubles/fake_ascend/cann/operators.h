// The operators, as libopapi.so's entry points hand them over. Each `describe` checks a call and fills in its executor.
#pragma once

#include "executor.h"
#include "softmax.h"

namespace fake {

enum SparseMode {
  kWindowedMask,
  kWholeMask,
  kTopLeftCausal,
  kBottomRightCausal,
  kBand,
  kPrefixMask,
  kPrefix,
  kLastIsBand,
  kFirstIsBand
};
enum PseType { kBiasAfterScale, kBiasBeforeScale, kAlibi, kRootAlibi };

// The handles that the dense and the NSA operators have in common. A forward call leaves the last four null.
struct Handles {
  const aclTensor *query, *key, *value, *out, *max, *sum;
  const aclTensor *dy = nullptr, *dq = nullptr, *dk = nullptr, *dv = nullptr;
};

struct AttentionArguments {
  bool backward, varlen, cann_8_0;
  Handles handles;
  const aclTensor *pse, *drop, *padding, *mask, *softmax, *dpse;
  const aclIntArray *prefix, *query_ends, *key_ends, *query_start, *key_start;
  double scale, keep;
  int64_t before, after, heads;  // preTokens, nextTokens, headNum
  const char* layout;
  int64_t inner_precise, mode, pse_type;
  const char* statistics_layout;  // of the V4 calls, and otherwise ""
};

struct NsaArguments {
  bool backward;
  Handles handles;
  const aclTensor *topk, *mask;
  const aclIntArray *query_ends, *key_ends;
  double scale;
  int64_t heads;
  const char* layout;
  int64_t mode, block_size, block_count;
};

void describe_attention(aclOpExecutor& call, const AttentionArguments& arguments);
void describe_nsa(aclOpExecutor& call, const NsaArguments& arguments);
void describe_dropout(aclOpExecutor& call, const aclIntArray* shape, double probability, int64_t seed, int64_t offset,
                      const aclTensor* out);
void describe_copy(aclOpExecutor& call, const aclTensor* target, const aclTensor* source);
void describe_gather(aclOpExecutor& call, const aclTensor* self, int64_t axis, const aclTensor* index,
                     const aclTensor* out);
void describe_index_copy(aclOpExecutor& call, const aclTensor* self, int64_t axis, const aclTensor* index,
                         const aclTensor* source);
void describe_index_add(aclOpExecutor& call, const aclTensor* self, int64_t axis, const aclTensor* index,
                        const aclTensor* source, const aclScalar* alpha, const aclTensor* out);
void describe_lerp(aclOpExecutor& call, const aclTensor* self, const aclTensor* end, const aclTensor* weight,
                   const aclTensor* out);

// Checks the tensors against each other, and views the eight big ones as [batch, tokens, heads, dim].
Pass::Tensors checked_tensors(aclOpExecutor& call, const Handles& handles, bool backward, const char* layout,
                              int64_t heads);
Pass::Sizes sizes_of(const Pass::Tensors& tensors);

}  // namespace fake
