// For kernels in which blockDim.x threads, a power of two, share a row, and a block has blockDim.y rows.
#pragma once

#include "common.cuh"

INLINE i64 row_of(i64 block) { return block * blockDim.y + threadIdx.y; }

// The first column of each pack that this thread has in a row of `length`.
#define EACH_PACK(column, length) for (i64 column = threadIdx.x * N; column < (length); column += blockDim.x * N)

INLINE float join(float a, float b) { return a + b; }
INLINE float shuffled(float own, int distance) { return __shfl_xor_sync(0xffffffffu, own, distance); }

// Joins the values of a row's threads, and gives the result to each. The whole block must call it, and only once.
template <typename Value>
INLINE Value join_row(Value own) {
    __shared__ Value of_warp[BLOCK / WARP];
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        if (distance < int(blockDim.x)) own = join(own, shuffled(own, distance));
    }
    if (blockDim.x <= WARP) return own;
    const int warps = blockDim.x / WARP, first = threadIdx.y * warps;
    if (threadIdx.x % WARP == 0) of_warp[first + threadIdx.x / WARP] = own;
    __syncthreads();
    Value all = of_warp[first];
#pragma unroll 1
    for (int warp = 1; warp < warps; ++warp) all = join(all, of_warp[first + warp]);
    return all;
}
