// The two phases of an aclnn call: one checks the arguments and makes an executor, the other launches it, once.
#pragma once

#include <map>
#include <optional>

#include "tensor.h"

struct aclOpExecutor {
  std::string name;  // without "aclnn"
  uint64_t workspace_size = 0;
  std::function<void()> run;  // on the stream; it may throw what only the buffers' contents can show
  bool is_movement = false;   // a general operator, which "*" in a test's sabotage doesn't mean
  std::string facts;          // more JSON fields for the journal, each after a comma

  std::vector<fake::Tensor> inputs, outputs;
  std::map<const void*, uint64_t> handles;  // their serial numbers

  fake::Tensor input(const aclTensor* handle, const char* argument);
  fake::Tensor output(const aclTensor* handle, const char* argument);
  fake::Tensor optional_input(const aclTensor* handle, const char* argument);
  fake::Tensor optional_output(const aclTensor* handle, const char* argument);
  fake::Ints ints(const aclIntArray* handle, const char* argument);
  std::optional<fake::Ints> optional_ints(const aclIntArray* handle, const char* argument);
  void note(const char* fact, int64_t value);
};

namespace fake {

int prepare(const char* name, uint64_t* workspace_size, aclOpExecutor** executor,
            const std::function<void(aclOpExecutor&)>& describe);
int launch(const char* name, void* workspace, uint64_t workspace_size, aclOpExecutor* executor, void* stream);

}  // namespace fake
