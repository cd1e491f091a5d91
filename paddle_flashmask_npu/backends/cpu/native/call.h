// What Python hands over; records.py writes these layouts. Every field takes 8 bytes, and strides count elements.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>
#include <cstring>

namespace flashmask {

enum class Dtype : int64_t { kFloat32, kBFloat16, kFloat16 };

// [batch, tokens, heads, dim].
struct Tensor {
  char* data;
  Dtype dtype;
  int64_t batch_stride, token_stride, head_stride, dim_stride;

  int element_size() const { return dtype == Dtype::kFloat32 ? 4 : 2; }
  char* row(int64_t batch, int64_t token, int64_t head) const {
    return data + (batch * batch_stride + token * token_stride + head * head_stride) * element_size();
  }
};

struct Call {
  int64_t batch, queries, keys, heads, kv_heads, dim, value_dim;
  double scale;
  int64_t threads;
  const int32_t* interrupt;  // Null, or a flag that another thread sets to end the call early.
  Tensor query, key, value, out;
  float* lse;  // [batch, heads, queries]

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

  int64_t group() const { return heads / kv_heads; }
  int64_t lse_index(int64_t b, int64_t row, int64_t head) const { return (b * heads + head) * queries + row; }
  bool interrupted() const { return interrupt && __atomic_load_n(interrupt, __ATOMIC_RELAXED); }
};

struct Gradients {
  Tensor out;                // Given.
  Tensor query, key, value;  // To be filled; contiguous.
};

// Runs of visible rows, as FlashMask stores them. The kernel compares them with rows and never indexes with
// them unclamped.
struct Mask {
  const int32_t *starts, *ends;  // [batch, heads, runs, keys]
  int64_t batch, heads, runs, visible_pairs;
};

// Each term is off when its pointer, cap or probability is zero.
struct Terms {
  const int32_t *rows, *columns, *diagonal;  // Global positions.
  double softcap;
  const float* bias;
  float* grad_bias;  // Zeroed, with the bias's strides.
  int64_t bias_strides[4];
  const float* slopes;
  int64_t slopes_batch_stride, alibi_sqrt;
  const int32_t* origins;  // Null, or [batch, heads, queries]; see backends/distant_rows.py.
  int64_t origins_batch_stride, origins_head_stride;
  const uint8_t* blocks;
  int64_t blocks_batch_stride, blocks_head_stride, blocks_row_stride, heads_per_blocks_head;
  double dropout;
  int64_t threshold, row_key, column_key, first_head;

  float dropout_boost() const { return float(1 / (1 - dropout)); }
};

// NSA's choice of key blocks, as backends/selection.py describes it.
struct Selection {
  const int32_t *blocks, *first_key, *key_limit;
  int64_t count, block_size;
};

}  // namespace flashmask
