// Runs one kernel call that replay.py describes on standard input, and writes every buffer back to standard output.
// Each buffer is an allocation of exactly its size, so a sanitizer sees any access outside a tensor.
#include <cstdio>
#include <string>

#include "kernel.cpp"

static int64_t read_number() {
  int64_t number;
  if (std::fread(&number, sizeof number, 1, stdin) != 1) std::abort();
  return number;
}

struct Argument {
  void* data;
  template <class Record>
  operator const Record*() const {
    return static_cast<const Record*>(data);
  }
};

int main(int, char** words) {
  std::vector<std::pair<void*, size_t>> buffers(read_number());
  for (auto& [data, size] : buffers) {
    size = read_number();
    if (posix_memalign(&data, 64, size) || std::fread(data, 1, size, stdin) != size) std::abort();
  }
  for (int64_t pointers = read_number(); pointers > 0; --pointers) {
    const int64_t record = read_number(), field = read_number(), target = read_number();
    static_cast<void**>(buffers[record].first)[field] = buffers[target].first;
  }
  std::vector<Argument> a(read_number());
  for (Argument& argument : a) {
    const int64_t record = read_number();
    argument.data = record < 0 ? nullptr : buffers[record].first;
  }

  const std::string name = words[1];
  const int status = name == "flashmask_forward"            ? flashmask_forward(a[0], a[1], a[2], a[3])
                     : name == "flashmask_backward"         ? flashmask_backward(a[0], a[1], a[2], a[3], a[4])
                     : name == "flashmask_selected_forward" ? flashmask_selected_forward(a[0], a[1])
                                                            : flashmask_selected_backward(a[0], a[1], a[2]);
  for (const auto& [data, size] : buffers) {
    std::fwrite(data, 1, size, stdout);
    std::free(data);
  }
  return status;
}
