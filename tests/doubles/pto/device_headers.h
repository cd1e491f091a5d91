// PTO's real 910B headers, over the cost model's stubs of the chip's intrinsics, in the device's dialect of C++.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdio>

namespace cce {
using std::printf;
}

// The device's dialect is C++17. The cost model's own headers need std::bit_cast from C++20, and before C++20 they
// parse only if the templates that they name but leave out are declared.
namespace std {
template <class To, class From>
To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}
}  // namespace std

namespace pto {
template <class>
void TIMG2COL_IMPL();
template <class>
void SETFMATRIX_IMPL();
template <class>
void SET_IMG2COL_RPT_IMPL();
template <class>
void SET_IMG2COL_PADDING_IMPL();
template <class>
void TINSERT_IMPL();
template <class>
void TFILLPAD_IMPL();
template <class>
void TCI_IMPL();
template <class>
void TTRI_IMPL();
template <class>
void TFREE_IMPL();
template <class>
void TQUANT_IMPL();
}  // namespace pto

#include <pto/pto-inst.hpp>

// The cost model's list of headers leaves these out.
namespace pto {
using float16_t = half;
using float32_t = float;
}  // namespace pto
#include <pto/npu/a2a3/TColExpand.hpp>
#include <pto/npu/a2a3/TColExpandSub.hpp>
#include <pto/npu/a2a3/TExpandS.hpp>
#include <pto/npu/a2a3/TRowExpandMul.hpp>
#include <pto/npu/a2a3/TRowExpandSub.hpp>

int get_block_idx();
