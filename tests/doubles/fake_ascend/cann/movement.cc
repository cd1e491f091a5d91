// The general operators that move rows and blend them. Every release has them.
#include "operators.h"

namespace fake {
namespace {

using Bytes = std::vector<uint8_t>;

// An operator of this file is no attention call, so the journal sets it apart, with the bytes that it writes.
void note_movement(aclOpExecutor& call, const Tensor& written) {
  call.is_movement = true;
  call.note("bytes", written.bytes());
}

// The tensor with its axes of size 1 repeated to fill `shape`.
Tensor broadcast(Tensor tensor, const Ints& shape) {
  REQUIRE(tensor.shape.size() == shape.size(), "%s has %d axes, not %zu", tensor.name, tensor.rank(), shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (tensor.shape[axis] == 1) tensor.shape[axis] = shape[axis], tensor.strides[axis] = 0;
  }
  tensor.expect(shape, tensor.dtype);
  return tensor;
}

// Checks that `part` is shaped as `whole`, but with an entry on `axis` for each index.
void check_indexed(const Tensor& whole, int64_t axis, const Tensor& index, const Tensor& part) {
  REQUIRE(0 <= axis && axis < whole.rank(), "dim is %ld, but %s has %d axes", axis, whole.name, whole.rank());
  index.expect({index.count()}, kInt32);
  Ints shape = whole.shape;
  shape[axis] = index.count();
  part.expect(shape, whole.dtype);
}

Ints read_index(const Tensor& index, int64_t size) {
  Bytes bytes = index.read_bytes();
  auto* first = reinterpret_cast<const int32_t*>(bytes.data());
  Ints values(first, first + index.count());
  for (int64_t value : values) REQUIRE(0 <= value && value < size, "index %ld is outside an axis of %ld", value, size);
  return values;
}

Tensor entry_of(Tensor tensor, int64_t axis, int64_t position) {
  tensor.shape[axis] = 1;
  tensor.data += position * tensor.strides[axis] * tensor.item_size();
  return tensor;
}

}  // namespace

void describe_copy(aclOpExecutor& call, const aclTensor* target_handle, const aclTensor* source_handle) {
  Tensor target = call.output(target_handle, "selfRef"), source = call.input(source_handle, "src");
  source.expect(target.shape, target.dtype);
  note_movement(call, target);
  call.run = [=] { target.write_bytes(source.read_bytes()); };
}

void describe_gather(aclOpExecutor& call, const aclTensor* self, int64_t axis, const aclTensor* index_handle,
                     const aclTensor* out_handle) {
  Tensor source = call.input(self, "self"), index = call.input(index_handle, "index");
  Tensor out = call.output(out_handle, "out");
  check_indexed(source, axis, index, out);
  note_movement(call, out);
  call.run = [=] {
    int64_t size = source.shape[axis], entry_bytes = source.item_size();
    for (int inner = axis + 1; inner < source.rank(); ++inner) entry_bytes *= source.shape[inner];
    Ints positions = read_index(index, size);
    Bytes all = source.read_bytes(), taken(out.bytes());
    for (size_t i = 0; i * entry_bytes < taken.size(); ++i) {
      int64_t from = i / positions.size() * size + positions[i % positions.size()];
      std::memcpy(&taken[i * entry_bytes], &all[from * entry_bytes], entry_bytes);
    }
    out.write_bytes(taken);
  };
}

// The next two change their first tensor in place. It is declared as an input, so that its other rows aren't poisoned.

void describe_index_copy(aclOpExecutor& call, const aclTensor* self, int64_t axis, const aclTensor* index_handle,
                         const aclTensor* source_handle) {
  Tensor total = call.input(self, "selfRef"), index = call.input(index_handle, "index");
  Tensor source = call.input(source_handle, "source");
  check_indexed(total, axis, index, source);
  note_movement(call, source);
  call.run = [=] {
    std::vector<bool> is_written(total.shape[axis]);
    int64_t i = 0;
    for (int64_t position : read_index(index, total.shape[axis])) {
      REQUIRE(!is_written[position], "index %ld repeats, so which row is kept is undefined", position);
      is_written[position] = true;
      entry_of(total, axis, position).write_bytes(entry_of(source, axis, i++).read_bytes());
    }
  };
}

// Each addition rounds to the tensors' type. The kernel adds into `self`, which CANN then copies to `out`.
void describe_index_add(aclOpExecutor& call, const aclTensor* self, int64_t axis, const aclTensor* index_handle,
                        const aclTensor* source_handle, const aclScalar* alpha_handle, const aclTensor* out) {
  Tensor total = call.input(self, "self"), index = call.input(index_handle, "index");
  Tensor source = call.input(source_handle, "source");
  REQUIRE(call.input(out, "out").data == total.data, "self is changed in place, so out must be self");
  check_indexed(total, axis, index, source);
  note_movement(call, source);
  call.run = [=, alpha = float_of(alpha_handle, "alpha")] {
    int64_t i = 0;
    for (int64_t position : read_index(index, total.shape[axis])) {
      Tensor row = entry_of(total, axis, position);
      Floats sums = row.read(), terms = entry_of(source, axis, i++).read();
      for (size_t j = 0; j < sums.size(); ++j) sums[j] += alpha * terms[j];
      row.write(sums);
    }
  };
}

void describe_lerp(aclOpExecutor& call, const aclTensor* self, const aclTensor* end_handle,
                   const aclTensor* weight_handle, const aclTensor* out_handle) {
  Tensor out = call.output(out_handle, "out");
  Tensor start = broadcast(call.input(self, "self"), out.shape);
  Tensor end = broadcast(call.input(end_handle, "end"), out.shape);
  Tensor weight = broadcast(call.input(weight_handle, "weight"), out.shape);
  for (const Tensor& tensor : {start, end, weight}) tensor.expect(out.shape, out.dtype);
  note_movement(call, out);
  call.run = [=] {
    Floats values = start.read(), ends = end.read(), weights = weight.read();
    for (size_t i = 0; i < values.size(); ++i) values[i] += weights[i] * (ends[i] - values[i]);
    out.write(values);
  };
}

}  // namespace fake
