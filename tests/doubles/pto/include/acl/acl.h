// The declarations of CANN's acl/acl.h that the kernel uses.
#pragma once

#include <cstdint>

enum aclDeviceInfo { ACL_DEVICE_INFO_AI_CORE_NUM = 0 };

extern "C" int aclGetDeviceCapability(uint32_t device, aclDeviceInfo info, int64_t* value);
extern "C" const char* aclrtGetSocName();
