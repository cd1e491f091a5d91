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

// An int32 or int64 tensor of places along an axis.
struct Indices {
  bool narrow;
  const void* data;

  explicit Indices(const phi::DenseTensor& tensor)
      : narrow(tensor.dtype() == phi::DataType::INT32),
        data(narrow ? static_cast<const void*>(tensor.data<int32_t>()) : tensor.data<int64_t>()) {}

  int64_t at(int64_t i, int64_t size) const {
    int64_t index = narrow ? static_cast<const int32_t*>(data)[i] : static_cast<const int64_t*>(data)[i];
    REQUIRE(0 <= index && index < size, "index %ld is outside an axis of %ld", index, size);
    return index;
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

// Paddle adds a new gradient to a parameter's old one on the host here, without waiting for the stream.
void finish_gradients(const phi::Context& context) {
  int status = fake::entry("a gradient", [&] { fake::wait_for(fake::known_stream(context.stream())); });
  PD_CHECK(status == 0, "work on the stream failed");
}

// The CPU has none for float16.
template <typename T>
void gather(const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& index,
            const phi::Scalar& given_axis, phi::DenseTensor* out) {
  T* to = context.template Alloc<T>(out);
  if (out->numel() == 0) return;
  const T* from = x.data<T>();
  Indices indices(index);
  run_on_stream(context, "gather", {to, from, indices.data}, [=, axis = Axis(x, given_axis), count = index.numel()] {
    for (int64_t row = 0; row < axis.outer * count; ++row) {
      int64_t source = indices.at(row % count, axis.size);
      std::copy_n(from + (row / count * axis.size + source) * axis.inner, axis.inner, to + row * axis.inner);
    }
  });
}

// Paddle calls both splits in ways that don't bring results back from the CPU: in all_gather, and to hand parameters
// and gradients their parts of a fused broadcast or all-reduce. The outputs come already shaped.
template <typename T, typename Sizes = const phi::IntArray&>
void split(const phi::Context& context, const phi::DenseTensor& x, Sizes, const phi::Scalar& given_axis,
           std::vector<phi::DenseTensor*> outs) {
  Axis axis(x, given_axis);
  int64_t first = 0, whole = axis.size * axis.inner;
  for (phi::DenseTensor* out : outs) {
    T* to = context.template Alloc<T>(out);
    if (out->numel() == 0) continue;
    const T* from = x.data<T>() + first;
    int64_t run = out->numel() / axis.outer;
    run_on_stream(context, "split", {to, from}, [=] {
      for (int64_t row = 0; row < axis.outer; ++row) std::copy_n(from + row * whole, run, to + row * run);
    });
    first += run;
  }
}

template <typename T>
void split_with_num(const phi::Context& context, const phi::DenseTensor& x, int parts, const phi::Scalar& axis,
                    std::vector<phi::DenseTensor*> outs) {
  split<T, int>(context, x, parts, axis, outs);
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

// The CPU has none for float16. Paddle sums with it the gradients that reach one tensor by two ways.
template <typename T>
void add(const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& y, phi::DenseTensor* out) {
  T* to = context.template Alloc<T>(out);
  if (out->numel() == 0) return;
  const T *left = x.data<T>(), *right = y.data<T>();
  auto in_left = broadcast_places(x.dims(), out->dims());
  auto in_right = broadcast_places(y.dims(), out->dims());
  run_on_stream(context, "add", {to, left, right}, [=] {
    for (size_t i = 0; i < in_left.size(); ++i) to[i] = T(float(left[in_left[i]]) + float(right[in_right[i]]));
  });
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
  finish_gradients(context);
}

// Paddle doesn't bring this one's result back from the CPU either, and HCCL can't add up a gradient that lies there.
template <typename T>
void embedding_grad(const phi::Context& context, const phi::DenseTensor& ids, const phi::DenseTensor& weight,
                    const phi::DenseTensor& upstream, int64_t padding, phi::DenseTensor* grad) {
  T* to = context.template Alloc<T>(grad);
  const T* from = upstream.data<T>();
  Indices rows(ids);
  int64_t size = grad->numel(), width = weight.dims()[1];
  run_on_stream(context, "embedding_grad", {to, from, rows.data}, [=, count = ids.numel()] {
    std::fill_n(to, size, T(0));
    for (int64_t i = 0; i < count; ++i) {
      int64_t row = rows.at(i, size / width);
      for (int64_t j = 0; row != padding && j < width; ++j) to[row * width + j] += from[i * width + j];
    }
  });
  finish_gradients(context);
}

}  // namespace

PD_BUILD_PHI_KERNEL(add, npu, ALL_LAYOUT, add, phi::dtype::float16) {}
PD_BUILD_PHI_KERNEL(embedding_grad, npu, ALL_LAYOUT, embedding_grad, float, phi::dtype::bfloat16) {}
PD_BUILD_PHI_KERNEL(gather, npu, ALL_LAYOUT, gather, phi::dtype::float16) {}
PD_BUILD_PHI_KERNEL(unsqueeze, npu, ALL_LAYOUT, unsqueeze, phi::dtype::float16) {}
PD_BUILD_PHI_KERNEL(multiply_grad, npu, ALL_LAYOUT, multiply_grad, float, double, phi::dtype::bfloat16) {}
PD_BUILD_PHI_KERNEL(split, npu, ALL_LAYOUT, split, float, phi::dtype::bfloat16) {}
PD_BUILD_PHI_KERNEL(split_with_num, npu, ALL_LAYOUT, split_with_num, float, double, int64_t, int32_t, bool, uint8_t,
                    int8_t, phi::dtype::float16, phi::dtype::bfloat16) {}
