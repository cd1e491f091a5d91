#include "executor.h"

using namespace fake;

Tensor aclOpExecutor::input(const aclTensor* handle, const char* argument) {
  REQUIRE_OR(kNullArgument, handle, "%s is null", argument);
  handles[handle] = serial_of(handle);
  return inputs.emplace_back(tensor_of(handle, argument));
}

Tensor aclOpExecutor::output(const aclTensor* handle, const char* argument) {
  REQUIRE_OR(kNullArgument, handle, "%s is null", argument);
  handles[handle] = serial_of(handle);
  return outputs.emplace_back(tensor_of(handle, argument));
}

Tensor aclOpExecutor::optional_input(const aclTensor* handle, const char* argument) {
  return handle ? input(handle, argument) : Tensor{};
}

Tensor aclOpExecutor::optional_output(const aclTensor* handle, const char* argument) {
  return handle ? output(handle, argument) : Tensor{};
}

Ints aclOpExecutor::ints(const aclIntArray* handle, const char* argument) {
  REQUIRE_OR(kNullArgument, handle, "%s is null", argument);
  handles[handle] = serial_of(handle);
  return ints_of(handle, argument);
}

std::optional<Ints> aclOpExecutor::optional_ints(const aclIntArray* handle, const char* argument) {
  return handle ? std::optional(ints(handle, argument)) : std::nullopt;
}

void aclOpExecutor::note(const char* fact, int64_t value) { facts += format(", \"%s\": %ld", fact, value); }

namespace fake {
namespace {

auto& executors = *new std::map<const aclOpExecutor*, std::shared_ptr<aclOpExecutor>>;

// What a test has asked to go wrong: an operator, and its phase or output. "*" stands for any.
struct Sabotage {
  std::string name, part;
  bool hits(const std::string& operator_name, const std::string& operator_part) const {
    return (name == "*" || name == operator_name) && (part == "*" || part == operator_part);
  }
} failure, corruption;

void fail_if_asked(const char* name, const char* phase) {
  if (!failure.hits(name, phase)) return;
  failure = {};
  throw Refusal{kInternalError, "failure injected by the test"};
}

void corrupt(const Tensor& output) {
  if (output.dtype == kUint8) return output.write_bytes(std::vector<uint8_t>(output.bytes(), 0));
  Floats values = output.read();
  for (float& value : values) value = 1.25f * value + 0.25f;
  output.write(values);
}

bool overlap(const Tensor& a, const Tensor& b) {
  bool dense = a.extent() == a.bytes() && b.extent() == b.bytes();  // strided views may interleave
  return dense && a.block && b.block && a.data < b.data + b.bytes() && b.data < a.data + a.bytes();
}

void check_outputs_are_apart(const aclOpExecutor& call) {
  for (const Tensor& output : call.outputs) {
    REQUIRE(output.extent() >= output.bytes(), "%s overlaps itself", output.name);
    for (auto* others : {&call.inputs, &call.outputs}) {
      for (const Tensor& other : *others) {
        REQUIRE(&other == &output || !overlap(output, other), "%s overlaps %s", output.name, other.name);
      }
    }
  }
}

Blocks live_buffers(const aclOpExecutor& call, const Tensor& workspace, int device) {
  Blocks buffers;
  for (const auto& tensors : {call.inputs, call.outputs, {workspace}}) {
    for (const Tensor& tensor : tensors) {
      if (!tensor.block) continue;
      REQUIRE(tensor.block->freed_at == 0, "%s was freed before the launch", tensor.name);
      REQUIRE(tensor.block->device == device, "%s is on device %d, but the launch is on %d", tensor.name,
              tensor.block->device, device);
      REQUIRE(tensor.name == workspace.name || !overlap(tensor, workspace), "the workspace overlaps %s", tensor.name);
      buffers.push_back(tensor.block);
    }
  }
  return buffers;
}

Tensor checked_workspace(const aclOpExecutor& call, void* address, uint64_t size) {
  REQUIRE(size >= call.workspace_size, "the workspace has %lu bytes, not %lu", size, call.workspace_size);
  if (call.workspace_size == 0) return {};
  const char* name = "the workspace";
  return {name, kUint8, {int64_t(size)}, {1}, static_cast<uint8_t*>(address), live_block(address, size, name)};
}

std::shared_ptr<aclOpExecutor> take(const aclOpExecutor* executor) {
  auto taken = executors.extract(executor);
  REQUIRE(taken, "not a live executor: each can be launched once");
  --counters.live_handles;
  return taken.mapped();
}

}  // namespace

int prepare(const char* name, uint64_t* workspace_size, aclOpExecutor** executor,
            const std::function<void(aclOpExecutor&)>& describe) {
  return entry(format("aclnn%sGetWorkspaceSize", name), [&] {
    REQUIRE_OR(kNullArgument, workspace_size && executor, "workspaceSize or executor is null");
    fail_if_asked(name, "prepare");
    current_device();
    auto call = std::make_shared<aclOpExecutor>();
    call->name = name;
    describe(*call);
    check_outputs_are_apart(*call);
    *workspace_size = call->workspace_size;
    *executor = call.get();
    executors[call.get()] = call;
    ++counters.live_handles;
  });
}

int launch(const char* name, void* workspace_address, uint64_t workspace_size, aclOpExecutor* executor, void* handle) {
  return entry(format("aclnn%s", name), [&] {
    auto call = take(executor);
    REQUIRE(call->name == name, "the executor belongs to aclnn%s", call->name.c_str());
    fail_if_asked(name, "launch");
    int device = current_device();
    Stream& stream = known_stream(handle);
    REQUIRE_OR(kRuntimeError, device_of(stream) == device, "the stream is on device %d, but the context on %d",
               device_of(stream), device);
    for (auto [argument, serial] : call->handles) {
      REQUIRE(serial_of(argument) == serial, "a handle was destroyed before the launch");
    }
    Tensor workspace = checked_workspace(*call, workspace_address, workspace_size);
    enqueue(stream, "aclnn" + call->name, live_buffers(*call, workspace, device),
            [call, workspace, wrong = corruption] {
              workspace.poison();
              for (const Tensor& output : call->outputs) output.poison();  // whatever `run` doesn't write is undefined
              call->run();
              for (const Tensor& output : call->outputs) {
                bool is_meant = !call->is_movement || wrong.name == call->name;
                if (is_meant && wrong.hits(call->name, output.name)) corrupt(output);
              }
            });
    journal(format("\"%s\": \"%s\"", call->is_movement ? "movement" : "operator", name) + call->facts);
  });
}

}  // namespace fake

extern "C" {

int aclDestroyAclOpExecutor(aclOpExecutor* executor) {
  return entry(__func__, [&] { take(executor); });
}

void fakeAscendFailNext(const char* name, const char* phase) {
  std::lock_guard guard(lock());
  failure = {name, phase};
}

void fakeAscendCorrupt(const char* name, const char* output) {
  std::lock_guard guard(lock());
  corruption = {name, output};
}

}  // extern "C"
