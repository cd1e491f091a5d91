// Making a pass's fresh results ready to be written.
#pragma once

#include <initializer_list>
#include <vector>

#include "buffer.h"
#include "threads.h"

namespace flashmask {

// Asks for huge pages under some contiguous results, and has each page touched first by one thread alone.
//
// Tasks that run side by side write different heads of the same tokens. Left to them, every thread would fault on the
// same fresh page, and the system would clear a page for each and keep one.
inline void prepare_pages(const PassArgs& args, std::initializer_list<TensorView> results) {
  constexpr int64_t kSmallPage = 4096;
  std::vector<Range> pieces;  // Of addresses, each within one huge page.
  for (const TensorView& result : results) {
    const int64_t bytes = result.bytes(args.batch);
    prefer_huge_pages(result.data, bytes);
    if (args.threads == 1 || bytes < 2 * kHugePage) continue;
    const int64_t address = reinterpret_cast<intptr_t>(result.data);
    for (int64_t page = address - address % kHugePage; page < address + bytes; page += kHugePage) {
      pieces.push_back(Range{page, page + kHugePage}.intersect({address, address + bytes}));
    }
  }
  if (pieces.empty()) return;
  parallel_for(args, pieces.size(), [&] {
    return [&](int64_t i) {
      for (int64_t at = pieces[i].begin; at < pieces[i].end; at += kSmallPage) *reinterpret_cast<char*>(at) = 0;
    };
  });
}

}  // namespace flashmask
