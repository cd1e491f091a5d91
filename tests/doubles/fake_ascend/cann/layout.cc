// The shapes and types of queries, keys, values, results and statistics, in each of the five layouts.
#include "operators.h"

namespace fake {
namespace {

// The tensor as [batch, tokens, heads, dim]. A layout with an H axis needs `heads` to split it.
Tensor canonical(const Tensor& tensor, const std::string& layout, int64_t heads) {
  if (!tensor) return tensor;
  REQUIRE(tensor.rank() == int(layout.size()), "%s has %d axes in layout %s", tensor.name, tensor.rank(),
          layout.c_str());
  REQUIRE(tensor.count() > 0, "%s is empty", tensor.name);
  Tensor view = tensor;
  view.shape = {1, 1, 1, 1}, view.strides = {0, 0, 0, 0};
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    int64_t size = tensor.shape[axis], stride = tensor.strides[axis];
    if (layout[axis] == 'H') {
      REQUIRE(heads > 0 && size % heads == 0, "%s's last axis doesn't split into %ld heads", tensor.name, heads);
      view.shape[2] = heads, size /= heads, view.strides[2] = size * stride;
    }
    int place = layout[axis] == 'B' ? 0 : layout[axis] == 'S' || layout[axis] == 'T' ? 1 : layout[axis] == 'N' ? 2 : 3;
    view.shape[place] = size, view.strides[place] = stride;
  }
  return view;
}

Pass::Tensors declared(aclOpExecutor& call, const Handles& handles, bool backward) {
  Pass::Tensors tensors;
  tensors.query = call.input(handles.query, "query");
  tensors.key = call.input(handles.key, "key");
  tensors.value = call.input(handles.value, "value");
  auto result = backward ? &aclOpExecutor::input : &aclOpExecutor::output;
  tensors.out = (call.*result)(handles.out, "out");
  tensors.max = (call.*result)(handles.max, "softmaxMax");
  tensors.sum = (call.*result)(handles.sum, "softmaxSum");
  if (!backward) return tensors;
  tensors.dy = call.input(handles.dy, "dy");
  tensors.dq = call.output(handles.dq, "dq");
  tensors.dk = call.output(handles.dk, "dk");
  tensors.dv = call.output(handles.dv, "dv");
  return tensors;
}

}  // namespace

Pass::Sizes sizes_of(const Pass::Tensors& tensors) {
  return {tensors.query.shape[2], tensors.key.shape[2], tensors.query.shape[3], tensors.value.shape[3]};
}

Pass::Tensors checked_tensors(aclOpExecutor& call, const Handles& handles, bool backward, const char* name,
                              int64_t heads) {
  REQUIRE_OR(kNullArgument, name, "inputLayout is null");
  std::string layout = name;
  REQUIRE(layout == "BSND" || layout == "BNSD" || layout == "BSH" || layout == "SBH" || layout == "TND",
          "inputLayout is none of BSND, BNSD, BSH, SBH and TND");
  Pass::Tensors t = declared(call, handles, backward);
  for (Tensor* tensor : {&t.query, &t.out, &t.dy, &t.dq}) *tensor = canonical(*tensor, layout, heads);
  int64_t heads_in_h = t.key.rank() ? t.key.shape.back() / t.query.shape[3] : 0;
  for (Tensor* tensor : {&t.key, &t.value, &t.dk, &t.dv}) *tensor = canonical(*tensor, layout, heads_in_h);

  auto [query_heads, key_heads, dim, value_dim] = sizes_of(t);
  int64_t batch = t.query.shape[0], queries = t.query.shape[1], keys = t.key.shape[1];
  int dtype = t.query.dtype;
  REQUIRE(dtype == kFloat32 || dtype == kFloat16 || dtype == kBfloat16, "query has dtype %d, not a float type", dtype);
  REQUIRE(heads == query_heads, "headNum is %ld, but query has %ld heads", heads, query_heads);
  REQUIRE(heads % key_heads == 0, "%ld query heads are not a multiple of %ld key heads", heads, key_heads);
  REQUIRE(value_dim <= dim, "the value dim %ld exceeds the key dim %ld", value_dim, dim);
  auto expect = [&](const Tensor& tensor, const Tensor& gradient, const Ints& shape) {
    tensor.expect(shape, dtype);
    if (backward) gradient.expect(shape, dtype);
  };
  expect(t.query, t.dq, {batch, queries, heads, dim});
  expect(t.key, t.dk, {batch, keys, key_heads, dim});
  expect(t.value, t.dv, {batch, keys, key_heads, value_dim});
  expect(t.out, t.dy, {batch, queries, heads, value_dim});
  Ints statistics = layout == "TND" ? Ints{queries, heads, kLanes} : Ints{batch, heads, queries, kLanes};
  t.max.expect(statistics, kFloat32);
  t.sum.expect(statistics, kFloat32);
  call.workspace_size = 4096 + t.max.bytes();  // any size would do, so long as it depends on the call
  return t;
}

}  // namespace fake
