// The cube core's memory, and products of 128 by 128 blocks, with a ring of buffers between each pipe and the next.
//
//   global memory --MTE2--> L1 --MTE1--> L0A, L0B --M--> L0C --FIX--> global memory
//                      6 pairs of blocks   2 pairs      2 sums
#pragma once

#include "flags.h"

namespace flashmask {

class CubeUnit {
 public:
  AICORE explicit CubeUnit(uint64_t zeros) : zeros_(zeros) {}

  AICORE void open() {
    own_.open();
    staged_.open();
    operands_.open();
    sums_.open();
  }

  AICORE void close() {
    own_.close();
    staged_.close();
    operands_.close();
    sums_.close();
  }

  // ---- A strip's own blocks, which stay in L1 from its first step to its last ----

  AICORE void acquire_own() { own_.acquire(); }
  AICORE void release_own() { own_.release(0); }

  // It needs no flag, as the flag of the next staged block also covers every load before it.
  AICORE void load_own(int32_t own_index, const Block& block) {
    if (block.columns < kTile) clear(own_address(own_index));
    load(own_address(own_index), block);
  }

  // ---- Sums of products ----

  AICORE void begin_sum() {
    sum_ = sums_.acquire();
    sum_is_empty_ = true;
  }

  // Adds own other^T, which sums over dims. Past the last token of either block, the result is undefined.
  AICORE void add_scores(int32_t own_index, const Block& other) {
    const int32_t pair = staged_.acquire();
    if (other.columns < kTile) clear(right_address(pair));
    load_transposed(right_address(pair), other);
    multiply<TransposedMatrix<kTile>>(own_address(own_index), pair);
  }

  // Adds weights summed, which sums over tokens. Past the last dim, the result is undefined.
  AICORE void add_product(const Block& weights, const Block& summed) {
    const int32_t pair = staged_.acquire();
    if (summed.rows < kTile) clear(right_address(pair));
    load(right_address(pair), summed);
    load(left_address(pair), weights);
    multiply<Matrix<kTile>>(left_address(pair), pair);
  }

  // Writes the sum over a float32 block.
  AICORE void store_sum(const Block& destination) {
    auto sum = tile_at<Sum>(sum_ * kSumBytes);
    auto global = global_view<float>(destination);
    sums_.publish(sum_);
    TSTORE(global, sum);
    sums_.release(sum_);
  }

  // Adds the sum to a float32 block. No other core writes that block, so the order of the additions is fixed.
  AICORE void accumulate_sum(const Block& destination) {
    auto sum = tile_at<Sum>(sum_ * kSumBytes);
    auto global = global_view<float>(destination);
    sums_.publish(sum_);
    finish_pipe<PIPE_FIX>();
    TSTORE<Sum, GlobalBlock<float>, pto::AtomicType::AtomicAdd>(global, sum);
    sums_.release(sum_);
  }

 private:
  // `kUsed` is kTile, or DYNAMIC for a view whose used rows and columns are given at run time.
  template <int32_t kUsed>
  using Matrix = pto::Tile<pto::TileType::Mat, Half, kTile, kTile, pto::BLayout::ColMajor, kUsed, kUsed,
                           pto::SLayout::RowMajor, 512>;
  template <int32_t kUsed>
  using TransposedMatrix = pto::Tile<pto::TileType::Mat, Half, kTile, kTile, pto::BLayout::RowMajor, kUsed, kUsed,
                                     pto::SLayout::ColMajor, 512>;
  using Sum = pto::TileAcc<float, kTile, kTile>;

  static constexpr uint32_t kBlockBytes = kTileElements * kHalfBytes;
  static constexpr uint32_t kSumBytes = kTileElements * kFloatBytes;
  static constexpr int32_t kOwnBlocks = 2 * kDimBlocks;
  static constexpr int32_t kStagedPairs = 6;
  static_assert((kOwnBlocks + 2 * kStagedPairs) * kBlockBytes <= 512 * kKiB, "L1 holds 512 KiB");

  AICORE static uint32_t own_address(int32_t own_index) { return own_index * kBlockBytes; }
  AICORE static uint32_t left_address(int32_t pair) { return (kOwnBlocks + 2 * pair) * kBlockBytes; }
  AICORE static uint32_t right_address(int32_t pair) { return left_address(pair) + kBlockBytes; }

  // A short block leaves the rest of its buffer as it was. Where a product sums over that rest, it must be zeros.
  AICORE void clear(uint32_t address) {
    load(address, Block{zeros_, kTile, kTile, kTile});
    finish_pipe<PIPE_MTE2>();
  }

  AICORE static void load(uint32_t address, const Block& block) {
    if (block.rows <= 0) return;
    auto tile = tile_at<Matrix<pto::DYNAMIC>>(address, block.rows, block.columns);
    auto global = global_view<Half>(block);
    TLOAD(tile, global);
  }

  AICORE static void load_transposed(uint32_t address, const Block& block) {
    using ColumnMajorStride = pto::Stride<1, 1, 1, 1, pto::DYNAMIC>;
    if (block.rows <= 0) return;
    auto tile = tile_at<TransposedMatrix<pto::DYNAMIC>>(address, block.columns, block.rows);
    pto::GlobalTensor<Half, BlockShape, ColumnMajorStride, pto::Layout::DN> global(
        global_pointer<Half>(block.address), BlockShape(block.columns, block.rows), ColumnMajorStride(block.stride));
    TLOAD(tile, global);
  }

  // Adds the product of the L1 block at `left_in_l1` and the pair's right block to the sum, and frees the pair.
  template <class RightMatrix>
  AICORE void multiply(uint32_t left_in_l1, int32_t pair) {
    auto left_matrix = tile_at<Matrix<kTile>>(left_in_l1);
    auto right_matrix = tile_at<RightMatrix>(right_address(pair));
    staged_.publish(pair);

    const int32_t buffer = operands_.acquire();
    auto left = tile_at<pto::TileLeft<Half, kTile, kTile>>(buffer * kBlockBytes);
    auto right = tile_at<pto::TileRight<Half, kTile, kTile>>(buffer * kBlockBytes);
    TEXTRACT(left, left_matrix, 0, 0);
    TEXTRACT(right, right_matrix, 0, 0);
    staged_.release(pair);
    operands_.publish(buffer);

    auto sum = tile_at<Sum>(sum_ * kSumBytes);
    if (sum_is_empty_) {
      TMATMUL(sum, left, right);
    } else {
      finish_pipe<PIPE_M>();
      TMATMUL_ACC(sum, sum, left, right);
    }
    sum_is_empty_ = false;
    operands_.release(buffer);
  }

  uint64_t zeros_;
  Ring<PIPE_MTE2, PIPE_M, 1> own_;  // Freed by M, as the staged pairs take all the events between MTE2 and MTE1.
  Ring<PIPE_MTE2, PIPE_MTE1, kStagedPairs> staged_;
  Ring<PIPE_MTE1, PIPE_M, 2> operands_;
  Ring<PIPE_M, PIPE_FIX, 2> sums_;
  int32_t sum_ = 0;
  bool sum_is_empty_ = true;
};

}  // namespace flashmask
