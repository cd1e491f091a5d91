// The few kernels of paddle-custom-npu for which falling back to the CPU won't do.
#include "../cann/runtime.h"
#include "paddle/phi/capi/all.h"

namespace {

// A tensor as [outer, size, inner] about one axis.
struct Axis {
  int64_t outer = 1, size, inner = 1;

  Axis(const phi::DenseTensor& tensor, const phi::Scalar& given) {
    std::vector<int64_t> shape = tensor.dims();
    size_t axis = (given.to<int>() + shape.size()) % shape.size();
    size = shape[axis];
    for (size_t other = 0; other < shape.size(); ++other) {
      if (other != axis) (other < axis ? outer : inner) *= shape[other];
    }
  }
};

void run_on_stream(const phi::Context& context, const char* name, std::vector<const void*> data,
                   std::function<void()> run) {
  int status = fake::entry(name, [&] {
    fake::Blocks buffers;
    for (const void* address : data) buffers.push_back(fake::live_block(address, 1, "an argument"));
    fake::enqueue(fake::known_stream(context.stream()), name, buffers, run);
  });
  PD_CHECK(status == 0, name, " was given a tensor that is not on the device");
}

// The CPU has none for float16.
template <typename T>
void gather(const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& index,
            const phi::Scalar& given_axis, phi::DenseTensor* out) {
  T* to = context.template Alloc<T>(out);
  if (out->numel() == 0) return;
  const T* from = x.data<T>();
  auto* narrow = index.dtype() == phi::DataType::INT32 ? index.data<int32_t>() : nullptr;
  auto* wide = narrow ? nullptr : index.data<int64_t>();
  const void* indices = narrow ? static_cast<const void*>(narrow) : wide;
  run_on_stream(context, "gather", {to, from, indices}, [=, axis = Axis(x, given_axis), count = index.numel()] {
    for (int64_t row = 0; row < axis.outer * count; ++row) {
      int64_t source = narrow ? narrow[row % count] : wide[row % count];
      REQUIRE(0 <= source && source < axis.size, "index %ld is outside an axis of %ld", source, axis.size);
      std::copy_n(from + (row / count * axis.size + source) * axis.inner, axis.inner, to + row * axis.inner);
    }
  });
}

// Paddle's all_gather calls this one directly, on the transfer's stream and with no fallback.
template <typename T>
void split_with_num(const phi::Context& context, const phi::DenseTensor& x, int parts, const phi::Scalar& given_axis,
                    std::vector<phi::DenseTensor*> outs) {
  Axis axis(x, given_axis);
  int64_t run = axis.size / parts * axis.inner;
  for (int part = 0; part < parts; ++part) {
    T* to = context.template Alloc<T>(outs[part]);
    if (x.numel() == 0) continue;
    const T* from = x.data<T>() + part * run;
    run_on_stream(context, "split_with_num", {to, from}, [=] {
      for (int64_t row = 0; row < axis.outer; ++row) std::copy_n(from + row * parts * run, run, to + row * run);
    });
  }
}

// The CPU has none for float16.
template <typename T>
void unsqueeze(const phi::Context& context, const phi::DenseTensor& x, const phi::IntArray&, phi::DenseTensor* out) {
  T* to = context.template Alloc<T>(out);
  if (x.numel() == 0) return;
  const T* from = x.data<T>();
  if (from != to)
    run_on_stream(context, "unsqueeze", {to, from}, [=, count = x.numel()] { std::copy_n(from, count, to); });
}

// For each element of a tensor shaped `whole`, its place in a tensor shaped `part` that broadcasts to it.
std::vector<int64_t> broadcast_places(std::vector<int64_t> part, const std::vector<int64_t>& whole) {
  part.insert(part.begin(), whole.size() - part.size(), 1);
  std::vector<int64_t> places = {0};
  for (size_t axis = 0; axis < whole.size(); ++axis) {
    std::vector<int64_t> longer;
    for (int64_t place : places) {
      for (int64_t i = 0; i < whole[axis]; ++i) longer.push_back(part[axis] == 1 ? place : place * part[axis] + i);
    }
    places.swap(longer);
  }
  return places;
}

template <typename T>
void factor_grad(const phi::Context& context, const phi::DenseTensor& other, const phi::DenseTensor& upstream,
                 phi::DenseTensor* grad) {
  T* to = context.template Alloc<T>(grad);
  if (grad->numel() == 0) return;
  if (upstream.numel() == 0) {
    return run_on_stream(context, "multiply_grad", {to}, [to, count = grad->numel()] { std::fill_n(to, count, T(0)); });
  }
  const T *factors = other.data<T>(), *from = upstream.data<T>();
  auto targets = broadcast_places(grad->dims(), upstream.dims());
  auto sources = broadcast_places(other.dims(), upstream.dims());
  run_on_stream(context, "multiply_grad", {to, factors, from}, [=, count = grad->numel()] {
    std::vector<double> sums(count);
    for (size_t i = 0; i < targets.size(); ++i) sums[targets[i]] += double(from[i]) * double(factors[sources[i]]);
    std::transform(sums.begin(), sums.end(), to, [](double sum) { return T(sum); });
  });
}

// On a device named npu, Paddle doesn't keep a factor that no gradient needs. The CPU's kernel reads it all the same.
template <typename T>
void multiply_grad(const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& y,
                   const phi::DenseTensor& upstream, int, phi::DenseTensor* dx, phi::DenseTensor* dy) {
  if (dx && dx->raw_data()) factor_grad<T>(context, y, upstream, dx);
  if (dy && dy->raw_data()) factor_grad<T>(context, x, upstream, dy);
}

}  // namespace

PD_BUILD_PHI_KERNEL(gather, npu, ALL_LAYOUT, gather, phi::dtype::float16) {}
PD_BUILD_PHI_KERNEL(unsqueeze, npu, ALL_LAYOUT, unsqueeze, phi::dtype::float16) {}
PD_BUILD_PHI_KERNEL(multiply_grad, npu, ALL_LAYOUT, multiply_grad, float, double, phi::dtype::bfloat16) {}
PD_BUILD_PHI_KERNEL(split_with_num, npu, ALL_LAYOUT, split_with_num, float, double, int64_t, int32_t, bool, uint8_t,
                    int8_t, phi::dtype::float16, phi::dtype::bfloat16) {}
