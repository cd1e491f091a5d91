// The sizes that all cores agree on, and rectangles of global memory.
#pragma once

#include "args.h"

namespace flashmask {

using namespace pto;  // For its instructions, whose names are in capitals.

#ifdef FLASHMASK_BFLOAT16
using Half = bfloat16_t;
#else
using Half = half;
#endif

constexpr int32_t kTile = 128;  // The tokens on each side of a tile, and the dims that are multiplied at once.
constexpr int32_t kTileElements = kTile * kTile;
constexpr int32_t kStepTiles = 4;             // The most tiles in a step.
constexpr int32_t kDimBlocks = 2;             // The most blocks of kTile dims in a head.
constexpr int32_t kCoreRows = kTile / 2;      // Each of a group's two vector cores takes half of a strip.
constexpr int32_t kSlab = kCoreRows * kTile;  // The elements that a vector core works on at once.
constexpr int32_t kFloatBytes = 4;
constexpr int32_t kHalfBytes = 2;
constexpr uint32_t kKiB = 1024;

AICORE inline int32_t smaller(int32_t first, int32_t second) { return first < second ? first : second; }

// A row-major rectangle in global memory. It is empty if `rows` is 0 or less.
struct Block {
  uint64_t address;
  int32_t rows;
  int32_t columns;
  int32_t stride;  // In elements.
};

// Returns the block that is one row of `count` elements.
AICORE inline Block flat_block(uint64_t address, int32_t count) {
  return Block{address, count > 0 ? 1 : 0, count, count};
}

// One query head of one batch row.
struct Head {
  int32_t batch;
  int32_t number;
};

AICORE inline int32_t dim_blocks(const TokenTensor& tensor) { return (tensor.dim + kTile - 1) / kTile; }

// Returns up to `tokens` tokens from `first_token`, by up to kTile dims, of the head that serves a query head.
AICORE inline Block token_block(const TokenTensor& tensor, Head head, int32_t first_token, int32_t tokens,
                                int32_t dim_block) {
  const int32_t stride = tensor.heads * tensor.dim;
  const int32_t first_dim = dim_block * kTile;
  const int64_t token = static_cast<int64_t>(head.batch) * tensor.length + first_token;
  const int64_t element = token * stride + head.number / tensor.query_heads_per_head * tensor.dim + first_dim;
  const int32_t rows = smaller(tokens, tensor.length - first_token);
  const int32_t columns = smaller(kTile, tensor.dim - first_dim);
  return Block{tensor.address + element * tensor.element_bytes, rows, columns, stride};
}

// Returns the address of one head's [queries] floats, in the LSE or the deltas.
AICORE inline uint64_t statistics_of(const LaunchArgs& args, uint64_t all_heads, Head head) {
  return all_heads + (static_cast<int64_t>(head.batch) * args.heads + head.number) * args.queries * kFloatBytes;
}

// Returns up to `count` floats from `first`, out of the `length` at `address`.
AICORE inline Block float_block(uint64_t address, int32_t length, int32_t first, int32_t count) {
  return flat_block(address + static_cast<int64_t>(first) * kFloatBytes, smaller(count, length - first));
}

// ---- PTO's views ----

using BlockShape = pto::Shape<1, 1, 1, pto::DYNAMIC, pto::DYNAMIC>;
using RowMajorStride = pto::Stride<1, 1, 1, pto::DYNAMIC, 1>;

template <class Element>
using GlobalBlock = pto::GlobalTensor<Element, BlockShape, RowMajorStride>;

template <class Element>
AICORE inline __gm__ Element* global_pointer(uint64_t address) {
  return reinterpret_cast<__gm__ Element*>(address);
}

template <class Element>
AICORE inline GlobalBlock<Element> global_view(const Block& block) {
  return GlobalBlock<Element>(global_pointer<Element>(block.address), BlockShape(block.rows, block.columns),
                              RowMajorStride(block.stride));
}

// Returns a view of on-chip memory. The tile's type says which memory it is, and `address` is in bytes.
template <class View>
AICORE inline View tile_at(uint32_t address) {
  View tile;
  TASSIGN(tile, address);
  return tile;
}

// Returns a view of which only the first `rows` and `columns` are in use.
template <class View>
AICORE inline View tile_at(uint32_t address, int32_t rows, int32_t columns) {
  View tile(rows, columns);
  TASSIGN(tile, address);
  return tile;
}

}  // namespace flashmask
