#pragma once

#include "../cann/runtime.h"
#include "paddle/phi/backends/device_ext.h"

inline C_Status hook(const std::function<void()>& body) { return fake::entry("npu", body) == 0 ? C_SUCCESS : C_FAILED; }

void add_collectives(C_DeviceInterface& hooks);
