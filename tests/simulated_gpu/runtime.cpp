// A stand-in for the CUDA runtime, which is preloaded in its place. Device memory is host memory, kernels do nothing,
// and the rules of stream capture hold. They are stricter towards other threads than CUDA's thread-local mode.
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#define EXPORT extern "C"
#define API EXPORT cudaError_t
#define LOCKED std::lock_guard<std::recursive_mutex> guard(mutex)

namespace {

size_t card_bytes = 80ull << 30;
constexpr int CUDA_VERSION_NUMBER = 13000;
constexpr int MULTIPROCESSORS = 132, THREADS_PER_BLOCK = 1024, SHARED_BYTES = 48 << 10, GRID_HEIGHT = 65535;  // an H100's

using Blocks = std::map<const char*, size_t>;  // sizes by address

struct Event {
  unsigned long long capture = 0;  // the capture in which it was recorded, if any
};

struct LaunchConfiguration {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};

// The containers are never destroyed, since torch frees memory while the process exits.
std::recursive_mutex mutex;
Blocks& device_blocks = *new Blocks;
Blocks& pinned_blocks = *new Blocks;
std::set<cudaStream_t>& captured_streams = *new std::set<cudaStream_t>;

size_t used_bytes, peak_bytes;
std::atomic<long> launches, synchronisations, event_waits;
long streams;
unsigned long long capture_number;
bool capture_is_broken, device_stays_blank;
char error_text[200];

thread_local cudaError_t last_error;
thread_local bool skips_copies;
thread_local LaunchConfiguration pushed;

cudaError_t fail(cudaError_t error, const char* text) {
  snprintf(error_text, sizeof error_text, "%s", text);
  return last_error = error;
}

cudaError_t break_capture(const char* text, cudaError_t error = cudaErrorStreamCaptureUnsupported) {
  capture_is_broken = true;
  return fail(error, text);
}

bool any_capture() {
  LOCKED;
  return !captured_streams.empty();
}

bool is_captured(cudaStream_t stream) {
  LOCKED;
  return captured_streams.count(stream);
}

cudaError_t launch_on(cudaStream_t stream) {
  launches++;
  if (!any_capture()) return cudaSuccess;
  if (!is_captured(stream)) return break_capture("work on a stream that is not captured, during capture");
  return capture_is_broken ? last_error = cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t synchronise() {
  synchronisations++;
  return any_capture() ? break_capture("the host waits for the GPU during capture") : cudaSuccess;
}

bool holds(const Blocks& blocks, const void* pointer) {
  LOCKED;
  auto address = static_cast<const char*>(pointer);
  auto block = blocks.upper_bound(address);
  if (block == blocks.begin()) return false;
  --block;
  return address < block->first + block->second;
}

bool writes(const void* target, cudaStream_t stream) {
  return !skips_copies && !is_captured(stream) && !(device_stays_blank && holds(device_blocks, target));
}

// Pages cost nothing until they are written. As with a real GPU, a forked child does not get them.
void* allocate(Blocks& blocks, size_t bytes) {
  void* pointer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  madvise(pointer, bytes, MADV_DONTFORK);
  blocks[static_cast<char*>(pointer)] = bytes;
  return pointer;
}

// The addresses stay taken and unreadable, so a graph that still uses them crashes.
size_t release(Blocks& blocks, void* pointer) {
  size_t bytes = blocks.extract(static_cast<char*>(pointer)).mapped();
  mmap(pointer, bytes, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return bytes;
}

// With SIMULATED_GPU_LOCK, the GPU is in exclusive-process mode: whoever opens it first holds that file's lock.
cudaError_t open_device() {
  LOCKED;
  static int lock = -1;
  const char* path = getenv("SIMULATED_GPU_LOCK");
  if (!path) return cudaSuccess;
  if (lock < 0) lock = open(path, O_CREAT | O_RDWR | O_CLOEXEC, 0600);
  if (flock(lock, LOCK_EX | LOCK_NB) == 0) return cudaSuccess;
  return fail(cudaErrorDevicesUnavailable, "CUDA-capable device(s) is/are busy or unavailable");
}

template <typename Place, typename Value>
cudaError_t answer(Place* place, Value value) {
  if (place) *place = value;
  return cudaSuccess;
}

const auto ANY_GRAPH = reinterpret_cast<cudaGraph_t>(8);

}  // namespace

// What the tests ask.

EXPORT long simulated_launches() { return launches; }
EXPORT long simulated_synchronisations() { return synchronisations; }
EXPORT long simulated_event_waits() { return event_waits; }
EXPORT size_t simulated_peak_bytes() { return peak_bytes; }
EXPORT void simulated_reset_peak() { peak_bytes = used_bytes; }
EXPORT void simulated_set_free_bytes(size_t bytes) { card_bytes = used_bytes + bytes; }
EXPORT void simulated_stay_blank(bool blank) { device_stays_blank = blank; }
EXPORT void simulated_skip_copies(bool skip) { skips_copies = skip; }

// The driver and the device.

EXPORT int cuInit(unsigned) { return 0; }
EXPORT int cuCtxGetCurrent(void** context) { return answer(context, &mutex); }
EXPORT int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer(is_active, 1);
}

EXPORT const char* cudaGetErrorString(cudaError_t) { return error_text; }
API cudaPeekAtLastError() { return last_error; }
API cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

API cudaDriverGetVersion(int* version) { return answer(version, CUDA_VERSION_NUMBER); }
API cudaRuntimeGetVersion(int* version) { return answer(version, CUDA_VERSION_NUMBER); }
API cudaGetDeviceCount(int* count) { return answer(count, 1); }
API cudaGetDevice(int* device) { return answer(device, 0); }
API cudaSetDevice(int) { return open_device(); }
API cudaDeviceSynchronize() { return synchronise(); }

API cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  *device = {};
  strcpy(device->name, "Simulated GPU");
  device->major = 9;
  device->totalGlobalMem = card_bytes;
  device->l2CacheSize = 50 << 20;
  device->multiProcessorCount = MULTIPROCESSORS;
  device->warpSize = 32;
  device->maxThreadsPerBlock = device->maxThreadsDim[0] = device->maxThreadsDim[1] = THREADS_PER_BLOCK;
  device->maxThreadsDim[2] = 64;
  device->maxThreadsPerMultiProcessor = 2048;
  device->maxBlocksPerMultiProcessor = 32;
  device->regsPerBlock = device->regsPerMultiprocessor = 65536;
  device->sharedMemPerBlock = SHARED_BYTES;
  device->sharedMemPerBlockOptin = device->sharedMemPerMultiprocessor = 227 << 10;
  device->maxGridSize[0] = INT_MAX;
  device->maxGridSize[1] = device->maxGridSize[2] = GRID_HEIGHT;
  return cudaSuccess;
}

API cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return answer(value, 9);
    case cudaDevAttrComputeCapabilityMinor: return answer(value, 0);
    case cudaDevAttrMultiProcessorCount: return answer(value, MULTIPROCESSORS);
    case cudaDevAttrMaxGridDimX: return answer(value, INT_MAX);
    case cudaDevAttrMaxSharedMemoryPerBlock: return answer(value, SHARED_BYTES);
    default: return answer(value, THREADS_PER_BLOCK);
  }
}

// Memory.

API cudaMalloc(void** pointer, size_t bytes) {
  LOCKED;
  if (cudaError_t error = open_device()) return error;
  if (used_bytes + bytes > card_bytes) return fail(cudaErrorMemoryAllocation, "out of memory");
  used_bytes += bytes;
  peak_bytes = std::max(peak_bytes, used_bytes);
  return answer(pointer, allocate(device_blocks, bytes));
}

API cudaFree(void* pointer) {
  LOCKED;
  if (!pointer) return cudaSuccess;
  if (any_capture()) return break_capture("cudaFree during capture");
  used_bytes -= release(device_blocks, pointer);
  return cudaSuccess;
}

API cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  LOCKED;
  return answer(pointer, allocate(pinned_blocks, bytes));
}

API cudaFreeHost(void* pointer) {
  LOCKED;
  release(pinned_blocks, pointer);
  return cudaSuccess;
}

API cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = card_bytes - used_bytes;
  return answer(total_bytes, card_bytes);
}

API cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  if (holds(device_blocks, pointer)) attributes->type = cudaMemoryTypeDevice;
  if (holds(pinned_blocks, pointer)) attributes->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

API cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  // A graph can hold a copy from pinned memory, which it reads again at each replay.
  bool is_allowed = holds(device_blocks, target) && (holds(pinned_blocks, source) || holds(device_blocks, source));
  if (is_captured(stream) && !is_allowed) return break_capture("a copy between host and device during capture");
  if (writes(target, stream)) memmove(target, source, bytes);
  return launch_on(stream);
}

API cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  if (writes(target, stream)) memset(target, value, bytes);
  return launch_on(stream);
}

// Streams and events. All work is done as soon as it is launched.

API cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -3);
}

API cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  LOCKED;
  return answer(stream, reinterpret_cast<cudaStream_t>(4096 + 16 * streams++));
}

API cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }
API cudaStreamSynchronize(cudaStream_t) { return synchronise(); }
API cudaStreamQuery(cudaStream_t stream) {
  return is_captured(stream) ? break_capture("cudaStreamQuery during capture") : cudaSuccess;
}

API cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return answer(event, cudaEvent_t(new Event)); }
API cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { return answer(milliseconds, 1); }
API cudaEventDestroy(cudaEvent_t event) {
  delete reinterpret_cast<Event*>(event);
  return cudaSuccess;
}

API cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return answer(&reinterpret_cast<Event*>(event)->capture, is_captured(stream) ? capture_number : 0);
}

API cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) { return cudaEventRecord(event, stream); }
API cudaEventQuery(cudaEvent_t event) {
  return reinterpret_cast<Event*>(event)->capture ? break_capture("the host asks for a captured event") : cudaSuccess;
}

API cudaEventSynchronize(cudaEvent_t event) {
  event_waits++;
  return cudaEventQuery(event);
}

// A stream joins a capture by waiting for one of its events.
API cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  LOCKED;
  if (!any_capture()) return cudaSuccess;
  if (reinterpret_cast<Event*>(event)->capture != capture_number) {
    if (!is_captured(stream)) return cudaSuccess;
    return break_capture("a captured stream waits for uncaptured work", cudaErrorStreamCaptureIsolation);
  }
  if (!stream) return break_capture("the default stream waits for captured work", cudaErrorStreamCaptureImplicit);
  captured_streams.insert(stream);
  return cudaSuccess;
}

// Graphs. What they compute is recorded and replayed in operators.py.

API cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
API cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  LOCKED;
  captured_streams.insert(stream);
  capture_number++;
  capture_is_broken = false;
  return cudaSuccess;
}

API cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  LOCKED;
  captured_streams.clear();
  if (!capture_is_broken) return answer(graph, ANY_GRAPH);
  *graph = nullptr;
  return fail(cudaErrorStreamCaptureInvalidated, "operation failed due to a previous error during capture");
}

API cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  if (!is_captured(stream)) return answer(status, cudaStreamCaptureStatusNone);
  return answer(status, capture_is_broken ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive);
}

API cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* number,
                             cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                             size_t* dependencies) {
  answer(number, capture_number);
  answer(graph, ANY_GRAPH);
  answer(dependencies, 0);
  return cudaStreamIsCapturing(stream, status);
}

API cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { return answer(count, 1); }
API cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return answer(executable, reinterpret_cast<cudaGraphExec_t>(graph));
}

API cudaGraphLaunch(cudaGraphExec_t, cudaStream_t stream) { return launch_on(stream); }
API cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
API cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

// Kernels.

API cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
API cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = THREADS_PER_BLOCK;
  attributes->numRegs = 32;
  return cudaSuccess;
}

API cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return answer(blocks, 2);
}

API cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
  bool grid_fits = grid.x && grid.y && grid.z && grid.y <= GRID_HEIGHT && grid.z <= GRID_HEIGHT;
  if (!grid_fits || block.x * block.y * block.z > THREADS_PER_BLOCK) {
    return fail(cudaErrorInvalidConfiguration, "invalid configuration argument");
  }
  return launch_on(stream);
}

API cudaLaunchKernelExC(const cudaLaunchConfig_t* configuration, const void*, void**) {
  return launch_on(configuration->stream);
}

// nvcc turns kernel<<<...>>>() into these four.

EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  pushed = {grid, block, shared_bytes, stream};
  return 0;
}

API __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  return answer(stream, pushed.stream);
}

API __cudaGetKernel(const void** kernel, const void* function) { return answer(kernel, function); }
API __cudaLaunchKernel(void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}
