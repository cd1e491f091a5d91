// Comparisons, with the memory that paddle-custom-npu's take (its compare_kernel.cc): it allocates the result in the
// inputs' type, computes into a temporary of that type, and casts. This file follows kernels.cc, and uses its helpers.
#include <functional>

namespace {

template <typename T, typename Compare>
void compare(const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& y, phi::DenseTensor* out) {
  context.template Alloc<T>(out);
  bool* to = context.template Alloc<bool>(out);  // The larger buffer stays.
  if (out->numel() == 0) return;
  const T *left = x.data<T>(), *right = y.data<T>();
  fake::entry("a comparison", [&] { fake::deallocate(fake::allocate(fake::current_device(), out->numel() * sizeof(T))); });
  run_on_stream(context, "a comparison", {to, left, right}, [=, x = x.dims(), y = y.dims(), shape = out->dims()] {
    auto left_places = broadcast_places(x, shape), right_places = broadcast_places(y, shape);
    for (size_t i = 0; i < left_places.size(); ++i) {
      to[i] = Compare()(double(left[left_places[i]]), double(right[right_places[i]]));
    }
  });
}

template <typename T>
void less_than(const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& y,
               phi::DenseTensor* out) {
  compare<T, std::less<>>(context, x, y, out);
}

template <typename T>
void greater_equal(const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& y,
                   phi::DenseTensor* out) {
  compare<T, std::greater_equal<>>(context, x, y, out);
}

}  // namespace

PD_BUILD_PHI_KERNEL(less_than, npu, ALL_LAYOUT, less_than, float, int32_t, phi::dtype::float16) {
  kernel->OutputAt(0).SetDataType(phi::DataType::BOOL);
}
PD_BUILD_PHI_KERNEL(greater_equal, npu, ALL_LAYOUT, greater_equal, float, int32_t, phi::dtype::float16) {
  kernel->OutputAt(0).SetDataType(phi::DataType::BOOL);
}
