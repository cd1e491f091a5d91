// aclTensor, aclIntArray and aclScalar, and how operators read and write them.
#pragma once

#include <cmath>
#include <cstring>

#include "runtime.h"

struct aclTensor;
struct aclIntArray;
struct aclScalar;

namespace fake {

using Ints = std::vector<int64_t>;
using Floats = std::vector<float>;

enum Dtype { kFloat32 = 0, kFloat16 = 1, kInt32 = 3, kUint8 = 4, kInt64 = 9, kBool = 12, kBfloat16 = 27 };

std::string show(const Ints& values);

// A strided view of device memory. An absent argument has no name.
struct Tensor {
  const char* name = nullptr;
  int dtype = kFloat32;
  Ints shape, strides;
  uint8_t* data = nullptr;
  std::shared_ptr<Block> block;  // null if the tensor is empty

  explicit operator bool() const { return name; }
  int rank() const { return shape.size(); }
  int64_t count() const;
  int64_t item_size() const;
  int64_t bytes() const { return count() * item_size(); }
  int64_t extent() const;  // the bytes from the first element to the end of the last
  void expect(const Ints& wanted_shape, int wanted_dtype) const;

  // Elements go in row-major order of the view.
  std::vector<uint8_t> read_bytes() const;
  Floats read() const;
  void write_bytes(const std::vector<uint8_t>& bytes) const;
  void write(const Floats& values) const;
  void poison() const;
};

// What a live handle describes; anything else is refused.
Tensor tensor_of(const aclTensor* handle, const char* name);
Ints ints_of(const aclIntArray* handle, const char* name);
float float_of(const aclScalar* handle, const char* name);
// A handle's serial number, or 0 if it is not live. An address may be used again, but a serial number never is.
uint64_t serial_of(const void* handle);

template <typename To, typename From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float drop_mantissa_bits(float value, int bits) {
  auto raw = bit_cast<uint32_t>(value);
  raw += (1u << (bits - 1)) - 1 + (raw >> bits & 1);  // ties go to even
  return value != value ? value : bit_cast<float>(raw >> bits << bits);
}

// The nearest value of `dtype`.
inline float round_to(int dtype, float value) {
  if (dtype == kFloat32) return value;
  if (dtype == kBfloat16) return drop_mantissa_bits(value, 16);
  float size = std::fabs(value);
  float subnormal = (size + 0.5f) - 0.5f;  // floats just above a half lie 2^-24 apart, as float16's smallest do
  return std::copysign(size < 0x1p-14f ? subnormal : size >= 65520 ? INFINITY : drop_mantissa_bits(size, 13), value);
}

}  // namespace fake
