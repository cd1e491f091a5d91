// The library's C interface. It links to neither Paddle nor Python. A pass returns 0, or 1 if memory ran out.
#include "backward.h"
#include "forward.h"
#include "selected.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#define FLASHMASK_EXPORT extern "C" __attribute__((visibility("default")))

using namespace flashmask;

namespace {

template <class Pass>
int status_of(Pass pass) {
  try {
    [[maybe_unused]] const VectorScope scope;
    pass();
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

}  // namespace

FLASHMASK_EXPORT int flashmask_forward(const Call* call, const Mask* mask, const Terms* terms) {
  return status_of([&] { Forward(*call, *mask, terms).run(); });
}

FLASHMASK_EXPORT int flashmask_backward(const Call* call, const Gradients* grads, const Mask* mask,
                                        const Terms* terms) {
  return status_of([&] { Backward(*call, *grads, *mask, terms).run(); });
}

FLASHMASK_EXPORT int flashmask_selected_forward(const Call* call, const Selection* selection) {
  return status_of([&] { SelectedForward::run(*call, *selection); });
}

FLASHMASK_EXPORT int flashmask_selected_backward(const Call* call, const Gradients* grads, const Selection* selection) {
  return status_of([&] { SelectedBackward(*call, *grads, *selection).run(); });
}

// How many of AVX2, AVX-512 and its BF16 extension, in that order, to use on this processor. Ask the plain build.
FLASHMASK_EXPORT int flashmask_wider_instruction_sets() {
#if defined(__x86_64__)
  unsigned a = 0, b = 0, c = 0, d = 0;
  __get_cpuid(1, &a, &b, &c, &d);
  if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (c & bit_F16C))) return 0;
  if (!(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")))
    return 1;
  // Intel's bfloat16 dot product is reported to be slower than its float32 multiply-add.
  constexpr unsigned kBFloat16Bit = 1 << 5;
  return 2 + (__builtin_cpu_is("amd") && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & kBFloat16Bit));
#else
  return 0;
#endif
}
