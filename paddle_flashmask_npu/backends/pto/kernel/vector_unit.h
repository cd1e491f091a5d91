// A vector core's memory (UB), and the copies into and out of it, with a ring of buffers for each direction.
//
//   global memory --MTE2--> incoming --V--> outgoing --MTE3--> global memory
//                            3 slabs         2 slabs
//
// A slab is 8,192 floats: 64 rows of one tile, 32 rows of two tiles side by side, or 16 rows of four.
#pragma once

#include "flags.h"
#include "workspace.h"

namespace flashmask {

template <class Element, int32_t kRows, int32_t kColumns, int32_t kUsedRows = kRows, int32_t kUsedColumns = kColumns>
using Rows = pto::Tile<pto::TileType::Vec, Element, kRows, kColumns, pto::BLayout::RowMajor, kUsedRows, kUsedColumns>;

// A view whose used rows and columns are given at run time.
template <class Element, int32_t kRows, int32_t kColumns>
using PartOfRows = Rows<Element, kRows, kColumns, pto::DYNAMIC, pto::DYNAMIC>;

// One number for each row has two views of the same bytes: a column to reduce to or to broadcast, and a row for
// arithmetic, which the 910B refuses on a column.
template <int32_t kCount>
using Column = pto::Tile<pto::TileType::Vec, float, kCount, 1, pto::BLayout::ColMajor>;
template <int32_t kCount>
using Row = Rows<float, 1, kCount>;

// A slab of a step with `kTiles` tiles. Work on single elements may use any of these shapes.
template <int32_t kTiles = 1, class Element = float>
using Slab = Rows<Element, kCoreRows / kTiles, kTiles * kTile>;

// ---- Addresses in UB ----

constexpr uint32_t kSlabBytes = kSlab * kFloatBytes;
constexpr uint32_t kSlabBitBytes = kSlab / 8;
constexpr uint32_t kPerRowBytes = kCoreRows * kFloatBytes;
constexpr uint32_t kPerColumnBytes = kStepTiles * kTile * kFloatBytes;

constexpr int32_t kIncomingSlabs = 3;
constexpr int32_t kOutgoingSlabs = 2;
constexpr int32_t kStepInputCopies = 2;

// The small inputs of one step, as offsets. The LSE and the deltas belong to rows or to columns, as the queries do.
constexpr uint32_t kBitsOffset = 0;
constexpr uint32_t kOwnPositionsOffset = kBitsOffset + kStepTiles * kSlabBitBytes;
constexpr uint32_t kOtherPositionsOffset = kOwnPositionsOffset + kPerRowBytes;
constexpr uint32_t kLseOffset = kOtherPositionsOffset + kPerColumnBytes;
constexpr uint32_t kDeltasOffset = kLseOffset + kPerColumnBytes;
constexpr uint32_t kStepInputBytes = kDeltasOffset + kPerColumnBytes;

constexpr uint32_t kIncoming = 0;
constexpr uint32_t kOutgoing = kIncoming + kIncomingSlabs * kSlabBytes;
constexpr uint32_t kStepInputs = kOutgoing + kOutgoingSlabs * kSlabBytes;
constexpr uint32_t kRowMaxes = kStepInputs + kStepInputCopies * kStepInputBytes;  // These three have kSlots copies.
constexpr uint32_t kRowSums = kRowMaxes + kSlots * kPerRowBytes;
constexpr uint32_t kRescales = kRowSums + kSlots * kPerRowBytes;
constexpr uint32_t kRowScratch = kRescales + kSlots * kPerRowBytes;
constexpr uint32_t kSelectScratch = kRowScratch + kPerRowBytes;
static_assert(kSelectScratch + kPerRowBytes <= 184 * kKiB, "UB holds 192 KiB, and PTO uses the last 8 as scratch");

// A buffer that one of the rings has given out.
struct Buffer {
  int32_t number;
  uint32_t address;
};

// Copies a block to a buffer of `kRows` by `kColumns` elements. The rest of the buffer is left undefined.
template <class Element, int32_t kRows, int32_t kColumns>
AICORE inline void load_block(uint32_t address, const Block& block) {
  if (block.rows <= 0) return;
  auto tile = tile_at<PartOfRows<Element, kRows, kColumns>>(address, block.rows, block.columns);
  auto global = global_view<Element>(block);
  TLOAD(tile, global);
}

// Fills a block from the first rows and columns of a buffer of `kRows` by `kColumns` elements.
template <class Element, int32_t kRows, int32_t kColumns>
AICORE inline void store_block(const Block& block, uint32_t address) {
  if (block.rows <= 0) return;
  auto tile = tile_at<PartOfRows<Element, kRows, kColumns>>(address, block.rows, block.columns);
  auto global = global_view<Element>(block);
  TSTORE(global, tile);
}

// A ring, with the addresses of its buffers.
template <pipe_t kFiller, pipe_t kDrainer, int32_t kCount, int32_t kFirstEvent, uint32_t kAddress, uint32_t kBytes>
class BufferRing {
 public:
  AICORE BufferRing() {}

  AICORE void open() { ring_.open(); }
  AICORE void close() { ring_.close(); }
  AICORE void publish(Buffer buffer) { ring_.publish(buffer.number); }
  AICORE void release(Buffer buffer) { ring_.release(buffer.number); }

  AICORE Buffer acquire() {
    const int32_t number = ring_.acquire();
    return Buffer{number, kAddress + number * kBytes};
  }

 private:
  Ring<kFiller, kDrainer, kCount, kFirstEvent> ring_;
};

struct VectorUnit {
  BufferRing<PIPE_MTE2, PIPE_V, kIncomingSlabs, 0, kIncoming, kSlabBytes> incoming;
  BufferRing<PIPE_MTE2, PIPE_V, kStepInputCopies, kIncomingSlabs, kStepInputs, kStepInputBytes> step_inputs;
  // Until an outgoing slab gets its result, it serves as scratch.
  BufferRing<PIPE_V, PIPE_MTE3, kOutgoingSlabs, 0, kOutgoing, kSlabBytes> outgoing;
  // The forward pass's totals in global memory, which one step loads after the step before has stored them.
  Ring<PIPE_MTE2, PIPE_MTE3, 1> totals;

  AICORE VectorUnit() {}

  AICORE void open() {
    incoming.open();
    step_inputs.open();
    outgoing.open();
    totals.open();
  }

  AICORE void close() {
    incoming.close();
    step_inputs.close();
    outgoing.close();
    totals.close();
  }

  // Returns an incoming buffer with the contiguous slab of floats at `address`. The caller releases it.
  AICORE Buffer load_slab(uint64_t address) {
    const Buffer buffer = incoming.acquire();
    load_block<float, 1, kSlab>(buffer.address, flat_block(address, kSlab));
    incoming.publish(buffer);
    return buffer;
  }

  // Stores an outgoing buffer of `kRows` by `kColumns` elements, and releases it.
  template <class Element, int32_t kRows, int32_t kColumns>
  AICORE void store_outgoing(const Block& block, Buffer buffer) {
    outgoing.publish(buffer);
    store_block<Element, kRows, kColumns>(block, buffer.address);
    outgoing.release(buffer);
  }
};

// Rounds a slab of floats to half precision.
AICORE inline void round_slab(uint32_t destination, uint32_t source) {
  auto rounded = tile_at<Slab<1, Half>>(destination);
  auto exact = tile_at<Slab<>>(source);
  ORDERED(TCVT(rounded, exact, pto::RoundMode::CAST_RINT));
}

}  // namespace flashmask
