// Stands in for the libraries of CUDA and HIP. It holds its caller to their rules, and runs no kernel.
//
//   FAKE_LOG     a file that gets the name of each call, and `pageable` after a copy of memory that is not page-locked
//   FAKE_FAIL    NAME:STATUS, a call that fails
//   FAKE_CAPTURE 1 if another thread is capturing a graph, in the global mode
//   FAKE_COUNT   the number of devices, 2 by default
//   FAKE_FREE    their free bytes
//   FAKE_NEWEST  the latest compute capability that NVRTC knows, 90 by default; the GPU has 86

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_CONTEXT = 201, CAPTURE_UNSUPPORTED = 900, STREAM = 77, GRAPH = 79, RELAXED = 2 };

static long setting(const char* name, long usual) { return getenv(name) ? atol(getenv(name)) : usual; }

static int note(const char* name) {
    FILE* log = fopen(getenv("FAKE_LOG"), "a");
    fprintf(log, "%s\n", name);
    fclose(log);
    const char* fail = getenv("FAKE_FAIL");
    const size_t length = strlen(name);
    return fail && !strncmp(fail, name, length) && fail[length] == ':' ? atoi(fail + length + 1) : 0;
}

// The tests use the second device, and the first is current unless the caller changes that.
static _Thread_local int current, depth, before[8];
static _Thread_local unsigned allowed_shared;
static _Thread_local int capture_mode;
static struct { char* start; size_t bytes; int is_pinned; } blocks[4096];
static int block_count;

static int is_in_block(const char* at, size_t bytes, int is_pinned) {
    for (int i = 0; i < block_count; ++i) {
        if (blocks[i].start && at >= blocks[i].start && at + bytes <= blocks[i].start + blocks[i].bytes) return blocks[i].is_pinned == is_pinned;
    }
    return 0;
}

static int is_allocated(const char* at, size_t bytes) { return is_in_block(at, bytes, 0); }

static char* allocate(size_t bytes, int is_pinned) {
    blocks[block_count].bytes = bytes;
    blocks[block_count].is_pinned = is_pinned;
    return blocks[block_count++].start = calloc(bytes, 1);
}

static int release(const char* at, int is_pinned) {
    for (int i = 0; i < block_count; ++i) {
        if (at && blocks[i].start == at && blocks[i].is_pinned == is_pinned) return !(blocks[i].start = 0);
    }
    return 0;
}

static void note_if_pageable(const char* at, size_t bytes) {
    if (!is_in_block(at, bytes, 1)) note("pageable");
}

// HIP keeps the caller's image and CUDA a copy. A function's handle is its module's.
static const char* modules[4096];
static int module_count;

// `free` writes over the start of what it is given.
static int is_image(const char* image) {
    return image && (setting("FAKE_NEWEST", 90) < 86 ? !strcmp(image, "text") : !memcmp(image, "code", 4));
}

struct dim3 { unsigned x, y, z; };
struct cuda_node { long function; struct dim3 grid, block; unsigned shared; char*** parameters; void *extra, *kernel, *context; };
struct hip_node { struct dim3 block; void* extra; long function; struct dim3 grid; char*** parameters; unsigned shared; };
struct kernel { long function; char* first_arguments[2]; };

// A graph's kernels. The first is the graph that is being built, and the others are executable.
static struct { struct kernel kernels[256]; int count, is_alive; } graphs[256];
static int graph_count;
static long last_recorded_on_default_stream;

static int can_run(struct kernel kernel) {
    return is_image(modules[kernel.function]) && is_allocated(kernel.first_arguments[0], 1) && is_allocated(kernel.first_arguments[1], 1);
}

static int is_launch(struct dim3 grid, struct dim3 block, unsigned shared) {
    return grid.x && grid.y * grid.z * block.y * block.z == 1 && block.x && block.x % 32 == 0 && block.x <= 1024 && shared <= allowed_shared;
}

