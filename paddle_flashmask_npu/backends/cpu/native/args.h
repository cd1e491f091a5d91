// The records that Python hands over. Strides count elements.
//
// structs.py declares the same records, and compares them with args_layout.h when it loads the library.
// So a new field goes in all three files.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>
#include <cstring>

namespace flashmask {

enum class Dtype : int64_t { kFloat32, kBFloat16, kFloat16 };

// A [batch, tokens, heads, dim] tensor in the caller's memory.
struct TensorView {
  char* data;
  Dtype dtype;
  int64_t batch_stride;
  int64_t token_stride;
  int64_t head_stride;
  int64_t dim_stride;

  int element_size() const { return dtype == Dtype::kFloat32 ? 4 : 2; }

  // The size in bytes of a contiguous tensor with this many batch rows.
  int64_t bytes(int64_t batch) const { return batch * batch_stride * element_size(); }

  // The address of the `dim` numbers of one token's head.
  char* row(int64_t batch, int64_t token, int64_t head) const {
    return data + (batch * batch_stride + token * token_stride + head * head_stride) * element_size();
  }
};

// What every pass is given.
struct PassArgs {
  int64_t batch;
  int64_t queries;
  int64_t keys;
  int64_t heads;
  int64_t kv_heads;
  int64_t dim;
  int64_t value_dim;
  double scale;
  int64_t threads;
  const int32_t* interrupt;  // Null, or a flag that another thread sets to end the pass early.
  TensorView query;          // [batch, queries, heads, dim]
  TensorView key;            // [batch, keys, kv_heads, dim]
  TensorView value;          // [batch, keys, kv_heads, value_dim]
  TensorView out;            // [batch, queries, heads, value_dim]
  float* lse;                // [batch, heads, queries], or null if a forward pass need not write it

  // q.k can overflow where scale * q.k does not. So the scale is applied in two factors. The queries are multiplied
  // by a power of two as they are loaded, which rounds nothing, and the products by the rest: 0.1 = 1/16 * 1.6.
  float query_scale() const {
    float power = float(scale);
    uint32_t bits;
    std::memcpy(&bits, &power, sizeof bits);
    bits &= 0x7F800000;  // The exponent alone.
    std::memcpy(&power, &bits, sizeof bits);
    return std::clamp(power, FLT_MIN, 1.f);
  }
  float qk_scale() const { return float(scale) / query_scale(); }

  int64_t heads_per_kv_head() const { return heads / kv_heads; }
  int64_t lse_index(int64_t batch_row, int64_t row, int64_t head) const {
    return (batch_row * heads + head) * queries + row;
  }
  bool interrupted() const { return interrupt && __atomic_load_n(interrupt, __ATOMIC_RELAXED); }
};

// The gradients of a backward pass. That of `out` is given. The other three are contiguous, and to be filled.
struct GradArgs {
  TensorView out;
  TensorView query;
  TensorView key;
  TensorView value;
};

// A FlashMask of few runs: row i sees key j if starts[..., run, j] <= i < ends[..., run, j] for some run.
// The kernel compares these bounds with rows, and never indexes with one unclamped.
struct MaskArgs {
  const int32_t* starts;  // [batch, heads, runs, keys]
  const int32_t* ends;    // [batch, heads, runs, keys]
  int64_t batch;
  int64_t heads;
  int64_t runs;
  int64_t visible_pairs;
};

// The live tiles of a block mask, of a mask of many runs, or of both. It is a TileList, which masks/tile_list.py
// describes, and tile_table.h reads it.
struct TableArgs {
  const int64_t* first;    // [batch * heads * strips + 1]: where each strip's entries begin.
  const int32_t* tile;     // [live_tiles]: each entry's place in its strip, ascending.
  const int32_t* pattern;  // [live_tiles]: an index into `bits`, or -1 for a whole tile. Null if all are whole.
  const uint32_t* bits;    // [patterns, 128 keys, 4 words]: bit i of word w says that row 32 * w + i sees the key.
  int64_t batch;
  int64_t heads;
  int64_t live_tiles;
};

// All that changes a score or a weight, besides the mask. A term is off when its pointer, cap or probability is zero.
// A stride is 0 along an axis that broadcasts.
struct ScoreTerms {
  // Where this call's rows and keys lie in the whole sequence.
  const int32_t* rows;      // [queries]
  const int32_t* columns;   // [keys]
  const int32_t* diagonal;  // [queries]: the column from which ALiBi measures each row's distances.
  int64_t first_head;

  double softcap;

  const float* bias;  // [batch, heads, queries, keys]
  float* grad_bias;   // Zeroed, with the bias's strides.
  int64_t bias_batch_stride;
  int64_t bias_head_stride;
  int64_t bias_row_stride;
  int64_t bias_key_stride;

  const float* slopes;  // [batch, heads]
  int64_t slopes_batch_stride;
  int64_t alibi_sqrt;
  const int32_t* origins;  // Null, or [batch, heads, queries]: distances that cost nothing (distant_rows.py).
  int64_t origins_batch_stride;
  int64_t origins_head_stride;

  double dropout;  // The probability. dropout.py defines the next three.
  int64_t dropout_threshold;
  int64_t dropout_row_key;
  int64_t dropout_column_key;

  // The factor on the weights that dropout keeps.
  float dropout_scale() const { return float(1 / (1 - dropout)); }
};

// NSA's choice of key blocks, for a batch of one row.
struct SelectionArgs {
  const int32_t* block_indices;  // [queries, kv_heads, blocks_per_row], counted from first_key; negative if unused.
  const int32_t* first_key;      // [queries]: where each row's document begins.
  const int32_t* key_limit;      // [queries]: each row sees only the keys below this.
  int64_t blocks_per_row;
  int64_t block_size;
};

}  // namespace flashmask
