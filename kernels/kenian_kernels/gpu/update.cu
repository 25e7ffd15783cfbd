// The five stages of the Kenian update in CUDA. A block processes one chunk of one replica.
// No stage uses atomics, so the order of every sum is deterministic. The structs match layout.py.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <type_traits>

namespace {

constexpr int kWarp = 32;
constexpr int kThreads = 256;
constexpr int kWidth = 4;   // adjacent elements that a thread loads or stores in one access
constexpr int kRounds = 2;  // accesses a thread makes to each tensor: 256 * 4 * 2 is a chunk
constexpr int kSums = 4;
constexpr double kClipEps = 1e-6;

enum Stage { kSumGradients, kChooseClip, kUpdateMoments, kChooseScale, kApplyStep, kStages };
enum Sum { kBase, kBaseD, kCorrectionD, kSlice };

struct Chunk {
  int64_t tensor, start, length, replica_stride;
};
struct Address {
  void *param, *exp_avg, *exp_avg_sq, *slice_avg, *grad;
};
struct Coefficient {
  double step_size, grad_weight, beta2, square_weight, unbias, eps, decay, cap, max_grad_norm;
};
struct Statistics {
  double sums[kSums], scale, clip;
};
struct Job {
  const Chunk* chunks;
  const Address* addresses;
  const Coefficient* coefficients;
  double* partials;
  Statistics* statistics;
  int first, total_chunks;
};

// The type of the state and of the arithmetic, for parameters of type P.
template <typename P>
using State = std::conditional_t<std::is_same_v<P, double>, double, float>;

template <typename T>
struct alignas(sizeof(T) * kWidth) Vector {
  T at[kWidth];
};

// One thread's view of one chunk of one tensor. Element i of a thread is the same element
// whether or not the chunk is aligned, so alignment cannot change a sum.
template <typename T>
struct Span {
  static constexpr int kPerThread = kRounds * kWidth;
  T* data;
  int length;

  __device__ static int position(int i) {
    return (i / kWidth * kThreads + threadIdx.x) * kWidth + i % kWidth;
  }

  __device__ bool is_vectorizable() const {
    return length == kPerThread * kThreads && reinterpret_cast<uintptr_t>(data) % sizeof(Vector<T>) == 0;
  }

  __device__ void load(State<T> (&values)[kPerThread]) const {
    if (is_vectorizable()) {
#pragma unroll
      for (int i = 0; i < kPerThread; i += kWidth) {
        const Vector<T> vector = *reinterpret_cast<const Vector<T>*>(data + position(i));
#pragma unroll
        for (int j = 0; j < kWidth; ++j) values[i + j] = State<T>(vector.at[j]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        values[i] = position(i) < length ? State<T>(data[position(i)]) : 0;
      }
    }
  }

  __device__ void store(const State<T> (&values)[kPerThread]) const {
    if (is_vectorizable()) {
#pragma unroll
      for (int i = 0; i < kPerThread; i += kWidth) {
        Vector<T> vector;
#pragma unroll
        for (int j = 0; j < kWidth; ++j) vector.at[j] = T(values[i + j]);
        *reinterpret_cast<Vector<T>*>(data + position(i)) = vector;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        if (position(i) < length) data[position(i)] = T(values[i]);
      }
    }
  }
};

// The chunk, coefficients and outputs of one block.
template <typename P>
struct Task {
  Span<P> p, g;
  Span<State<P>> m, v, k;
  Coefficient c;
  double* sums;
  Statistics* statistics;

  __device__ Task(const Job& job, int block) {
    const int64_t index = job.first + block, replica = blockIdx.y;
    const Chunk chunk = job.chunks[index];
    const Address address = job.addresses[chunk.tensor];
    const int64_t start = replica * chunk.replica_stride + chunk.start;
    p = {static_cast<P*>(address.param) + start, int(chunk.length)};
    g = {static_cast<P*>(address.grad) + start, int(chunk.length)};
    m = {static_cast<State<P>*>(address.exp_avg) + start, int(chunk.length)};
    v = {static_cast<State<P>*>(address.exp_avg_sq) + start, int(chunk.length)};
    k = {static_cast<State<P>*>(address.slice_avg) + start, int(chunk.length)};
    c = job.coefficients[chunk.tensor * gridDim.y + replica];
    sums = job.partials + (replica * job.total_chunks + index) * kSums;
    statistics = job.statistics + replica;
  }

  __device__ State<P> denominator(State<P> square) const {
    return std::sqrt(square) * State<P>(c.unbias) + State<P>(c.eps);
  }
};

// Sums each value over the block. Only thread 0 gets the totals. Call it once in a kernel.
template <typename T, int N>
__device__ void reduce_block(T (&values)[N]) {
  __shared__ T by_warp[kThreads / kWarp][N];
  for (int n = 0; n < N; ++n) {
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      values[n] += __shfl_down_sync(0xffffffff, values[n], distance);
    }
    if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp][n] = values[n];
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kThreads / kWarp; ++warp) {
      for (int n = 0; n < N; ++n) values[n] += by_warp[warp][n];
    }
  }
}

// The first N columns of the partial sums, summed over all chunks. Only thread 0 gets them.
template <int N>
__device__ void sum_rows(const double* partials, int rows, double (&totals)[N]) {
#pragma unroll 8
  for (int row = threadIdx.x; row < rows; row += kThreads) {
    for (int n = 0; n < N; ++n) totals[n] += partials[row * kSums + n];
  }
  reduce_block(totals);
}

