// Tiny kernels, each with one fault or one virtue, that show the checks of machine code to work.
#include <cuda_fp16.h>

#include <cstdint>

__global__ void wide_copy(const uint4* x, uint4* out) {
  out[threadIdx.x] = x[threadIdx.x];
}

__global__ void narrow_copy(const uint2* x, uint2* out) {
  out[threadIdx.x] = x[threadIdx.x];
}

// Registers cannot be indexed at run time.
__global__ void local_array(const int* x, int* out) {
  int counts[64] = {};
  for (int i = 0; i < x[0]; ++i) {
    ++counts[x[i]];
  }
  *out = counts[x[1]];
}

// Two blocks of this size leave a thread 32 registers.
__global__ void __launch_bounds__(1024, 2) spills(volatile float* x) {
  float held[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    held[i] = x[i];
  }
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    x[i] = held[63 - i];
  }
}

template <class T>
__global__ void global_atomic(const T* x, T* sum) {
  atomicAdd(sum, x[threadIdx.x]);
}
template __global__ void global_atomic(const __half*, __half*);
template __global__ void global_atomic(const float*, float*);
template __global__ void global_atomic(const double*, double*);

__global__ void shared_atomic(float* x) {
  __shared__ float sum;
  atomicAdd(&sum, x[threadIdx.x]);
  __syncthreads();
  *x = sum;
}

template <class Index>
__global__ void quotient_in_loop(const uint4* x, uint4* out, Index size, Index width) {
#pragma unroll 1
  for (Index i = threadIdx.x; i < size; i += blockDim.x) {
    out[i] = x[i / width];
  }
}
template __global__ void quotient_in_loop(const uint4*, uint4*, int, int);
template __global__ void quotient_in_loop(const uint4*, uint4*, int64_t, int64_t);
template __global__ void quotient_in_loop(const uint4*, uint4*, uint64_t, uint64_t);

__global__ void remainder_in_loop(const uint4* x, uint4* out, int64_t size, int64_t width) {
#pragma unroll 1
  for (int64_t i = threadIdx.x; i < size; i += blockDim.x) {
    out[i] = x[i % width];
  }
}

__global__ void quotient_per_run(const uint4* x, uint4* out, int64_t size, int64_t width) {
#pragma unroll 1
  for (int64_t run = threadIdx.x; run < size; run += blockDim.x) {
    const uint4* row = x + run / width;
#pragma unroll 1
    for (int64_t i = 0; i < width; ++i) {
      out[run * width + i] = row[i];
    }
  }
}

__global__ void loads_together(const uint4* x, uint4* out) {
  const uint4 a = x[0], b = x[32], c = x[64], d = x[96];
  out[0] = d;
  out[32] = c;
  out[64] = b;
  out[96] = a;
}

// `out` may overlap `x`, so no load can pass the store before it.
__global__ void loads_in_turn(const uint4* x, uint4* out) {
  out[0] = x[0];
  out[32] = x[32];
  out[64] = x[64];
  out[96] = x[96];
}
