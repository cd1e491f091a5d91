// Runs a checked attention call, and faults on what only its buffers' contents show to be wrong.
#include "attention.h"

#include <algorithm>

namespace fake {

Span Attention::window(size_t s, int64_t row) const {
  int64_t columns = sequences[s].keys.size(), diagonal = row + columns - sequences[s].queries.size();
  int64_t mode = mask ? given.mode : int64_t{kWholeMask};  // without a mask, every mode is full attention
  if (mode == kLastIsBand) mode = s == band_sequence ? kBand : kBottomRightCausal;
  if (mode == kFirstIsBand) mode = s == band_sequence ? kBand : kTopLeftCausal;
  Span span = {0, columns};
  if (mode == kWindowedMask) span = {row - given.before, row + given.after + 1};
  if (mode == kTopLeftCausal) span.end = row + 1;
  if (mode == kBottomRightCausal) span.end = diagonal + 1;
  if (mode == kBand) span = {diagonal - given.before, diagonal + given.after + 1};
  if (mode == kPrefix || mode == kPrefixMask) span.end = std::max(diagonal + 1, prefix[s]);
  span.begin = std::clamp<int64_t>(span.begin, 0, columns);
  span.end = std::clamp(span.end, span.begin, columns);
  return span;
}

namespace {

// 2048 rows with ones strictly above the diagonal. The prefix mask has 1024 more, whose right half is ones.
void check_compressed_mask(const std::vector<uint8_t>& mask) {
  constexpr size_t kWidth = 2048;
  std::vector<uint8_t> step(2 * kWidth, 1);
  std::fill_n(step.begin(), kWidth, 0);
  for (size_t row = 0; row < mask.size() / kWidth; ++row) {
    size_t zeros = row < kWidth ? row + 1 : kWidth / 2;
    REQUIRE(!std::memcmp(&mask[row * kWidth], &step[kWidth - zeros], kWidth),
            "row %zu of the compressed attenMask is not %zu zeros and then ones", row, zeros);
  }
}

class Runner {
 public:
  explicit Runner(const Attention& attention)
      : a(attention),
        pass(a.tensors, sizes_of(a.tensors), a.given.scale),
        pse(a.pse.read()),
        mask(a.mask.read_bytes()),
        drop(a.drop.read_bytes()) {}

  void run() {
    if (a.mask && !a.has_dense_mask()) check_compressed_mask(mask);
    for (s = 0; s < a.sequences.size(); ++s) {
      rows = a.sequences[s].queries.size(), columns = a.sequences[s].keys.size();
      pass.for_each_head(a.sequences[s], [&](int64_t head) {
        for (int64_t i = 0; i < rows; ++i) run_row(head, i);
      });
      earlier_pairs += a.given.heads * rows * columns;
    }
    pass.store();
  }

 private:
  void run_row(int64_t head, int64_t i) {
    Span window = a.window(s, i);
    const uint8_t* hidden = a.has_dense_mask() ? mask_row(head, i) : nullptr;
    Span span = hidden ? visible_span(hidden, window, i) : window;
    if (span.size() == 0) {
      REQUIRE(!a.given.varlen, "row %ld of sequence %zu sees nothing, which packed sequences don't support", i, s);
      REQUIRE(window.size() == 0 || a.given.inner_precise == 2, "row %ld sees nothing, which needs innerPrecise 2", i);
    }
    int64_t first_token = a.sequences[s].queries.begin;
    row.spans = {span};
    pass.multiply(first_token + i, head, row);
    scale_and_add_pse(head, i, span);
    for (int64_t j = 0; hidden && j < span.size(); ++j)
      row.scores[j] = hidden[span.begin + j] ? kHidden : row.scores[j];
    if (a.drop) read_dropout(earlier_pairs + (head * rows + i) * columns + span.begin);
    // Unless V4 is told otherwise, packed statistics too are each sequence's [heads, rows], whatever their shape says.
    int64_t in_sequence = a.statistics_by_token ? i * a.given.heads + head : head * rows + i;
    pass.attend(first_token + i, head, first_token * a.given.heads + in_sequence, row);
  }

  const uint8_t* mask_row(int64_t head, int64_t i) const {
    int64_t batch = a.mask.rank() == 4 ? a.mask.shape[0] : 1, heads = a.mask.rank() == 4 ? a.mask.shape[1] : 1;
    return &mask[((s % batch * heads + head % heads) * a.longest_queries + i) * a.longest_keys];
  }

  Span visible_span(const uint8_t* hidden, Span window, int64_t i) const {
    auto* first = static_cast<const uint8_t*>(std::memchr(hidden, 0, columns));
    if (!first) return {0, 0};
    Span span = {first - hidden, static_cast<const uint8_t*>(memrchr(hidden, 0, columns)) - hidden + 1};
    REQUIRE(window.begin <= span.begin && span.end <= window.end,
            "attenMask shows row %ld keys outside [%ld, %ld), which sparseMode %ld may skip", i, window.begin,
            window.end, a.given.mode);
    return span;
  }

  void scale_and_add_pse(int64_t head, int64_t i, Span span) {
    float scale = a.given.scale;
    for (float& score : row.scores) score *= scale;
    if (a.pse_form == Pse::kSlopes) {
      float slope = pse[(a.pse_is_shared ? 0 : s) * a.given.heads + head];
      int64_t shift = a.given.mode == kFirstIsBand && s > 0 ? 0 : a.alibi_shift;  // only the first sequence was cut
      for (int64_t j = 0; j < span.size(); ++j) {
        float distance = std::abs(span.begin + j + shift - i);
        row.scores[j] -= slope * (a.given.pse_type == kRootAlibi ? std::sqrt(distance) : distance);
      }
    } else if (a.pse_form != Pse::kNone) {
      const float* bias = pse.data() + bias_row(head, i) + span.begin;
      float factor = a.given.pse_type == kBiasBeforeScale ? scale : 1;
      for (int64_t j = 0; j < span.size(); ++j) row.scores[j] += factor * bias[j];
    }
  }

  // Where key 0 of a row's bias lies.
  int64_t bias_row(int64_t head, int64_t i) const {
    int64_t own = !a.pse_is_shared, heads = a.given.heads, width = a.longest_keys;
    if (a.pse_form == Pse::kEveryRow) return own * earlier_pairs + (head * rows + i) * columns;
    if (a.pse_form == Pse::kOneRow) return own * a.sequences[s].keys.begin * heads + head * columns;
    // A row above the stored ones is the first of them, moved to the left.
    int64_t stored = i - (width - kLastRows), matrix = (own * s * heads + head) * kLastRows * width;
    return matrix + (stored >= 0 ? stored * width : -stored);
  }

  void read_dropout(int64_t first_bit) {
    row.dropout.resize(row.scores.size());
    float kept = 1 / float(a.given.keep);
    for (size_t j = 0, bit = first_bit; j < row.dropout.size(); ++j, ++bit) {
      row.dropout[j] = (drop[bit / 8] >> bit % 8 & 1) * kept;
    }
  }

  const Attention& a;
  Pass pass;
  Floats pse;
  std::vector<uint8_t> mask, drop;
  Row row;
  size_t s = 0;  // the sequence at hand, with its size and the (head, row, key) triples before it
  int64_t rows = 0, columns = 0, earlier_pairs = 0;
};

}  // namespace

void run_attention(const Attention& attention) { Runner(attention).run(); }

}  // namespace fake