#define CALL(name, parameters, ...) \
    int name parameters { const int status = note(#name); if (status) return status; __VA_ARGS__; return 0; }
#define NEED(...) if (!(__VA_ARGS__)) return INVALID_VALUE
#define BOTH(cuda, hip, parameters, ...) \
    CALL(cuda, parameters, if (current != 1) return INVALID_CONTEXT; __VA_ARGS__) \
    CALL(hip, parameters, if (current != 1) return INVALID_CONTEXT; allowed_shared = 64 << 10; __VA_ARGS__)

// Such a call spoils the graph that another thread captures, unless this thread has relaxed its mode.
#define UNSAFE_IN_CAPTURE if (setting("FAKE_CAPTURE", 0) && capture_mode != RELAXED) return CAPTURE_UNSUPPORTED

BOTH(cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode, (int* mode),
     const int wanted = *mode; NEED(wanted == 0 || wanted == RELAXED); *mode = capture_mode; capture_mode = wanted)
BOTH(cuMemGetInfo_v2, hipMemGetInfo, (size_t* left, size_t* all), *left = *all = setting("FAKE_FREE", 1 << 30))
BOTH(cuMemAlloc_v2, hipMalloc, (char** at, size_t bytes), UNSAFE_IN_CAPTURE; NEED(bytes); *at = allocate(bytes, 0))
BOTH(cuMemFree_v2, hipFree, (char* at), UNSAFE_IN_CAPTURE; NEED(release(at, 0)))
BOTH(cuMemHostAlloc, hipHostMalloc, (char** at, size_t bytes, unsigned flags), UNSAFE_IN_CAPTURE; NEED(bytes && !flags); *at = allocate(bytes, 1))
BOTH(cuMemFreeHost, hipHostFree, (char* at), UNSAFE_IN_CAPTURE; NEED(release(at, 1)))
BOTH(cuPointerGetAttribute, hipPointerGetAttribute, (int* ordinal, int which, char* at), NEED(which == 9 && is_allocated(at, 1)); *ordinal = 1)
BOTH(cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync, (char* to, char* from, size_t bytes, long stream),
     NEED(stream == STREAM && is_allocated(to, bytes) && !is_allocated(from, 1)); note_if_pageable(from, bytes); memcpy(to, from, bytes))
BOTH(cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, (char* to, char* from, size_t bytes, long stream),
     NEED(stream == STREAM && is_allocated(from, bytes) && !is_allocated(to, 1)); note_if_pageable(to, bytes); memcpy(to, from, bytes))
BOTH(cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync, (char* to, char* from, size_t bytes, long stream),
     NEED(stream == STREAM && is_allocated(from, bytes) && is_allocated(to, bytes) && (to + bytes <= from || from + bytes <= to));
     memcpy(to, from, bytes))
#define LOAD(name, kept) CALL(name, (long* module, char* image), \
    if (current != 1) return INVALID_CONTEXT; NEED(is_image(image)); modules[*module = ++module_count] = kept)
LOAD(cuModuleLoadData, memcpy(calloc(5, 1), image, 4))
LOAD(hipModuleLoadData, image)
BOTH(cuModuleUnload, hipModuleUnload, (long module), NEED(is_image(modules[module])); modules[module] = 0)
BOTH(cuModuleGetFunction, hipModuleGetFunction, (long* function, long module, char* name),
     NEED(is_image(modules[module]) && !strncmp(name, "fewmul_", 7)); *function = module)
BOTH(cuLaunchKernel, hipModuleLaunchKernel,
     (long function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared,
      long stream, char*** parameters, void* extra),
     NEED(!extra && stream == STREAM && is_launch((struct dim3){gx, gy, gz}, (struct dim3){bx, by, bz}, shared));
     NEED(can_run((struct kernel){function, {parameters[0][0], parameters[0][1]}})))
BOTH(cuStreamCreate, hipStreamCreateWithFlags, (long* stream, unsigned flags), NEED(flags == 1); *stream = STREAM)
BOTH(cuGraphCreate, hipGraphCreate, (long* graph, unsigned flags),
     NEED(!flags); graphs[0].is_alive = 1; graphs[0].count = 0; *graph = GRAPH)
// A node's handle is its number from 1, and each has to follow the one before.
#define ADD_KERNEL(name, layout) CALL(name, (long* node, long graph, long* before, size_t count, struct layout* own), \
    if (current != 1) return INVALID_CONTEXT; \
    NEED(graph == GRAPH && graphs[0].is_alive && (graphs[0].count ? count == 1 && *before == graphs[0].count : !count)); \
    NEED(!own->extra && is_launch(own->grid, own->block, own->shared)); \
    graphs[0].kernels[graphs[0].count] = (struct kernel){own->function, {own->parameters[0][0], own->parameters[0][1]}}; \
    *node = ++graphs[0].count)
ADD_KERNEL(cuGraphAddKernelNode_v2, cuda_node)
ADD_KERNEL(hipGraphAddKernelNode, hip_node)
BOTH(cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags, (long* executable, long graph, unsigned long long flags),
     NEED(graph == GRAPH && graphs[0].is_alive && graphs[0].count && !flags); graphs[*executable = ++graph_count] = graphs[0])
BOTH(cuGraphLaunch, hipGraphLaunch, (long executable, long stream),
     NEED(executable && graphs[executable].is_alive && stream == STREAM);
     for (int i = 0; i < graphs[executable].count; ++i) NEED(can_run(graphs[executable].kernels[i])))
BOTH(cuGraphDestroy, hipGraphDestroy, (long graph), NEED(graph == GRAPH && graphs[0].is_alive--))
BOTH(cuGraphExecDestroy, hipGraphExecDestroy, (long executable), NEED(executable && graphs[executable].is_alive--))
BOTH(cuStreamSynchronize, hipStreamSynchronize, (long stream), UNSAFE_IN_CAPTURE; NEED(stream == STREAM))
BOTH(cuCtxSynchronize, hipDeviceSynchronize, (void))
BOTH(cuEventCreate, hipEventCreateWithFlags, (long* event, unsigned flags), static long count; *event = ++count)
BOTH(cuEventRecord, hipEventRecord, (long event, long stream),
     NEED(event && (stream == STREAM || !stream)); if (!stream) last_recorded_on_default_stream = event)
