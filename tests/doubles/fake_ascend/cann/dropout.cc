// DropoutGenMask. The pattern is not CANN's, but like it is a function of the seed, the offset and the bit's place.
#include "operators.h"

namespace fake {
namespace {

// The output function of SplitMix64.
uint64_t mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

}  // namespace

void describe_dropout(aclOpExecutor& call, const aclIntArray* handle, double probability, int64_t seed, int64_t offset,
                      const aclTensor* out) {
  Ints shape = call.ints(handle, "shape");
  Tensor mask = call.output(out, "out");
  REQUIRE(1 <= shape.size() && shape.size() <= 8, "shape has %zu entries, outside [1, 8]", shape.size());
  REQUIRE(probability >= 0 && probability <= 1, "prob is %g, outside [0, 1]", probability);
  int64_t bits = 1;
  for (int64_t size : shape) {
    REQUIRE(size > 0, "shape is %s", show(shape).c_str());
    bits *= size;
  }
  mask.expect({(bits + 127) / 128 * 16}, kUint8);
  call.note("dropout_bytes", mask.bytes());
  call.run = [=] {
    uint64_t stream = mix(mix(seed) ^ offset), threshold = probability * 0x1p32;
    std::vector<uint8_t> bytes(mask.bytes());
    for (size_t bit = 0; bit < 8 * bytes.size(); ++bit)
      bytes[bit / 8] |= (mix(stream + bit) >> 32 >= threshold) << bit % 8;
    mask.write_bytes(bytes);
  };
}

}  // namespace fake
