// The small launch before the backward pass: each row's delta, which is the dot product of dO and O.
#pragma once

#include "vector_unit.h"

namespace flashmask {

class Deltas {
 public:
  AICORE Deltas(const LaunchArgs& args, VectorUnit& unit) : args_(args), unit_(unit) {}

  // Computes this core's share. The vector cores take blocks of kCoreRows queries of one head in turn.
  AICORE void run(int32_t core, int32_t cores) {
    const int32_t blocks_per_head = (args_.queries + kCoreRows - 1) / kCoreRows;
    const int64_t blocks = static_cast<int64_t>(args_.batch) * args_.heads * blocks_per_head;
    for (int64_t block = core; block < blocks; block += cores) {
      const int32_t head_of_all = static_cast<int32_t>(block / blocks_per_head);
      const int32_t first_row = static_cast<int32_t>(block % blocks_per_head) * kCoreRows;
      compute_block(Head{head_of_all / args_.heads, head_of_all % args_.heads}, first_row);
    }
  }

 private:
  AICORE void compute_block(Head head, int32_t first_row) {
    auto deltas = tile_at<Row<kCoreRows>>(kRowSums);
    auto part = tile_at<Row<kCoreRows>>(kRowScratch);
    ORDERED(TEXPANDS(deltas, 0.0f));
    for (int32_t dims = 0; dims < dim_blocks(args_.out); ++dims) {
      sum_products(kRowScratch, head, first_row, dims);
      ORDERED(TADD(deltas, deltas, part));
    }

    const Buffer outgoing = unit_.outgoing.acquire();
    auto copy = tile_at<Row<kCoreRows>>(outgoing.address);
    ORDERED(TMULS(copy, deltas, 1.0f));
    const Block block = float_block(statistics_of(args_, args_.deltas, head), args_.queries, first_row, kCoreRows);
    unit_.store_outgoing<float, 1, kCoreRows>(block, outgoing);
  }

  // Puts each row's sum of dO * O, over one block of dims, at `destination`. It uses both outgoing slabs as scratch.
  AICORE void sum_products(uint32_t destination, Head head, int32_t first_row, int32_t dims) {
    const TokenTensor& grad_out = args_.by_queries.own[1];
    const Buffer first = unit_.outgoing.acquire();
    const Buffer second = unit_.outgoing.acquire();
    load_as_floats(first.address, grad_out, head, first_row, dims);
    load_as_floats(second.address, args_.out, head, first_row, dims);
    auto products = tile_at<Slab<>>(first.address);
    auto out = tile_at<Slab<>>(second.address);
    ORDERED(TMUL(products, products, out));

    const int32_t columns = smaller(kTile, grad_out.dim - dims * kTile);
    auto used_products = tile_at<PartOfRows<float, kCoreRows, kTile>>(first.address, kCoreRows, columns);
    auto scratch = tile_at<PartOfRows<float, kCoreRows, kTile>>(second.address, kCoreRows, columns);
    auto sums = tile_at<Column<kCoreRows>>(destination);
    ORDERED(TROWSUM(sums, used_products, scratch));
    give_back(first);
    give_back(second);
  }

  // Frees an outgoing slab that holds nothing to store.
  AICORE void give_back(Buffer scratch) {
    unit_.outgoing.publish(scratch);
    unit_.outgoing.release(scratch);
  }

  AICORE void load_as_floats(uint32_t destination, const TokenTensor& tensor, Head head, int32_t first_row,
                             int32_t dims) {
    const Block block = token_block(tensor, head, first_row, kCoreRows, dims);
    const Buffer incoming = unit_.incoming.acquire();
    auto floats = tile_at<Slab<>>(destination);
    if (tensor.element_bytes == kFloatBytes) {
      auto loaded = tile_at<Slab<>>(incoming.address);
      load_block<float, kCoreRows, kTile>(incoming.address, block);
      unit_.incoming.publish(incoming);
      ORDERED(TMULS(floats, loaded, 1.0f));
    } else {
      auto loaded = tile_at<Slab<1, Half>>(incoming.address);
      load_block<Half, kCoreRows, kTile>(incoming.address, block);
      unit_.incoming.publish(incoming);
      ORDERED(TCVT(floats, loaded, pto::RoundMode::CAST_NONE));
    }
    unit_.incoming.release(incoming);
  }

  const LaunchArgs& args_;
  VectorUnit& unit_;
};

}  // namespace flashmask