template <typename P>
__global__ void sum_squared_gradients(Job job) {
  const Task<P> task(job, blockIdx.x);
  if (!(task.c.max_grad_norm > 0)) return;
  State<P> grad[Span<P>::kPerThread], squares[1] = {};
  task.g.load(grad);
#pragma unroll
  for (int i = 0; i < Span<P>::kPerThread; ++i) squares[0] += grad[i] * grad[i];
  reduce_block(squares);
  if (threadIdx.x == 0) task.sums[0] = squares[0];
}

__global__ void choose_clip(Job job) {
  const Task<float> task(job, 0);
  if (!(task.c.max_grad_norm > 0)) return;
  double squares[1] = {};
  sum_rows(task.sums, job.total_chunks, squares);
  const double clip = task.c.max_grad_norm / (std::sqrt(squares[0]) + kClipEps);
  if (threadIdx.x == 0) task.statistics->clip = clip >= 1 ? 1 : clip;
}

// Updates both moments. If cap is 0, also applies AdamW's step; otherwise writes the sums.
template <typename P>
__global__ void update_moments(Job job) {
  using S = State<P>;
  constexpr int kPerThread = Span<P>::kPerThread;
  const Task<P> task(job, blockIdx.x);
  const Coefficient& c = task.c;
  const S clip = c.max_grad_norm > 0 ? task.statistics->clip : 1;

  // All loads come before any store, so that they are in flight together.
  S grad[kPerThread], mean[kPerThread], square[kPerThread], slice_or_param[kPerThread];
  task.g.load(grad);
  task.m.load(mean);
  task.v.load(square);
  c.cap > 0 ? task.k.load(slice_or_param) : task.p.load(slice_or_param);
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const S clipped = grad[i] * clip;
    mean[i] += (clipped - mean[i]) * S(c.grad_weight);
    square[i] = square[i] * S(c.beta2) + clipped * S(c.square_weight) * clipped;
  }
  task.m.store(mean);
  task.v.store(square);

  if (!(c.cap > 0)) {
    auto& param = slice_or_param;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      param[i] = param[i] * S(c.decay) - mean[i] * S(c.step_size) / task.denominator(square[i]);
    }
    task.p.store(param);
    return;
  }

  const auto& kappa = slice_or_param;
  S sums[kSums] = {};
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const S inverse = Span<P>::position(i) < task.p.length ? 1 / task.denominator(square[i]) : 0;
    const S ratio = mean[i] * inverse;
    sums[kBase] += ratio * ratio;
    sums[kBaseD] += ratio * mean[i];
    sums[kCorrectionD] += kappa[i] * inverse * kappa[i];
    sums[kSlice] += kappa[i] * kappa[i];
  }
  reduce_block(sums);
  if (threadIdx.x == 0) {
    task.sums[kBase] = sums[kBase] * c.step_size * c.step_size;
    task.sums[kBaseD] = sums[kBaseD] * c.step_size * c.step_size;
    task.sums[kCorrectionD] = c.step_size > 0 ? sums[kCorrectionD] : 0;
    task.sums[kSlice] = sums[kSlice];
  }
}

__global__ void choose_scale(Job job) {
  const Task<float> task(job, 0);
  if (!(task.c.cap > 0)) return;
  double totals[kSums] = {};
  sum_rows(task.sums, job.total_chunks, totals);
  if (threadIdx.x != 0) return;
  for (int n = 0; n < kSums; ++n) task.statistics->sums[n] = totals[n];
  const double uncapped = totals[kBase] / 2;
  const double capped = task.c.cap * std::sqrt(totals[kBaseD] / totals[kCorrectionD]);
  const double scale = uncapped < capped ? uncapped : capped;
  task.statistics->scale = scale < INFINITY ? scale : 0;  // NaN fails the test too
}

// Applies the step in reverse chunk order, because the last chunks are still in the L2 cache.
template <typename P>
__global__ void apply_step(Job job) {
  using S = State<P>;
  constexpr int kPerThread = Span<P>::kPerThread;
  const Task<P> task(job, gridDim.x - 1 - blockIdx.x);
  const Coefficient& c = task.c;
  if (!(c.cap > 0)) return;
  const S scale = task.statistics->scale;

  S param[kPerThread], mean[kPerThread], square[kPerThread], kappa[kPerThread] = {};
  task.p.load(param);
  task.m.load(mean);
  task.v.load(square);
  if (scale > 0 && c.step_size > 0) task.k.load(kappa);
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const S numerator = mean[i] * S(c.step_size) + kappa[i] * scale;
    param[i] = param[i] * S(c.decay) - numerator / task.denominator(square[i]);
  }
  task.p.store(param);
}

using Kernel = void (*)(Job);

template <typename P>
Kernel select_kernel(int stage) {
  const Kernel kernels[kStages] = {sum_squared_gradients<P>, choose_clip, update_moments<P>,
                                   choose_scale, apply_step<P>};
  return kernels[stage];
}

}  // namespace

// Queues one stage on the stream. Returns null on success, or CUDA's error string.
extern "C" const char* kenian_launch(int stage, int type, const void* chunks, const void* addresses,
                                     const void* coefficients, void* partials, void* statistics,
                                     int first, int total_chunks, int count, int replicas, int device,
                                     cudaStream_t stream) {
  const Kernel by_type[] = {select_kernel<float>(stage), select_kernel<double>(stage),
                            select_kernel<__nv_bfloat16>(stage), select_kernel<__half>(stage)};
  Job job = {static_cast<const Chunk*>(chunks),
             static_cast<const Address*>(addresses),
             static_cast<const Coefficient*>(coefficients),
             static_cast<double*>(partials),
             static_cast<Statistics*>(statistics),
             first,
             total_chunks};
  void* arguments[] = {&job};
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) {
    status = cudaLaunchKernel(reinterpret_cast<const void*>(by_type[type]), dim3(count, replicas),
                              dim3(kThreads), arguments, 0, stream);
  }
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
