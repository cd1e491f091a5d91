// paddle-custom-npu gathers float16. Paddle's CPU kernel, to which everything else here falls back, does not.
#include "../cann/runtime.h"
#include "paddle/phi/capi/all.h"

namespace {

template <typename T>
void gather(const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& index,
            const phi::Scalar& given_axis, phi::DenseTensor* out) {
  T* to = context.template Alloc<T>(out);
  if (out->numel() == 0) return;
  std::vector<int64_t> shape = x.dims();
  size_t axis = (given_axis.to<int>() + shape.size()) % shape.size();
  int64_t outer = 1, inner = 1, size = shape[axis], count = index.numel();
  for (size_t other = 0; other < shape.size(); ++other) {
    if (other != axis) (other < axis ? outer : inner) *= shape[other];
  }
  const T* from = x.data<T>();
  auto* narrow = index.dtype() == phi::DataType::INT32 ? index.data<int32_t>() : nullptr;
  auto* wide = narrow ? nullptr : index.data<int64_t>();
  fake::entry("gather", [&] {
    fake::Blocks buffers = {fake::live_block(to, 1, "out"), fake::live_block(from, 1, "x"),
                            fake::live_block(narrow ? static_cast<const void*>(narrow) : wide, 1, "index")};
    fake::enqueue(fake::known_stream(context.stream()), "gather", buffers, [=] {
      for (int64_t row = 0; row < outer * count; ++row) {
        int64_t source = narrow ? narrow[row % count] : wide[row % count];
        REQUIRE(0 <= source && source < size, "index %ld is outside an axis of %ld", source, size);
        std::copy_n(from + (row / count * size + source) * inner, inner, to + row * inner);
      }
    });
  });
}

}  // namespace

PD_BUILD_PHI_KERNEL(gather, npu, ALL_LAYOUT, gather, phi::dtype::float16) {}
