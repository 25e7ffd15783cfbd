// Lets the host compiler run update.cu unchanged. Blocks run one after another, and a block's
// threads are coroutines that yield at each barrier or shuffle.
//
// This checks indexing, arithmetic and barrier placement. It does not test the GPU's
// memory model, its driver or its speed.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <ucontext.h>

#include <vector>

#undef __shared__
#define __shared__ static
#define cudaSetDevice(device) cudaSuccess
#define cudaLaunchKernel emulated::launch

inline uint3 threadIdx, blockIdx;
inline dim3 gridDim;

namespace emulated {

constexpr unsigned kWarp = 32, kMaxThreads = 1024, kStackBytes = 1 << 15;
enum class Status { kReady, kAtShuffle, kAtBarrier, kDone };

// As large as the kernels' one argument, which is passed by value.
struct Argument {
  void* words[6];
};

inline ucontext_t scheduler, threads[kMaxThreads];
inline Status status[kMaxThreads];
inline double lanes[kMaxThreads];
inline void (*kernel)(Argument);
inline Argument argument;

inline void wait(Status reason) {
  status[threadIdx.x] = reason;
  swapcontext(&threads[threadIdx.x], &scheduler);
}

inline void run_thread() {
  kernel(argument);
  status[threadIdx.x] = Status::kDone;
}

// Runs a warp until it reaches a barrier or ends. Returns false if its threads diverge.
inline bool run_warp(unsigned first) {
  do {
    for (threadIdx.x = first; threadIdx.x < first + kWarp; ++threadIdx.x) {
      swapcontext(&scheduler, &threads[threadIdx.x]);
      if (status[threadIdx.x] != status[first]) return false;
    }
  } while (status[first] == Status::kAtShuffle);
  return true;
}

// Warp 0 runs as far ahead as possible, so a missing barrier makes it read stale sums.
inline bool run_block(unsigned size) {
  static std::vector<char> stacks(kMaxThreads * kStackBytes);
  for (unsigned thread = 0; thread < size; ++thread) {
    getcontext(&threads[thread]);
    threads[thread].uc_stack = {&stacks[thread * kStackBytes], 0, kStackBytes};
    threads[thread].uc_link = &scheduler;
    makecontext(&threads[thread], run_thread, 0);
  }
  do {
    for (unsigned first = 0; first < size; first += kWarp) {
      if (!run_warp(first) || status[first] != status[0]) return false;
    }
  } while (status[0] == Status::kAtBarrier);
  return true;
}

inline cudaError_t launch(const void* function, dim3 grid, dim3 block, void** arguments, size_t,
                          cudaStream_t) {
  kernel = reinterpret_cast<void (*)(Argument)>(const_cast<void*>(function));
  argument = *static_cast<Argument*>(arguments[0]);
  gridDim = grid;
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
      if (!run_block(block.x)) return cudaErrorLaunchFailure;
    }
  }
  return cudaSuccess;
}

}  // namespace emulated

inline void __syncthreads() { emulated::wait(emulated::Status::kAtBarrier); }

template <typename T>
T __shfl_down_sync(unsigned, T value, unsigned distance) {
  using namespace emulated;
  lanes[threadIdx.x] = value;
  wait(Status::kAtShuffle);
  if (threadIdx.x % kWarp + distance < kWarp) value = lanes[threadIdx.x + distance];
  wait(Status::kAtShuffle);
  return value;
}
