// What every kernel uses. This compiles under NVRTC, which has no standard headers, and under g++.
//
// Kernels are templates over the element type T and the pack width N: 1, or as many elements as fill
// 16 bytes. The launcher picks the wide one only where every pack is aligned.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

using i64 = long long;

// The launchers start every block with this many threads.
constexpr int BLOCK = 256;
constexpr int WARP = 32;

#define KERNEL __global__ void __launch_bounds__(BLOCK)
#define INLINE __device__ __forceinline__

// N neighbouring elements, moved by one instruction for each 16 bytes.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T at[N];
};

template <int N, typename T>
INLINE Pack<T, N> load(const T* from) {
    return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <typename T, int N>
INLINE void store(T* to, const Pack<T, N>& pack) {
    *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

INLINE float widen(float x) { return x; }
INLINE float widen(__half x) { return __half2float(x); }
INLINE float widen(__nv_bfloat16 x) { return __bfloat162float(x); }

INLINE void narrow(float x, float& to) { to = x; }
INLINE void narrow(float x, __half& to) { to = __float2half_rn(x); }
INLINE void narrow(float x, __nv_bfloat16& to) { to = __float2bfloat16_rn(x); }

template <typename T, int N>
INLINE Pack<float, N> widen(const Pack<T, N>& stored) {
    Pack<float, N> floats;
#pragma unroll
    for (int i = 0; i < N; ++i) floats.at[i] = widen(stored.at[i]);
    return floats;
}

// All arithmetic is in float32, between these two.
template <int N, typename T>
INLINE Pack<float, N> load_floats(const T* from) {
    const Pack<T, N> stored = load<N>(from);
    return widen(stored);
}

template <typename T, int N>
INLINE void store_floats(T* to, const Pack<float, N>& floats) {
    Pack<T, N> stored;
#pragma unroll
    for (int i = 0; i < N; ++i) narrow(floats.at[i], stored.at[i]);
    store(to, stored);
}

template <int N>
INLINE void add(Pack<float, N>& to, const Pack<float, N>& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) to.at[i] += other.at[i];
}

template <int N>
INLINE void multiply(Pack<float, N>& to, const Pack<float, N>& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) to.at[i] *= other.at[i];
}

// Weights, gates and the like are of type T, or float32 as under autocast.
// A kernel's `floats` has one bit for each such operand, set for float32.
template <int N, typename T>
INLINE Pack<float, N> load_operand(const void* values, i64 is_float, i64 at) {
    if (is_float) return load<N>(static_cast<const float*>(values) + at);
    return load_floats<N>(static_cast<const T*>(values) + at);
}

template <typename T>
INLINE float operand_or(float absent, const void* values, i64 is_float, i64 at) {
    return values ? load_operand<1, T>(values, is_float, at).at[0] : absent;
}

INLINE float exact_gelu(float x) { return 0.5f * x * (1.0f + erff(x * 0.70710678118654752f)); }

INLINE i64 smaller(i64 a, i64 b) { return a < b ? a : b; }

// For loops that stride by the whole grid, so that any grid covers any size. They almost always run once,
// and unrolling one would add a 64-bit division for its trip count.
INLINE i64 thread_in_grid() { return i64(blockIdx.x) * BLOCK + threadIdx.x; }
INLINE i64 threads_in_grid() { return i64(gridDim.x) * BLOCK; }
