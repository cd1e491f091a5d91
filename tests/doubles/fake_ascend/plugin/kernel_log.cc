// Counts the kernels that Paddle asks `npu` for. It is preloaded, and stands in front of Paddle's kernel lookup,
// since a plugin is told nothing of them and Paddle's own statistics omit the device and the integer types.
#include <dlfcn.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <tuple>

#define SELECT_KERNEL                                                                                             \
  "_ZNK3phi13KernelFactory24SelectKernelOrThrowErrorERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEERKNS_" \
  "9KernelKeyEb"

// The layouts of phi::KernelKey and phi::KernelResult.
struct KernelKey {
  uint8_t backend;
  int layout, dtype;
};

struct KernelResult {
  const void* kernel;
  bool fell_back, strided;
};

namespace {

constexpr uint8_t kCpuBackend = 1;
std::mutex mutex;
auto& counts = *new std::map<std::tuple<std::string, int, bool>, int64_t>;

}  // namespace

KernelResult select_kernel(const void* factory, const std::string& name, const KernelKey& key,
                           bool strided) asm(SELECT_KERNEL);

KernelResult select_kernel(const void* factory, const std::string& name, const KernelKey& key, bool strided) {
  static auto* paddles_own = [factory] {
    Dl_info library;  // the factory is a static object of the library that holds the real function
    dladdr(factory, &library);
    void* function = dlsym(dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD), SELECT_KERNEL);
    return reinterpret_cast<decltype(&select_kernel)>(function);
  }();
  KernelResult result = paddles_own(factory, name, key, strided);
  if (key.backend != kCpuBackend) {
    std::lock_guard guard(mutex);
    ++counts[{name, key.dtype, result.fell_back}];
  }
  return result;
}

// One line a kernel: its name, Paddle's number for its dtype, whether it fell back to the CPU, and its calls so far.
extern "C" const char* fakeAscendKernels() {
  std::lock_guard guard(mutex);
  thread_local std::string text;
  text.clear();
  for (auto& [kernel, count] : counts) {
    auto& [name, dtype, fell_back] = kernel;
    text += name + " " + std::to_string(dtype) + (fell_back ? " 1 " : " 0 ") + std::to_string(count) + "\n";
  }
  return text.c_str();
}
