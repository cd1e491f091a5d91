// FlashMask attention for the Ascend 910B, in PTO: the kernel's entry, and the functions that library.py calls.
//
// bisheng compiles this file three times: for the cube core, for the vector cores, and for the host. A *group* is one
// cube core and two vector cores. args.h says what the kernel computes, and workspace.h how a group shares the work.
#include <acl/acl.h>
#include <runtime/rt_ffts.h>

#include <cstdint>
#include <pto/pto-inst.hpp>

#include "args.h"

#if defined(__DAV_C220_CUBE__)
#include "cube_core.h"
#elif defined(__DAV_C220_VEC__)
#include "vector_core.h"
#endif

// Launch this only with <<<>>>. bisheng is reported to give a struct 8 bytes in the block of arguments, whatever its
// size, so a block that we packed for the runtime ourselves would not match.
extern "C" __global__ AICORE void flashmask_kernel(flashmask::LaunchArgs args, uint64_t signal_address) {
#if defined(__DAV_C220_CUBE__)
  set_ffts_base_addr(signal_address);
  set_atomic_none();
  flashmask::run_cube_core(args, static_cast<int32_t>(get_block_idx()));
  pipe_barrier(PIPE_ALL);
#elif defined(__DAV_C220_VEC__)
  set_ffts_base_addr(signal_address);
  set_atomic_none();
  set_mask_norm();
  set_vector_mask(-1, -1);
  flashmask::run_vector_core(args, static_cast<int32_t>(get_block_idx()), static_cast<int32_t>(get_subblockid()));
  pipe_barrier(PIPE_ALL);
#else
  (void)args;
  (void)signal_address;
#endif
}

// Queues the kernel on a stream. Returns 0, or CANN's error code.
extern "C" int32_t flashmask_launch(const flashmask::LaunchArgs* args, void* stream) {
  uint64_t signal_address = 0;
  uint32_t signal_bytes = 0;
  const int32_t status = rtGetC2cCtrlAddr(&signal_address, &signal_bytes);
  if (status != 0) return status;
  flashmask_kernel<<<args->groups, nullptr, stream>>>(*args, signal_address);
  return 0;
}

// Gives the number of groups on a device. Returns 0, or CANN's error code.
extern "C" int32_t flashmask_count_groups(uint32_t device, int64_t* groups) {
  return aclGetDeviceCapability(device, ACL_DEVICE_INFO_AI_CORE_NUM, groups);
}

// Returns the chip's name, such as "Ascend910B3", or null.
extern "C" const char* flashmask_chip_name() { return aclrtGetSocName(); }
