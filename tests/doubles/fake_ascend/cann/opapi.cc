// The entry points of libopapi.so, with the parameters of CANN's headers. Each release is built with its own groups:
// WITH_GENERAL (dropout and moving rows), WITH_8_0 (the four attention calls and their V2 forms) and WITH_NEWER (V4,
// and NSA).
#include "operators.h"

using namespace fake;
using T = const aclTensor*;
using A = const aclIntArray*;

// Defines both phases of an operator, from its name, its parameters and the statement that describes the call.
#define UNPACK(...) __VA_ARGS__
#define OPERATOR(name, parameters, ...)                                                                       \
  extern "C" int aclnn##name##GetWorkspaceSize(UNPACK parameters, uint64_t* size, aclOpExecutor** executor) { \
    return prepare(#name, size, executor, [&](aclOpExecutor& call) { __VA_ARGS__; });                         \
  }                                                                                                           \
  extern "C" int aclnn##name(void* workspace, uint64_t size, aclOpExecutor* executor, void* stream) {         \
    return launch(#name, workspace, size, executor, stream);                                                  \
  }

#ifdef WITH_NEWER
constexpr bool kCann80 = false;
#else
constexpr bool kCann80 = true;
#endif

// Runs of parameters that the attention calls share.
#define FORWARD_INPUTS T query, T key, T value, T pse, T dropMask, T paddingMask, T attenMask, A prefix
#define BACKWARD_INPUTS                                                                                           \
  T query, T key, T value, T dy, T pse, T dropMask, T paddingMask, T attenMask, T max, T sum, T softmaxIn, T out, \
      A prefix
#define LENGTHS A actualSeqQLen, A actualSeqKvLen
#define STARTS A qStartIdx, A kvStartIdx
#define ATTRIBUTES                                                                                     \
  double scale, double keepProb, int64_t preTokens, int64_t nextTokens, int64_t headNum, char *layout, \
      int64_t innerPrecise, int64_t sparseMode
#define FORWARD_OUTPUTS T max, T sum, T softmaxOut, T out
#define BACKWARD_OUTPUTS T dq, T dk, T dv, T dpse

#define SHARED_ARGUMENTS(qLen, kvLen, qStart, kvStart, pseType, statistics)                                  \
  prefix, qLen, kvLen, qStart, kvStart, scale, keepProb, preTokens, nextTokens, headNum, layout, innerPrecise, \
      sparseMode, pseType, statistics
#define FORWARD(varlen, ...)                                                                                     \
  describe_attention(call, {false, varlen, kCann80, {query, key, value, out, max, sum}, pse, dropMask, paddingMask, \
                            attenMask, softmaxOut, nullptr, SHARED_ARGUMENTS(__VA_ARGS__)})
#define BACKWARD(varlen, ...)                                                                                \
  describe_attention(call, {true, varlen, kCann80, {query, key, value, out, max, sum, dy, dq, dk, dv}, pse, \
                            dropMask, paddingMask, attenMask, softmaxIn, dpse, SHARED_ARGUMENTS(__VA_ARGS__)})

#ifdef WITH_GENERAL
OPERATOR(DropoutGenMask, (A shape, double prob, int64_t seed, int64_t offset, aclTensor* out),
         describe_dropout(call, shape, prob, seed, offset, out))

OPERATOR(InplaceCopy, (T selfRef, T src), describe_copy(call, selfRef, src))

OPERATOR(GatherV2, (T self, int64_t dim, T index, T out), describe_gather(call, self, dim, index, out))

OPERATOR(InplaceIndexCopy, (T selfRef, int64_t dim, T index, T source),
         describe_index_copy(call, selfRef, dim, index, source))

OPERATOR(IndexAdd, (T self, int64_t dim, T index, T source, const aclScalar* alpha, T out),
         describe_index_add(call, self, dim, index, source, alpha, out))

OPERATOR(Lerp, (T self, T end, T weight, T out), describe_lerp(call, self, end, weight, out))
#endif

#ifdef WITH_8_0
OPERATOR(FlashAttentionScore, (FORWARD_INPUTS, ATTRIBUTES, FORWARD_OUTPUTS),
         FORWARD(false, nullptr, nullptr, nullptr, nullptr, kBiasBeforeScale, ""))

