// The declaration of CANN's runtime/rt_ffts.h that the kernel uses.
#pragma once

#include <cstdint>

extern "C" int32_t rtGetC2cCtrlAddr(uint64_t* address, uint32_t* bytes);
