#include "tensor.h"

#include <map>

namespace fake {
namespace {

constexpr int kFormatNchw = 0, kFormatNd = 2, kFormatNcdhw = 30, kFormatNcl = 47;

// Calls visit(address, bytes) for each run of adjacent elements, in row-major order.
void for_each_run(const Tensor& tensor, const std::function<void(uint8_t*, size_t)>& visit) {
  if (tensor.count() == 0) return;
  int outer = tensor.rank();
  int64_t run = 1;
  while (outer > 0 && (tensor.shape[outer - 1] == 1 || tensor.strides[outer - 1] == run)) run *= tensor.shape[--outer];
  for (int64_t index = 0, runs = tensor.count() / run; index < runs; ++index) {
    int64_t offset = 0, rest = index;
    for (int axis = outer; axis-- > 0; rest /= tensor.shape[axis]) {
      offset += rest % tensor.shape[axis] * tensor.strides[axis];
    }
    visit(tensor.data + offset * tensor.item_size(), run * tensor.item_size());
  }
}

float decode(int dtype, uint16_t raw) {
  if (dtype == kBfloat16) return bit_cast<float>(uint32_t{raw} << 16);
  uint32_t size = raw & 0x7fff;
  float value = size > 0x7c00 ? NAN : size == 0x7c00 ? INFINITY : bit_cast<float>(size << 13) * 0x1p112f;
  return raw >> 15 ? -value : value;
}

uint16_t encode(int dtype, float value) {
  if (std::isnan(value)) return 0xffff;
  value = round_to(dtype, value);
  if (dtype == kBfloat16) return bit_cast<uint32_t>(value) >> 16;
  uint32_t size = std::isinf(value) ? 0x7c00 : bit_cast<uint32_t>(std::fabs(value) * 0x1p-112f) >> 13;
  return size | std::signbit(value) << 15;
}

}  // namespace

std::string show(const Ints& values) {
  std::string text;
  for (int64_t value : values) text += (text.empty() ? "" : ", ") + std::to_string(value);
  return "[" + text + "]";
}

int64_t Tensor::count() const {
  int64_t product = name != nullptr;
  for (int64_t size : shape) product *= size;
  return product;
}

int64_t Tensor::item_size() const {
  return dtype == kInt64 ? 8 : dtype == kFloat32 || dtype == kInt32 ? 4 : dtype == kUint8 || dtype == kBool ? 1 : 2;
}

int64_t Tensor::extent() const {
  int64_t last = 0;
  for (int axis = 0; axis < rank(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return count() ? (last + 1) * item_size() : 0;
}

void Tensor::expect(const Ints& wanted_shape, int wanted_dtype) const {
  REQUIRE(shape == wanted_shape, "%s has shape %s, not %s", name, show(shape).c_str(), show(wanted_shape).c_str());
  REQUIRE(dtype == wanted_dtype, "%s has dtype %d, not %d", name, dtype, wanted_dtype);
}

std::vector<uint8_t> Tensor::read_bytes() const {
  std::vector<uint8_t> all;
  all.reserve(bytes());
  for_each_run(*this, [&](uint8_t* run, size_t size) { all.insert(all.end(), run, run + size); });
  return all;
}

void Tensor::write_bytes(const std::vector<uint8_t>& all) const {
  const uint8_t* next = all.data();
  for_each_run(*this, [&](uint8_t* run, size_t size) { std::memcpy(run, next, size), next += size; });
}

Floats Tensor::read() const {
  auto all = read_bytes();
  Floats values(count());
  for (size_t i = 0; i < values.size(); ++i) {
    if (dtype == kFloat32)
      std::memcpy(&values[i], &all[4 * i], 4);
    else
      values[i] = decode(dtype, all[2 * i] | all[2 * i + 1] << 8);
  }
  return values;
}

void Tensor::write(const Floats& values) const {
  std::vector<uint8_t> all(bytes());
  for (size_t i = 0; i < values.size(); ++i) {
    if (dtype == kFloat32) {
      std::memcpy(&all[4 * i], &values[i], 4);
    } else {
      uint16_t raw = encode(dtype, values[i]);
      std::memcpy(&all[2 * i], &raw, 2);
    }
  }
  write_bytes(all);
}

void Tensor::poison() const {
  for_each_run(*this, [](uint8_t* run, size_t size) { std::memset(run, kPoison, size); });
}

}  // namespace fake

// aclCreateTensor checks nothing in CANN, so its arguments are only judged when an operator gets the handle.
struct aclTensor {
  fake::Tensor view;
  int64_t offset, storage_count;
  int format;
  uint64_t serial = fake::tick();
};

struct aclScalar {
  float value;
};

struct aclIntArray {
  fake::Ints values;
  uint64_t serial = fake::tick();
};

namespace fake {
namespace {

template <typename Handle>
auto& live_handles = *new std::map<const void*, std::unique_ptr<Handle>>;

template <typename Handle>
Handle* create(Handle contents) {
  auto* handle = new Handle(std::move(contents));
  live_handles<Handle>[handle].reset(handle);
  ++counters.live_handles;
  return handle;
}

template <typename Handle>
int destroy(const char* function, const Handle* handle) {
  return entry(function, [&] {
    if (!handle) return;
    REQUIRE(live_handles<Handle>.erase(handle), "not a live handle of this kind: was it destroyed twice?");
    --counters.live_handles;
  });
}

}  // namespace

uint64_t serial_of(const void* handle) {
  if (live_handles<aclTensor>.count(handle)) return static_cast<const aclTensor*>(handle)->serial;
  return live_handles<aclIntArray>.count(handle) ? static_cast<const aclIntArray*>(handle)->serial : 0;
}

Tensor tensor_of(const aclTensor* handle, const char* name) {
  REQUIRE(live_handles<aclTensor>.count(handle), "%s is not a live aclTensor", name);
  Tensor tensor = handle->view;
  tensor.name = name;
  bool known = false;
  for (int dtype : {kFloat32, kFloat16, kInt32, kUint8, kInt64, kBool, kBfloat16}) known |= tensor.dtype == dtype;
  REQUIRE(known, "%s has dtype %d, which no operator here takes", name, tensor.dtype);
  int plain = tensor.rank() == 3   ? kFormatNcl
              : tensor.rank() == 4 ? kFormatNchw
              : tensor.rank() == 5 ? kFormatNcdhw
                                   : -2;
  REQUIRE(handle->format == kFormatNd || handle->format == plain, "%s has format %d, not ND", name, handle->format);
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    REQUIRE(tensor.shape[axis] >= 0 && tensor.strides[axis] >= 0, "%s has a negative size or stride", name);
  }
  if (tensor.count() == 0) return tensor;
  int64_t end = handle->offset + tensor.extent() / tensor.item_size();
  REQUIRE(handle->offset >= 0 && end <= handle->storage_count, "%s reaches element %ld of a storage of %ld", name, end,
          handle->storage_count);
  tensor.data += handle->offset * tensor.item_size();
  REQUIRE(reinterpret_cast<uintptr_t>(tensor.data) % tensor.item_size() == 0, "%s is misaligned", name);
  tensor.block = live_block(tensor.data, tensor.extent(), name);
  return tensor;
}

float float_of(const aclScalar* handle, const char* name) {
  REQUIRE(live_handles<aclScalar>.count(handle), "%s is not a live aclScalar", name);
  return handle->value;
}

Ints ints_of(const aclIntArray* handle, const char* name) {
  REQUIRE(live_handles<aclIntArray>.count(handle), "%s is not a live aclIntArray", name);
  return handle->values;
}

}  // namespace fake

using namespace fake;

extern "C" {

aclTensor* aclCreateTensor(const int64_t* viewDims, uint64_t viewDimsNum, int dataType, const int64_t* stride,
                           int64_t offset, int format, const int64_t* storageDims, uint64_t storageDimsNum,
                           void* tensorData) {
  aclTensor* handle = nullptr;
  entry(__func__, [&] {
    REQUIRE(viewDimsNum <= 8 && storageDimsNum <= 8, "a tensor has at most 8 axes");
    REQUIRE((viewDims || !viewDimsNum) && (storageDims || !storageDimsNum), "the sizes are null");
    Tensor view;
    view.dtype = dataType;
    view.data = static_cast<uint8_t*>(tensorData);
    view.shape.assign(viewDims, viewDims + viewDimsNum);
    view.strides.resize(viewDimsNum);
    for (int64_t axis = viewDimsNum, step = 1; axis-- > 0; step *= viewDims[axis]) {
      view.strides[axis] = stride ? stride[axis] : step;
    }
    int64_t storage_count = 1;
    for (uint64_t axis = 0; axis < storageDimsNum; ++axis) storage_count *= storageDims[axis];
    handle = create(aclTensor{view, offset, storage_count, format});
  });
  return handle;
}

aclIntArray* aclCreateIntArray(const int64_t* value, uint64_t size) {
  aclIntArray* handle = nullptr;
  entry(__func__, [&] {
    REQUIRE(value || !size, "the values are null");
    handle = create(aclIntArray{Ints(value, value + size)});
  });
  return handle;
}

aclScalar* aclCreateScalar(void* value, int dataType) {
  aclScalar* handle = nullptr;
  entry(__func__, [&] {
    REQUIRE(value && dataType == kFloat32, "only float32 scalars are modelled");
    handle = create(aclScalar{*static_cast<float*>(value)});
  });
  return handle;
}

int aclDestroyScalar(const aclScalar* scalar) { return destroy(__func__, scalar); }
int aclDestroyTensor(const aclTensor* tensor) { return destroy(__func__, tensor); }
int aclDestroyIntArray(const aclIntArray* array) { return destroy(__func__, array); }

}  // extern "C"