OPERATOR(FlashAttentionVarLenScore, (FORWARD_INPUTS, LENGTHS, ATTRIBUTES, FORWARD_OUTPUTS),
         FORWARD(true, actualSeqQLen, actualSeqKvLen, nullptr, nullptr, kBiasBeforeScale, ""))

OPERATOR(FlashAttentionScoreGrad, (BACKWARD_INPUTS, ATTRIBUTES, BACKWARD_OUTPUTS),
         BACKWARD(false, nullptr, nullptr, nullptr, nullptr, kBiasBeforeScale, ""))

OPERATOR(FlashAttentionUnpaddingScoreGrad, (BACKWARD_INPUTS, LENGTHS, ATTRIBUTES, BACKWARD_OUTPUTS),
         BACKWARD(true, actualSeqQLen, actualSeqKvLen, nullptr, nullptr, kBiasBeforeScale, ""))

OPERATOR(FlashAttentionScoreV2, (FORWARD_INPUTS, STARTS, ATTRIBUTES, int64_t pseType, FORWARD_OUTPUTS),
         FORWARD(false, nullptr, nullptr, qStartIdx, kvStartIdx, pseType, ""))

OPERATOR(FlashAttentionVarLenScoreV2, (FORWARD_INPUTS, LENGTHS, STARTS, ATTRIBUTES, int64_t pseType, FORWARD_OUTPUTS),
         FORWARD(true, actualSeqQLen, actualSeqKvLen, qStartIdx, kvStartIdx, pseType, ""))

OPERATOR(FlashAttentionScoreGradV2, (BACKWARD_INPUTS, STARTS, ATTRIBUTES, int64_t pseType, BACKWARD_OUTPUTS),
         BACKWARD(false, nullptr, nullptr, qStartIdx, kvStartIdx, pseType, ""))

OPERATOR(FlashAttentionUnpaddingScoreGradV2,
         (BACKWARD_INPUTS, LENGTHS, STARTS, ATTRIBUTES, int64_t pseType, BACKWARD_OUTPUTS),
         BACKWARD(true, actualSeqQLen, actualSeqKvLen, qStartIdx, kvStartIdx, pseType, ""))
#endif

#ifdef WITH_NEWER
OPERATOR(FlashAttentionVarLenScoreV4, (FORWARD_INPUTS, LENGTHS, ATTRIBUTES, char* softmaxOutLayout, FORWARD_OUTPUTS),
         FORWARD(true, actualSeqQLen, actualSeqKvLen, nullptr, nullptr, kBiasBeforeScale, softmaxOutLayout))

OPERATOR(FlashAttentionUnpaddingScoreGradV4,
         (BACKWARD_INPUTS, LENGTHS, ATTRIBUTES, BACKWARD_OUTPUTS, char* softmaxInLayout),
         BACKWARD(true, actualSeqQLen, actualSeqKvLen, nullptr, nullptr, kBiasBeforeScale, softmaxInLayout))

OPERATOR(NsaSelectedAttention,
         (T query, T key, T value, T topkIndices, T attenMask, LENGTHS, double scale, int64_t headNum, char* layout,
          int64_t sparseMode, int64_t blockSize, int64_t blockCount, T max, T sum, T out),
         describe_nsa(call, {false,
                             {query, key, value, out, max, sum},
                             topkIndices,
                             attenMask,
                             actualSeqQLen,
                             actualSeqKvLen,
                             scale,
                             headNum,
                             layout,
                             sparseMode,
                             blockSize,
                             blockCount}))

OPERATOR(NsaSelectedAttentionGrad,
         (T query, T key, T value, T out, T dy, T max, T sum, T topkIndices, LENGTHS, T attenMask, double scale,
          int64_t blockSize, int64_t blockCount, int64_t headNum, char* layout, int64_t sparseMode, T dq, T dk, T dv),
         describe_nsa(call, {true,
                             {query, key, value, out, max, sum, dy, dq, dk, dv},
                             topkIndices,
                             attenMask,
                             actualSeqQLen,
                             actualSeqKvLen,
                             scale,
                             headNum,
                             layout,
                             sparseMode,
                             blockSize,
                             blockCount}))
#endif
