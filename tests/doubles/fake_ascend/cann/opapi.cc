// The entry points of libopapi.so, with the parameters of CANN's headers. Each release is built with its own groups:
// WITH_DROPOUT, WITH_V1 (the four first attention calls) and WITH_NEWER (their V2 forms, and NSA).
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

// Runs of parameters that the eight attention calls share.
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

#define FORWARD(varlen, qLen, kvLen, qStart, kvStart, pseType)                                         \
  describe_attention(call, {false,      varlen,       kCann80,     {query, key, value, out, max, sum}, \
                            pse,        dropMask,     paddingMask, attenMask,                          \
                            softmaxOut, nullptr,      prefix,      qLen,                               \
                            kvLen,      qStart,       kvStart,     scale,                              \
                            keepProb,   preTokens,    nextTokens,  headNum,                            \
                            layout,     innerPrecise, sparseMode,  pseType})
#define BACKWARD(varlen, qLen, kvLen, qStart, kvStart, pseType)                                                       \
  describe_attention(call, {true,      varlen,       kCann80,     {query, key, value, out, max, sum, dy, dq, dk, dv}, \
                            pse,       dropMask,     paddingMask, attenMask,                                          \
                            softmaxIn, dpse,         prefix,      qLen,                                               \
                            kvLen,     qStart,       kvStart,     scale,                                              \
                            keepProb,  preTokens,    nextTokens,  headNum,                                            \
                            layout,    innerPrecise, sparseMode,  pseType})

#ifdef WITH_DROPOUT
OPERATOR(DropoutGenMask, (A shape, double prob, int64_t seed, int64_t offset, aclTensor* out),
         describe_dropout(call, shape, prob, seed, offset, out))
#endif

#ifdef WITH_V1
OPERATOR(FlashAttentionScore, (FORWARD_INPUTS, ATTRIBUTES, FORWARD_OUTPUTS),
         FORWARD(false, nullptr, nullptr, nullptr, nullptr, kBiasBeforeScale))

OPERATOR(FlashAttentionVarLenScore, (FORWARD_INPUTS, LENGTHS, ATTRIBUTES, FORWARD_OUTPUTS),
         FORWARD(true, actualSeqQLen, actualSeqKvLen, nullptr, nullptr, kBiasBeforeScale))

OPERATOR(FlashAttentionScoreGrad, (BACKWARD_INPUTS, ATTRIBUTES, BACKWARD_OUTPUTS),
         BACKWARD(false, nullptr, nullptr, nullptr, nullptr, kBiasBeforeScale))

OPERATOR(FlashAttentionUnpaddingScoreGrad, (BACKWARD_INPUTS, LENGTHS, ATTRIBUTES, BACKWARD_OUTPUTS),
         BACKWARD(true, actualSeqQLen, actualSeqKvLen, nullptr, nullptr, kBiasBeforeScale))
#endif

#ifdef WITH_NEWER
OPERATOR(FlashAttentionScoreV2, (FORWARD_INPUTS, STARTS, ATTRIBUTES, int64_t pseType, FORWARD_OUTPUTS),
         FORWARD(false, nullptr, nullptr, qStartIdx, kvStartIdx, pseType))

OPERATOR(FlashAttentionVarLenScoreV2, (FORWARD_INPUTS, LENGTHS, STARTS, ATTRIBUTES, int64_t pseType, FORWARD_OUTPUTS),
         FORWARD(true, actualSeqQLen, actualSeqKvLen, qStartIdx, kvStartIdx, pseType))

OPERATOR(FlashAttentionScoreGradV2, (BACKWARD_INPUTS, STARTS, ATTRIBUTES, int64_t pseType, BACKWARD_OUTPUTS),
         BACKWARD(false, nullptr, nullptr, qStartIdx, kvStartIdx, pseType))

OPERATOR(FlashAttentionUnpaddingScoreGradV2,
         (BACKWARD_INPUTS, LENGTHS, STARTS, ATTRIBUTES, int64_t pseType, BACKWARD_OUTPUTS),
         BACKWARD(true, actualSeqQLen, actualSeqKvLen, qStartIdx, kvStartIdx, pseType))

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
