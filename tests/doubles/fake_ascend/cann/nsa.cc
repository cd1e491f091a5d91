// NsaSelectedAttention and its gradient.
#include <algorithm>

#include "operators.h"

namespace fake {
namespace {

struct Nsa {
  NsaArguments given;  // only its scalars outlive the first phase
  Pass::Tensors tensors;
  Tensor topk;
  std::vector<Sequence> sequences;
  bool causal;
};

void check_sizes(const Nsa& nsa) {
  const auto& given = nsa.given;
  auto [heads, key_heads, dim, value_dim] = sizes_of(nsa.tensors);
  REQUIRE(nsa.tensors.query.dtype != kFloat32, "query must be float16 or bfloat16");
  REQUIRE(dim == 192 && value_dim == 128, "the head dims are %ld and %ld, not 192 and 128", dim, value_dim);
  REQUIRE(heads <= 128 && heads / key_heads <= 32, "%ld heads on %ld: the limits are 128, and 32 a group", heads,
          key_heads);
  REQUIRE(given.mode == kWindowedMask || given.mode == kTopLeftCausal, "sparseMode is %ld, not 0 or 2", given.mode);
  REQUIRE(16 <= given.block_size && given.block_size <= 128 && given.block_size % 16 == 0,
          "selectedBlockSize is %ld, not a multiple of 16 up to 128", given.block_size);
  REQUIRE(1 <= given.block_count && given.block_count <= 32, "selectedBlockCount is %ld, outside [1, 32]",
          given.block_count);
  nsa.topk.expect({nsa.tensors.query.shape[1], key_heads, given.block_count}, kInt32);
}

void check_lengths(const Nsa& nsa) {
  constexpr int64_t kLongest = 128 << 10, kMostTokens = 2 << 20;
  REQUIRE(nsa.sequences.size() <= 1024, "%zu sequences: the limit is 1024", nsa.sequences.size());
  REQUIRE(std::max(nsa.tensors.query.shape[1], nsa.tensors.key.shape[1]) <= kMostTokens, "more than 2M tokens");
  int64_t size = nsa.given.block_size, selected = size * nsa.given.block_count;
  for (auto [queries, keys] : nsa.sequences) {
    REQUIRE(queries.size() >= 1 && queries.size() <= kLongest && keys.size() <= kLongest,
            "a sequence is %ld by %ld, outside [1, 128K]", queries.size(), keys.size());
    REQUIRE(keys.size() >= selected && keys.size() % size == 0,
            "a sequence has %ld keys, not a multiple of %ld that is at least %ld", keys.size(), size, selected);
  }
}

// The causal gradient doesn't mask by position, as forward does. It takes an early row's list to be 0, 1, 2..., and
// masks only one diagonal block in a later row's.
void check_causal_list(const Nsa& nsa, const int32_t* blocks, int64_t i) {
  int64_t count = nsa.given.block_count, diagonal = i / nsa.given.block_size;
  if (i + 1 >= nsa.given.block_size * count) {
    REQUIRE(*std::max_element(blocks, blocks + count) <= diagonal && std::count(blocks, blocks + count, diagonal) <= 1,
            "row %ld lists a later block, or its own twice, which the gradient would take as visible", i);
    return;
  }
  for (int64_t slot = 0; slot < count; ++slot) {
    REQUIRE(slot <= diagonal ? blocks[slot] == slot : blocks[slot] > diagonal,
            "row %ld must list the blocks 0 to %ld in order, and then only later ones", i, diagonal);
  }
}

// As on the device, a block that is listed twice counts twice.
void select(const Nsa& nsa, const int32_t* blocks, int64_t i, int64_t keys, Row& row) {
  int64_t size = nsa.given.block_size;
  row.spans.clear();
  for (int64_t slot = 0; slot < nsa.given.block_count; ++slot) {
    REQUIRE(0 <= blocks[slot] && blocks[slot] < keys / size, "topkIndices holds %d, in a sequence of %ld blocks",
            blocks[slot], keys / size);
    Span span = {blocks[slot] * size, (blocks[slot] + 1) * size};
    if (nsa.causal) span.end = std::min(span.end, i + 1);
    if (span.size() > 0) row.spans.push_back(span);
  }
  if (nsa.causal && nsa.given.backward) check_causal_list(nsa, blocks, i);
  REQUIRE(!row.spans.empty(), "row %ld selects only later blocks, and its result is undefined", i);
}

void run(const Nsa& nsa) {
  Pass::Sizes sizes = sizes_of(nsa.tensors);
  float scale = nsa.given.scale;
  Pass pass(nsa.tensors, sizes, scale);
  std::vector<int32_t> topk(nsa.topk.count());
  std::memcpy(topk.data(), nsa.topk.read_bytes().data(), nsa.topk.bytes());
  Row row;
  for (const Sequence& sequence : nsa.sequences) {
    pass.for_each_head(sequence, [&](int64_t head) {
      for (int64_t token = sequence.queries.begin; token < sequence.queries.end; ++token) {
        int64_t list = token * sizes.key_heads + head / (sizes.heads / sizes.key_heads);
        select(nsa, &topk[list * nsa.given.block_count], token - sequence.queries.begin, sequence.keys.size(), row);
        pass.multiply(token, head, row);
        for (float& score : row.scores) score *= scale;
        pass.attend(token, head, token * sizes.heads + head, row);
      }
    });
  }
  pass.store();
}

}  // namespace

void describe_nsa(aclOpExecutor& call, const NsaArguments& given) {
  REQUIRE(!given.layout || given.layout == std::string("TND"), "inputLayout must be TND");
  Nsa nsa;
  nsa.given = given;
  nsa.tensors = checked_tensors(call, given.handles, given.backward, given.layout, given.heads);
  nsa.topk = call.input(given.topk, "topkIndices");
  Ints query_ends = call.ints(given.query_ends, "actualSeqQLen"),
       key_ends = call.ints(given.key_ends, "actualSeqKvLen");
  nsa.sequences = packed_sequences(query_ends, key_ends, nsa.tensors.query.shape[1], nsa.tensors.key.shape[1]);
  Tensor mask = call.optional_input(given.mask, "attenMask");
  REQUIRE(!mask || mask.rank() == 2, "attenMask has %d axes, not 2", mask.rank());
  REQUIRE(!mask || mask.dtype == kBool || (mask.dtype == kUint8 && !given.backward),
          "attenMask has dtype %d; only bool serves both directions", mask.dtype);
  check_sizes(nsa);
  check_lengths(nsa);
  // Nothing reads the mask, yet forward ignores the mode without one.
  nsa.causal = given.mode == kTopLeftCausal && (mask || given.backward);
  call.note("sparse_mode", given.mode);
  call.note("sequences", nsa.sequences.size());
  call.note("heads", given.heads);
  call.note("computed_pairs", query_ends.back() * given.block_size * given.block_count);
  call.note("mask_bytes", mask.bytes());
  call.run = [nsa] { run(nsa); };
}

}  // namespace fake
