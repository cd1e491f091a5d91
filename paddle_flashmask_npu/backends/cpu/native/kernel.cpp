// FlashAttention on the CPU, under a FlashMask. This file is the library's C interface, and the place to start
// reading. The library links to neither Paddle nor Python.
//
// The words
//
//   slot     One query row of one head. The heads that share keys and a mask form a *bundle*, whose slots are
//            numbered row by row. With two heads: slot 0 = (row 0, head 0), 1 = (row 0, head 1), 2 = (row 1, head 0).
//   run      An interval of rows that see one key. A mask is a few runs for each key, and perhaps a *table* of live
//            tiles that hides more.
//   lane     One of the kLanes floats of a vector register: 4, 8 or 16, by the instruction set.
//   panel    kPanel slots or keys, side by side in the lanes of a few vectors.
//   block    The panels that one task owns. Their results stay in its scratch until it ends.
//   tile     A piece of the other side, which streams past the block, and is converted to float32 once for all of it.
//   grid     The scores of one panel against one tile: a *line* for each of the tile's tokens, across the lanes.
//   pack     32 bits of a matrix product's operand: one float32, or two bfloat16 in the avx512_bf16 build.
//
// The picture, for the forward pass with AVX2 (kLanes = 8, kPanel = 24) under a causal mask
//
//                    <------------------------- one task's block of slots ------------------------->
//                    <-------- panel 0 -------> <-------- panel 1 -------> <-------- panel 2 ------->
//                     vector   vector   vector
//                   +--------+--------+--------+--------------------------+--------------------------+
//             key 0 |########|########|########|##########################|##########################| <- a line
//   tile 0,     ... |   #####|########|########|##########################|##########################|
//   up to       ... |        |    ####|########|######### a grid #########|##########################|
//   kKeyTile    ... |        |        |     ###|##########################|##########################|
//   keys        ... +--------+--------+--------+       ###################|##########################|
//           key 191 |  ^ a lane: one slot      |                 #########|##########################|
//                   +--------------------------+--------------------------+--------------------------+
//   tile 1      ... |         skipped          |         skipped          |         #################|
//
//   A grid is trimmed to the lines that its panel sees (panel 0). One with no hidden pair never reads the mask
//   (panel 2). The backward pass swaps the sides: a block holds keys, and tiles of kQueryTile slots stream past it.
//   Either way, whatever a task sums over runs down the lines, so softmax needs no sum across lanes.
//
// The files
//
//   args.h, args_layout.h                      what Python hands over, and the table by which Python checks it
//   forward.h, forward_tiles.h                 the forward pass: its tasks, then its arithmetic
//   backward.h, backward_tiles.h               the backward pass, likewise
//   query_tile.h, query_gradient.h             its queries' side; and bias_gradient.h
//   one_query.h                                the forward pass for one query, which is bound by memory
//   selected.h                                 NSA's selected attention, on the same arithmetic
//   mask.h, tile_table.h                       all that knows how runs, and the table, are stored
//   key_order.h                                which keys share a tile or a panel
//   bundles.h, tokens.h, scores.h              lists of slots and keys, and the score terms on a grid
//   matrix.h, operands.h                       the matrix product, and the layouts that it reads
//   threads.h, turns.h                         sharing out tasks, and keeping their sums in one order
//   pages.h                                    the first touch of fresh results
//   vector.h                                   all that knows the instruction set
//   functions.h, rows.h, buffer.h, range.h     exp and tanh; reading and writing tensors; scratch; integers
#include "args_layout.h"
#include "backward.h"
#include "forward.h"
#include "one_query.h"
#include "selected.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#define FLASHMASK_EXPORT extern "C" __attribute__((visibility("default")))

using namespace flashmask;

namespace {

// Runs a pass, and returns 0, or 1 if memory ran out. No exception may reach a C caller.
template <class Pass>
int status_of(Pass pass) {
  try {
    [[maybe_unused]] const VectorScope scope;
    pass();
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

}  // namespace

// Fills args->out and args->lse. `table` is null for a mask of few runs with no block mask, and `terms` for a call with
// no score term and no dropout.
FLASHMASK_EXPORT int flashmask_forward(const PassArgs* args, const MaskArgs* mask, const TableArgs* table,
                                       const ScoreTerms* terms) {
  return status_of([&] {
    if (!table && OneQueryPass::suits(*args, *mask) && OneQueryPass(*args, *mask, terms).compute()) return;
    ForwardPass(*args, *mask, table, terms).compute();
  });
}

// Reads args->out and args->lse, and fills the gradients of the query, the key, the value and perhaps the bias.
FLASHMASK_EXPORT int flashmask_backward(const PassArgs* args, const GradArgs* grads, const MaskArgs* mask,
                                        const TableArgs* table, const ScoreTerms* terms) {
  return status_of([&] { BackwardPass(*args, *grads, *mask, table, terms).compute(); });
}

// The same two passes for NSA, in which each row attends to the blocks of keys that it lists.
FLASHMASK_EXPORT int flashmask_selected_forward(const PassArgs* args, const SelectionArgs* selection) {
  return status_of([&] { selected_forward(*args, *selection); });
}

FLASHMASK_EXPORT int flashmask_selected_backward(const PassArgs* args, const GradArgs* grads,
                                                 const SelectionArgs* selection) {
  return status_of([&] { SelectedBackwardPass(*args, *grads, *selection).compute(); });
}

// Returns the layout of every record, as a table that ends in an entry with no name.
FLASHMASK_EXPORT const FieldLayout* flashmask_field_layouts() { return kFieldLayouts; }

// Returns how many of AVX2, AVX-512 and its BF16 extension, in that order, to use on this processor.
// Ask the plain build, which is the only one that is sure to run.
FLASHMASK_EXPORT int flashmask_wider_instruction_sets() {
#if defined(__x86_64__)
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C);
  if (!has_avx2) return 0;

  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!has_avx512) return 1;

  constexpr unsigned kBFloat16Bit = 1 << 5;
  const bool has_bfloat16 = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & kBFloat16Bit);
  // Intel's bfloat16 dot product is reported to be slower than its float32 multiply-add.
  return has_bfloat16 && __builtin_cpu_is("amd") ? 3 : 2;
#else
  return 0;
#endif
}