BOTH(cuStreamWaitEvent, hipStreamWaitEvent, (long stream, long event, unsigned flags),
     NEED(stream == STREAM && event && event == last_recorded_on_default_stream && !flags))
BOTH(cuEventElapsedTime, hipEventElapsedTime, (float* time, long start, long end), NEED(start < end); *time = 1)

CALL(cuInit, (unsigned flags), if (!setting("FAKE_COUNT", 2)) return NO_DEVICE)
CALL(cuDriverGetVersion, (int* version), *version = 12040)
CALL(cuDeviceGetCount, (int* count), *count = setting("FAKE_COUNT", 2))
CALL(cuDeviceGet, (int* device, int ordinal), *device = 10 + ordinal)
CALL(cuDeviceGetName, (char* name, int length, int device), snprintf(name, length, "Fake %d", device - 10))
CALL(cuDeviceTotalMem_v2, (size_t* bytes, int device), *bytes = 24ul << 30)
CALL(cuDeviceGetAttribute, (int* value, int which, int device),
     *value = which == 75 ? (device == 10 ? 6 : 8) : which == 76 ? 1 + 5 * (device - 10) : which == 16 ? 82
         : which == 39 ? 1536 : which == 81 ? 100 << 10 : which == 82 ? 64 << 10 : 1000)
CALL(cuDevicePrimaryCtxRetain, (long* context, int device), *context = device - 10)
CALL(cuCtxPushCurrent_v2, (long context), NEED(depth < 8); before[depth++] = current; current = context)
CALL(cuCtxPopCurrent_v2, (long* context), NEED(depth > 1 || (depth && !capture_mode)); *context = current; current = before[--depth])
CALL(cuFuncSetAttribute, (long function, int which, unsigned bytes),
     NEED(which == 8 && bytes <= 99 << 10); if (bytes > allowed_shared) allowed_shared = bytes)
int cuGetErrorString(int status, const char** text) { *text = "a fake fault"; return 0; }

int hipGetLastError(void) { return note("hipGetLastError"); }
CALL(hipInit, (unsigned flags))
CALL(hipGetDeviceCount, (int* count), if (!(*count = setting("FAKE_COUNT", 2))) return NO_DEVICE)
CALL(hipGetDevicePropertiesR0600, (char* all, int device),
     memset(all, 0, 1472); sprintf(all, "Fake %d", device); *(size_t*)(all + 288) = 24ul << 30; *(int*)(all + 388) = 82;
     strcpy(all + 1160, device ? "gfx942:sramecc+:xnack-" : "gfx803"))
CALL(hipGetDevice, (int* device), *device = current)
CALL(hipSetDevice, (int device), current = device)
const char* hipGetErrorString(int status) { return "a fake fault"; }

#define COMPILER(prefix, code, target) \
    CALL(prefix##Version, (int* major, int* minor), *major = *minor = 1) \
    CALL(prefix##CreateProgram, (long* program, char* source), NEED(strstr(source, "KERNEL void KERNEL_NAME")); *program = 1) \
    CALL(prefix##CompileProgram, (long program, int count, char** options), \
         NEED(!strcmp(options[count - 1], target))) \
    CALL(prefix##DestroyProgram, (long* program), NEED(*program == 1)) \
    CALL(prefix##GetProgramLogSize, (long program, size_t* bytes), *bytes = 8) \
    CALL(prefix##GetProgramLog, (long program, char* log), strcpy(log, "its log")) \
    CALL(prefix##Get##code##Size, (long program, size_t* bytes), *bytes = 4) \
    CALL(prefix##Get##code, (long program, char* image), memcpy(image, "code", 4)) \
    const char* prefix##GetErrorString(int status) { return "a fake fault"; }

COMPILER(nvrtc, CUBIN, setting("FAKE_NEWEST", 90) < 86 ? "--gpu-architecture=compute_80" : "--gpu-architecture=sm_86")
COMPILER(hiprtc, Code, "--offload-arch=gfx942")

static const int capabilities[] = {70, 75, 80, 86, 90};

static int known_capabilities(void) {
    int count = 0;
    while (count < 5 && capabilities[count] <= setting("FAKE_NEWEST", 90)) ++count;
    return count;
}

CALL(nvrtcGetNumSupportedArchs, (int* count), *count = known_capabilities())
CALL(nvrtcGetSupportedArchs, (int* all), memcpy(all, capabilities, known_capabilities() * sizeof(int)))
CALL(nvrtcGetPTXSize, (long program, size_t* bytes), *bytes = 5)
CALL(nvrtcGetPTX, (long program, char* text), strcpy(text, "text"))
