// The layout of the records in args.h, as the compiler made it. Python compares its own with this, field by field.
#pragma once

#include <cstddef>
#include <type_traits>

#include "args.h"

namespace flashmask {

struct FieldLayout {
  const char* name;  // "PassArgs.batch", or "PassArgs" for the record as a whole.
  const char* kind;
  int64_t offset;
  int64_t size;
};

template <class Field>
constexpr const char* kind_of() {
  if (std::is_pointer_v<Field>) return "address";
  if (std::is_floating_point_v<Field>) return "float";
  if (std::is_class_v<Field>) return "record";
  return "integer";
}

// clang-format off
#define FLASHMASK_RECORD(Record) {#Record, kind_of<Record>(), 0, sizeof(Record)}
#define FLASHMASK_FIELD(Record, field) \
  {#Record "." #field, kind_of<decltype(Record::field)>(), offsetof(Record, field), sizeof(Record::field)}
// clang-format on

constexpr FieldLayout kFieldLayouts[] = {
    FLASHMASK_RECORD(TensorView),
    FLASHMASK_FIELD(TensorView, data),
    FLASHMASK_FIELD(TensorView, dtype),
    FLASHMASK_FIELD(TensorView, batch_stride),
    FLASHMASK_FIELD(TensorView, token_stride),
    FLASHMASK_FIELD(TensorView, head_stride),
    FLASHMASK_FIELD(TensorView, dim_stride),

    FLASHMASK_RECORD(PassArgs),
    FLASHMASK_FIELD(PassArgs, batch),
    FLASHMASK_FIELD(PassArgs, queries),
    FLASHMASK_FIELD(PassArgs, keys),
    FLASHMASK_FIELD(PassArgs, heads),
    FLASHMASK_FIELD(PassArgs, kv_heads),
    FLASHMASK_FIELD(PassArgs, dim),
    FLASHMASK_FIELD(PassArgs, value_dim),
    FLASHMASK_FIELD(PassArgs, scale),
    FLASHMASK_FIELD(PassArgs, threads),
    FLASHMASK_FIELD(PassArgs, interrupt),
    FLASHMASK_FIELD(PassArgs, query),
    FLASHMASK_FIELD(PassArgs, key),
    FLASHMASK_FIELD(PassArgs, value),
    FLASHMASK_FIELD(PassArgs, out),
    FLASHMASK_FIELD(PassArgs, lse),

    FLASHMASK_RECORD(GradArgs),
    FLASHMASK_FIELD(GradArgs, out),
    FLASHMASK_FIELD(GradArgs, query),
    FLASHMASK_FIELD(GradArgs, key),
    FLASHMASK_FIELD(GradArgs, value),

    FLASHMASK_RECORD(MaskArgs),
    FLASHMASK_FIELD(MaskArgs, starts),
    FLASHMASK_FIELD(MaskArgs, ends),
    FLASHMASK_FIELD(MaskArgs, batch),
    FLASHMASK_FIELD(MaskArgs, heads),
    FLASHMASK_FIELD(MaskArgs, runs),
    FLASHMASK_FIELD(MaskArgs, visible_pairs),

    FLASHMASK_RECORD(TableArgs),
    FLASHMASK_FIELD(TableArgs, first),
    FLASHMASK_FIELD(TableArgs, tile),
    FLASHMASK_FIELD(TableArgs, pattern),
    FLASHMASK_FIELD(TableArgs, bits),
    FLASHMASK_FIELD(TableArgs, batch),
    FLASHMASK_FIELD(TableArgs, heads),
    FLASHMASK_FIELD(TableArgs, live_tiles),

    FLASHMASK_RECORD(ScoreTerms),
    FLASHMASK_FIELD(ScoreTerms, rows),
    FLASHMASK_FIELD(ScoreTerms, columns),
    FLASHMASK_FIELD(ScoreTerms, diagonal),
    FLASHMASK_FIELD(ScoreTerms, first_head),
    FLASHMASK_FIELD(ScoreTerms, softcap),
    FLASHMASK_FIELD(ScoreTerms, bias),
    FLASHMASK_FIELD(ScoreTerms, grad_bias),
    FLASHMASK_FIELD(ScoreTerms, bias_batch_stride),
    FLASHMASK_FIELD(ScoreTerms, bias_head_stride),
    FLASHMASK_FIELD(ScoreTerms, bias_row_stride),
    FLASHMASK_FIELD(ScoreTerms, bias_key_stride),
    FLASHMASK_FIELD(ScoreTerms, slopes),
    FLASHMASK_FIELD(ScoreTerms, slopes_batch_stride),
    FLASHMASK_FIELD(ScoreTerms, alibi_sqrt),
    FLASHMASK_FIELD(ScoreTerms, origins),
    FLASHMASK_FIELD(ScoreTerms, origins_batch_stride),
    FLASHMASK_FIELD(ScoreTerms, origins_head_stride),
    FLASHMASK_FIELD(ScoreTerms, dropout),
    FLASHMASK_FIELD(ScoreTerms, dropout_threshold),
    FLASHMASK_FIELD(ScoreTerms, dropout_row_key),
    FLASHMASK_FIELD(ScoreTerms, dropout_column_key),

    FLASHMASK_RECORD(SelectionArgs),
    FLASHMASK_FIELD(SelectionArgs, block_indices),
    FLASHMASK_FIELD(SelectionArgs, first_key),
    FLASHMASK_FIELD(SelectionArgs, key_limit),
    FLASHMASK_FIELD(SelectionArgs, blocks_per_row),
    FLASHMASK_FIELD(SelectionArgs, block_size),

    {nullptr, nullptr, 0, 0},
};

}  // namespace flashmask
