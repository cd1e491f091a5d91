// The bfloat16 kernels of paddle-custom-npu that training a model needs, and that the CPU has none to stand in for.
//
// Each runs the CPU's float32 kernel on widened copies, and rounds the results. They are registered as the CPU's, so
// that `npu` falls back to them and the kernel log counts them like any other. They serve dynamic graphs only.
// This is a library of its own, because Paddle's C++ headers and those of its C API define the same names.
#include <algorithm>
#include <deque>
#include <tuple>

#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/common/bfloat16.h"
#include "paddle/phi/core/kernel_factory.h"
#include "paddle/phi/kernels/activation_grad_kernel.h"
#include "paddle/phi/kernels/activation_kernel.h"
#include "paddle/phi/kernels/adamw_kernel.h"
#include "paddle/phi/kernels/arg_min_max_kernel.h"
#include "paddle/phi/kernels/concat_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_add_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_add_kernel.h"
#include "paddle/phi/kernels/matmul_grad_kernel.h"
#include "paddle/phi/kernels/matmul_kernel.h"
#include "paddle/phi/kernels/npu_identity_kernel.h"

namespace {

using phi::DataType;
using phi::DenseTensor;
using Bfloat16 = phi::dtype::bfloat16;

void round_into(const phi::DeviceContext& context, const DenseTensor& wide, DenseTensor* narrow) {
  narrow->Resize(wide.dims());
  auto round = [](float value) { return Bfloat16(value); };
  std::transform(wide.data<float>(), wide.data<float>() + wide.numel(), context.Alloc<Bfloat16>(narrow), round);
}

// The float32 stand-ins for one call's bfloat16 arguments. Any other argument passes through.
class Widener {
 public:
  explicit Widener(const phi::DeviceContext& context) : context_(context) {}

  template <typename Other>
  const Other& widen(const Other& argument) {
    return argument;
  }

  const DenseTensor& widen(const DenseTensor& input) {
    if (input.dtype() != DataType::BFLOAT16) return input;
    DenseTensor& wide = shaped_like(input);
    if (input.initialized()) {  // Paddle frees an input whose shape is all that a gradient needs.
      auto widen_one = [](Bfloat16 value) { return float(value); };
      const Bfloat16* values = input.data<Bfloat16>();
      std::transform(values, values + input.numel(), context_.Alloc<float>(&wide), widen_one);
    }
    return wide;
  }

  std::vector<const DenseTensor*> widen(std::vector<const DenseTensor*> inputs) {
    for (auto& input : inputs) input = &widen(*input);
    return inputs;
  }

  DenseTensor* widen(DenseTensor* output) {
    if (!output || output->dtype() != DataType::BFLOAT16) return output;
    outputs_.emplace_back(&shaped_like(*output), output);
    return outputs_.back().first;
  }

  std::vector<DenseTensor*> widen(std::vector<DenseTensor*> outputs) {
    for (auto& output : outputs) output = widen(output);
    return outputs;
  }

  void round_outputs() {
    for (auto [wide, narrow] : outputs_) {
      if (wide->initialized()) round_into(context_, *wide, narrow);
    }
  }

 private:
  DenseTensor& shaped_like(const DenseTensor& tensor) {
    phi::DenseTensorMeta meta(DataType::FLOAT32, tensor.dims());
    return tensors_.emplace_back(std::shared_ptr<phi::Allocation>(), meta);
  }

  const phi::DeviceContext& context_;
  std::deque<DenseTensor> tensors_;
  std::vector<std::pair<DenseTensor*, DenseTensor*>> outputs_;
};

// `Tag` keeps apart the kernels that have the same signature.
template <int Tag, typename Signature>
struct Widened;

template <int Tag, typename... Arguments>
struct Widened<Tag, void (*)(const phi::CPUContext&, Arguments...)> {
  static inline void (*float32_kernel)(const phi::DeviceContext&, Arguments...);

  static void run(const phi::DeviceContext& context, Arguments... arguments) {
    Widener widener(context);
    float32_kernel(context, widener.widen(arguments)...);
    widener.round_outputs();
  }

  // The CPU's AdamW ignores a master weight. So it is given that as the parameter, which is then rounded from it.
  static void run_adamw(const phi::DeviceContext& context, Arguments... arguments) {
    constexpr size_t kMaster = 8, kMasterOut = sizeof...(Arguments) - 1, kParameterOut = kMasterOut - 6;
    auto all = std::tie(arguments...);
    if (!std::get<kMaster>(all)) return run(context, arguments...);
    DenseTensor* parameter = std::exchange(std::get<kParameterOut>(all), std::get<kMasterOut>(all));
    auto with_master = [&](auto&, auto&... others) { run(context, *std::get<kMaster>(all), others...); };
    with_master(arguments...);
    round_into(context, *std::get<kMasterOut>(all), parameter);
  }

  static void add(const char* name, void (*entry)(const phi::DeviceContext&, Arguments...)) {
    auto& kernels = phi::KernelFactory::Instance().kernels()[name];
    phi::Kernel wide = kernels.at({phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, DataType::FLOAT32});
    float32_kernel = wide.GetVariadicKernelFn<decltype(float32_kernel)>();
    auto refuse = [](phi::KernelContext*) { throw std::runtime_error("the double has no bfloat16 in static graphs"); };
    phi::Kernel narrow(refuse, reinterpret_cast<void*>(entry));
    *narrow.mutable_args_def() = wide.args_def();
    // It changes nothing where this Paddle has a kernel already.
    kernels.emplace(phi::KernelKey(phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, DataType::BFLOAT16), narrow);
  }
};

#define ADD(name, Kernel, entry)                                                       \
  {                                                                                    \
    using This = Widened<__LINE__, decltype(&phi::Kernel<float, phi::CPUContext>)>; \
    This::add(name, This::entry);                                                      \
  }

[[maybe_unused]] const bool added = [] {
  ADD("adamw", AdamwDenseKernel, run_adamw)
  ADD("add", AddKernel, run)
  ADD("add_grad", AddGradKernel, run)
  ADD("argmax", ArgMaxKernel, run)
  ADD("concat_grad", ConcatGradKernel, run)
  ADD("matmul", MatmulKernel, run)
  ADD("matmul_grad", MatmulGradKernel, run)
  ADD("npu_identity", NPUIdentityKernel, run)
  ADD("silu", SiluKernel, run)
  ADD("silu_grad", SiluGradKernel, run)
  return true;
}();

}  // namespace
