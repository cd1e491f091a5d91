// What the operators' documentation and their tiling code forbid. Where the two differ, the narrower one holds.
#include <algorithm>

#include "attention.h"

namespace fake {
namespace {

constexpr int64_t kMillion = 1 << 20;
constexpr int64_t kBlockBytes = 32;

// The kernels copy a tile of a mask, a bias or a dropout mask row by row, and hold the gap from one row to the next in
// 16 bits. The gap counts blocks where `in_blocks`, and bytes otherwise. CANN doesn't check it, and reads other rows.
void check_row_stride(const char* name, int64_t row_bytes, bool in_blocks) {
  int64_t limit = (in_blocks ? kBlockBytes : 1) << 16;
  REQUIRE(row_bytes <= limit, "a row of %s has %ld bytes, and its 16-bit stride reaches %ld", name, row_bytes, limit);
}

void find_sequences(aclOpExecutor& call, Attention& a) {
  const auto& given = a.given;
  int64_t batch = a.tensors.query.shape[0], queries = a.tensors.query.shape[1], keys = a.tensors.key.shape[1];
  REQUIRE((given.layout == std::string("TND")) == given.varlen, "layout TND is for the variable-length calls alone");
  REQUIRE(queries <= kMillion && keys <= kMillion, "%ld queries and %ld keys: the limit is 1M", queries, keys);
  if (given.varlen) {
    Ints query_ends = call.ints(given.query_ends, "actualSeqQLen");
    a.sequences = packed_sequences(query_ends, call.ints(given.key_ends, "actualSeqKvLen"), queries, keys);
  }
  for (int64_t b = 0; !given.varlen && b < batch; ++b) {
    a.sequences.push_back({{b * queries, (b + 1) * queries}, {b * keys, (b + 1) * keys}});
  }
  size_t limit = given.varlen ? (given.prefix ? 1024 : 2048) : (given.prefix ? 2048 : 2 * kMillion);
  if (given.cann_8_0 && given.prefix) limit = 32;
  REQUIRE(a.sequences.size() <= limit, "%zu sequences: the limit is %zu", a.sequences.size(), limit);
  bool found = false;
  for (size_t s = 0; s < a.sequences.size(); ++s) {
    auto [rows, columns] = a.sequences[s];
    a.longest_queries = std::max(a.longest_queries, rows.size());
    a.longest_keys = std::max(a.longest_keys, columns.size());
    a.pairs += rows.size() * columns.size();
    if (rows.size() && (given.mode == kLastIsBand || !found)) a.band_sequence = s, found = true;
  }
}

void check_scalars(const Attention& a) {
  const auto& given = a.given;
  auto [heads, key_heads, dim, value_dim] = sizes_of(a.tensors);
  REQUIRE(heads <= 256, "%ld heads: the limit is 256", heads);
  REQUIRE(dim <= 512, "head dim %ld: the limit is 512", dim);
  REQUIRE(!given.cann_8_0 || value_dim == dim, "CANN 8.0 needs equal head dims, not %ld and %ld", dim, value_dim);
  REQUIRE(given.keep > 0 && given.keep <= 1, "keepProb is %g, outside (0, 1]", given.keep);
  REQUIRE(0 <= given.inner_precise && given.inner_precise <= 2, "innerPrecise is %ld", given.inner_precise);
  REQUIRE(0 <= given.pse_type && given.pse_type <= kRootAlibi, "pseType is %ld", given.pse_type);
  bool known = given.varlen ? given.mode <= kFirstIsBand && given.mode != kPrefixMask : given.mode <= kPrefix;
  REQUIRE(given.mode >= 0 && known, "sparseMode %ld doesn't exist in layout %s", given.mode, given.layout);
  for (int64_t tokens : {given.before, given.after}) {
    REQUIRE(INT32_MIN < tokens && tokens <= INT32_MAX, "preTokens or nextTokens is %ld, beyond 32 bits", tokens);
  }
}

void check_mask_shape(const Attention& a) {
  REQUIRE(a.mask.dtype == kBool || a.mask.dtype == kUint8, "attenMask has dtype %d, not bool or uint8", a.mask.dtype);
  if (!a.has_dense_mask()) return a.mask.expect({a.given.mode == kPrefix ? 3072 : 2048, 2048}, a.mask.dtype);
  int64_t batch = a.sequences.size(), rows = a.longest_queries, columns = a.longest_keys;
  auto is = [&](const Ints& shape) { return a.mask.shape == shape; };
  bool shared = is({rows, columns}) || is({1, 1, rows, columns});
  bool own = is({batch, 1, rows, columns}) || is({batch, a.given.heads, rows, columns});
  REQUIRE(a.given.varlen ? shared : own || (shared && (a.given.mode != kPrefixMask || batch == 1)),
          "attenMask has shape %s, which doesn't fit %ld %s sequences of up to %ld by %ld", show(a.mask.shape).c_str(),
          batch, a.given.varlen ? "packed" : "batched", rows, columns);
  // BoolCopyIn in kernel/util.h, and 8.0.0's CopyInAttenMaskBool in backward, which always counts bytes.
  check_row_stride("attenMask", columns, !a.given.backward && columns % kBlockBytes == 0);
}

void check_batched_window(const Attention& a) {
  if (a.given.mode != kWindowedMask && a.given.mode != kBand) return;
  int64_t shift = a.given.mode == kBand ? a.longest_keys - a.longest_queries : 0;
  int64_t before = a.given.before - shift, after = a.given.after + shift;  // from the top left
  REQUIRE(before + after >= 0 && -before < a.longest_keys && -after < a.longest_queries,
          "preTokens %ld and nextTokens %ld leave nothing visible", a.given.before, a.given.after);
}

void check_packed_window(const Attention& a, size_t s) {
  int64_t rows = a.sequences[s].queries.size(), columns = a.sequences[s].keys.size();
  int64_t mode = a.given.mode, before = a.given.before, after = a.given.after;
  auto require = [&](bool holds, const char* rule) {
    REQUIRE(holds, "sparseMode %ld needs %s, but preTokens is %ld, nextTokens %ld, and sequence %zu is %ld by %ld",
            mode, rule, before, after, s, rows, columns);
  };
  bool band = mode == kBand || (mode >= kLastIsBand && s == a.band_sequence);
  if (mode == kBottomRightCausal || mode == kLastIsBand) require(rows <= columns, "Sq <= Skv");
  if (mode == kWindowedMask) {
    require(after >= 0 && before + after >= 0, "nextTokens >= max(0, -preTokens)");
    require(rows == 0 || rows <= columns + before, "Sq <= Skv + preTokens");
    require(!a.given.backward || -before <= columns, "-preTokens <= Skv in backward");
  }
  if (band) {
    require(before >= 0 && before + after >= 0, "preTokens >= max(0, -nextTokens)");
    require(rows == 0 || rows - after <= columns, "Sq - nextTokens <= Skv");
    require(!a.given.backward || -after <= columns, "-nextTokens <= Skv in backward");
    require(mode == kBand || before >= columns, "preTokens >= Skv");
    require(mode != kLastIsBand || after <= 0, "nextTokens <= 0");
  }
  if (a.given.backward && (band || mode == kWindowedMask)) {
    require(before + after > 0, "preTokens + nextTokens > 0 in backward");
  }
}

void check_prefix(const Attention& a) {
  REQUIRE(a.prefix.size() == a.sequences.size(), "prefix has %zu values for %zu sequences", a.prefix.size(),
          a.sequences.size());
  for (size_t s = 0; s < a.prefix.size(); ++s) {
    int64_t most = a.sequences[s].keys.size(), least = std::max<int64_t>(0, most - a.sequences[s].queries.size());
    REQUIRE(least <= a.prefix[s] && a.prefix[s] <= most, "prefix[%zu] is %ld, outside [%ld, %ld]", s, a.prefix[s],
            least, most);
  }
}

void check_mask(const Attention& a) {
  check_mask_shape(a);
  if (!a.given.varlen) check_batched_window(a);
  for (size_t s = 0; a.given.varlen && s < a.sequences.size(); ++s) check_packed_window(a, s);
  if (a.given.mode == kPrefix || a.given.mode == kPrefixMask) check_prefix(a);
}

void check_slopes(Attention& a) {
  a.pse_form = Pse::kSlopes;
  a.pse_is_shared = a.pse.rank() == 1;
  a.pse.expect(a.pse_is_shared ? Ints{a.given.heads} : Ints{int64_t(a.sequences.size()), a.given.heads}, kFloat32);
  for (size_t s = 0; s < a.sequences.size(); ++s) {
    int64_t rows = a.sequences[s].queries.size(), columns = a.sequences[s].keys.size();
    int64_t cut = a.given.mode == kFirstIsBand && s == 0 ? a.alibi_shift : 0;
    REQUIRE(rows - cut == columns, "pseType %ld needs Sq == Skv, but sequence %zu is %ld by %ld", a.given.pse_type, s,
            rows, columns);
  }
}

void check_last_rows(const Attention& a) {
  int64_t mode = a.given.mode;
  bool causal = mode == kTopLeftCausal || mode == kBottomRightCausal ||
                ((mode == kWindowedMask || mode == kBand) && a.given.after == 0 && a.given.before >= a.longest_keys);
  REQUIRE(a.mask && causal, "a pse of 1024 rows is taken as compressed ALiBi, which needs a causal mask");
  for (auto [rows, columns] : a.sequences) REQUIRE(rows.size() == columns.size(), "compressed ALiBi needs Sq == Skv");
}

void check_bias(Attention& a) {
  const Ints& shape = a.pse.shape;
  int64_t batch = a.sequences.size(), heads = a.given.heads, rows = a.longest_queries, columns = a.longest_keys;
  a.pse.expect(shape, a.tensors.query.dtype);
  auto is = [&](int64_t first, int64_t third) { return shape == Ints{first, heads, third, columns}; };
  if ((a.given.varlen || rows > kLastRows) && (is(1, kLastRows) || is(batch, kLastRows))) {
    a.pse_form = Pse::kLastRows;
    check_last_rows(a);
  } else if (!a.given.varlen) {
    a.pse_form = is(1, rows) || is(batch, rows) ? Pse::kEveryRow : is(batch, 1) ? Pse::kOneRow : Pse::kNone;
  } else if (a.pse.rank() > 0 && shape[0] == a.pse.count()) {
    // The two directions disagree on a packed bias. Forward also reads the last axis but one as a count of rows.
    REQUIRE(a.given.backward ? a.pse.rank() == 1 : a.pse.rank() > 1 && shape[shape.size() - 2] != kLastRows,
            "a packed pse must be [n, 1, 1] forward and [n] backward, not %s", show(shape).c_str());
    if (shape[0] == heads * a.sequences.back().keys.end) a.pse_form = Pse::kOneRow;
    if (shape[0] == heads * a.pairs) a.pse_form = Pse::kEveryRow;
  }
  REQUIRE(a.pse_form != Pse::kNone, "pse has shape %s, which doesn't fit this call", show(shape).c_str());
  a.pse_is_shared = shape[0] == 1;
  // DataCopyInCommon in kernel/pse.h, which counts blocks for multiples of 16 keys in every dtype.
  for (size_t s = 0; a.pse_form != Pse::kOneRow && s < a.sequences.size(); ++s) {
    int64_t keys = a.pse_form == Pse::kLastRows ? columns : a.sequences[s].keys.size();
    check_row_stride("pse", keys * (a.pse.dtype == kFloat32 ? 4 : 2), keys % 16 == 0);
  }
}

void check_pse(aclOpExecutor& call, Attention& a) {
  auto query_start = call.optional_ints(a.given.query_start, "qStartIdx");
  auto key_start = call.optional_ints(a.given.key_start, "kvStartIdx");
  if (query_start || key_start) {
    REQUIRE(query_start && key_start && query_start->size() == 1 && key_start->size() == 1,
            "qStartIdx and kvStartIdx hold one value each, and one is ignored without the other");
    a.alibi_shift = key_start->front() - query_start->front();
  }
  REQUIRE(a.pse || a.given.pse_type == kBiasBeforeScale, "pseType must be 1 without a pse");
  if (!a.pse) return;
  REQUIRE(a.given.mode != kLastIsBand, "sparseMode 7 takes no pse");
  for (const Sequence& sequence : a.sequences) REQUIRE(sequence.queries.size(), "an empty sequence rules out a pse");
  a.given.pse_type >= kAlibi ? check_slopes(a) : check_bias(a);
}

void check_dropout(aclOpExecutor& call, Attention& a) {
  // Forward drops whenever it has the mask, and backward whenever keepProb is below 1.
  if (a.given.backward) {
    REQUIRE(a.drop || a.given.keep == 1, "keepProb is %g, but dropMask is null", a.given.keep);
    if (a.given.keep == 1) a.drop = {};
  }
  if (!a.drop) return;
  int64_t bytes = (a.given.heads * a.pairs + 7) / 8;
  REQUIRE(a.drop.dtype == kUint8, "dropMask has dtype %d, not uint8", a.drop.dtype);
  REQUIRE(a.drop.rank() && a.drop.count() >= bytes, "dropMask has %ld bytes, and needs %ld", a.drop.count(), bytes);
  // The kernels read bits only from rows of whole bytes. Otherwise they first spread each bit to a byte.
  bool ragged = a.given.varlen && !a.given.backward && a.sequences.size() > 1;
  for (const Sequence& sequence : a.sequences) ragged = ragged || sequence.keys.size() % 8;
  if (ragged) call.workspace_size += a.given.heads * a.pairs;
  // BoolCopyIn and Bit2Int8CopyIn in kernel/util.h. The second counts bytes for any tile of an uneven width.
  for (const Sequence& sequence : a.sequences) {
    int64_t keys = sequence.keys.size();
    check_row_stride("dropMask", ragged ? keys : keys / 8, ragged && keys % kBlockBytes == 0);
  }
}

void note_costs(aclOpExecutor& call, const Attention& a) {
  int64_t computed = 0;
  for (size_t s = 0; s < a.sequences.size(); ++s) {
    for (int64_t row = 0; row < a.sequences[s].queries.size(); ++row) computed += a.window(s, row).size();
  }
  call.note("sparse_mode", a.given.mode);
  call.note("pse_type", a.given.pse_type);
  call.note("sequences", a.sequences.size());
  call.note("heads", a.given.heads);
  call.note("value_dim", sizes_of(a.tensors).value_dim);
  call.note("computed_pairs", computed);
  call.note("mask_bytes", a.mask.bytes());
  call.note("pse_bytes", a.pse.bytes());
  call.note("dropout_bytes", a.drop.bytes());
  call.note("workspace_bytes", call.workspace_size);
}

}  // namespace

void describe_attention(aclOpExecutor& call, const AttentionArguments& given) {
  Attention a;
  a.given = given;
  a.tensors = checked_tensors(call, given.handles, given.backward, given.layout, given.heads);
  a.pse = call.optional_input(given.pse, "pse");
  a.drop = call.optional_input(given.drop, "dropMask");
  a.mask = call.optional_input(given.mask, "attenMask");
  a.prefix = call.optional_ints(given.prefix, "prefix").value_or(Ints{});
  // Reserved arguments: the inputs are never read, and the outputs are left undefined.
  call.optional_input(given.padding, "paddingMask");
  given.backward ? call.optional_input(given.softmax, "softmaxIn") : call.optional_output(given.softmax, "softmaxOut");
  call.optional_output(given.dpse, "dpse");

  REQUIRE_OR(kNullArgument, given.statistics_layout, "the layout of the statistics is null");
  a.statistics_by_token = given.statistics_layout == std::string("same_as_input");
  REQUIRE(a.statistics_by_token || !*given.statistics_layout, "the statistics' layout is not same_as_input or empty");
  // Backward sums all three gradients in float32. CANN's fixed 116 MiB is left out, to keep tests small.
  if (given.backward) call.workspace_size += 4 * (a.tensors.dq.count() + a.tensors.dk.count() + a.tensors.dv.count());

  check_scalars(a);
  find_sequences(call, a);
  if (a.mask) check_mask(a);
  check_pse(call, a);
  check_dropout(call, a);
  note_costs(call, a);
  call.run = [a] { run_attention(a); };
}

}  // namespace fake
