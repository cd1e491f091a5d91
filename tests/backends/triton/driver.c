// Stands in for libcuda. It is built against NVIDIA's header, so names, prototypes and constants are the real ones.
#include <cuda.h>
#include <stdint.h>
#include <string.h>

struct {
  int64_t loads, device, programs, threads, shared, stream, depth;
  int64_t pointer, narrow, wide, scratch;
  double real;
} seen;

static _Thread_local intptr_t contexts[8];
static _Thread_local int depth;
static int shared_allowed;

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int *version) {
  *version = 12040;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
  *name = error == CUDA_ERROR_INVALID_IMAGE ? "CUDA_ERROR_INVALID_IMAGE" : NULL;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = 100 + ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = -1;
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *value = 108;
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = 8;
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = device - 100;
  if (attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) *value = 99 * 1024;
  return CUDA_SUCCESS;
}

// Handles lie above 32 bits, so that one passed as an int is noticed.
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = (CUcontext)((intptr_t)device << 32);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  contexts[seen.depth = ++depth] = (intptr_t)context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  *context = (CUcontext)contexts[depth];
  seen.depth = --depth;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
  if (memcmp(image, "\177ELF\0good", 9)) return CUDA_ERROR_INVALID_IMAGE;
  *module = (CUmodule)contexts[depth];
  seen.loads++;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return strcmp(name, "kernel") ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (function && attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) shared_allowed = value;
  return CUDA_SUCCESS;
}

// The kernel is (pointer, int32, int64, float), and then Triton's two scratch pointers.
CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **parameters,
                        void **extra) {
  if (!depth || (intptr_t)function != contexts[depth]) return CUDA_ERROR_INVALID_CONTEXT;
  if (extra || (int)shared > shared_allowed || grid_y * grid_z * block_y * block_z != 1) return CUDA_ERROR_INVALID_VALUE;
  seen.device = (contexts[depth] >> 32) - 100;
  seen.programs = grid_x;
  seen.threads = block_x;
  seen.shared = shared;
  seen.stream = (intptr_t)stream;
  seen.pointer = *(int64_t *)parameters[0];
  seen.narrow = *(int32_t *)parameters[1];
  seen.wide = *(int64_t *)parameters[2];
  seen.real = *(float *)parameters[3];
  seen.scratch = *(int64_t *)parameters[4] | *(int64_t *)parameters[5];
  return CUDA_SUCCESS;
}
