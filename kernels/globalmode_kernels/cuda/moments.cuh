// Means and variances that stay accurate when the mean is large: sums of squares are always taken about
// a mean, and parts are joined by the formula of Chan, Golub and LeVeque.
#pragma once

#include "common.cuh"

struct Moments {
    float count, mean, m2;  // m2 is the sum of squared distances from the mean
};

INLINE Moments join(const Moments& a, const Moments& b) {
    const float count = a.count + b.count;
    const float share = count > 0.0f ? b.count / count : 0.0f;
    const float gap = b.mean - a.mean;
    return {count, a.mean + gap * share, a.m2 + b.m2 + (gap * share) * (gap * a.count)};
}

template <int N>
INLINE Moments moments_of(const Pack<float, N>& pack) {
    float sum = 0.0f, m2 = 0.0f;
#pragma unroll
    for (int i = 0; i < N; ++i) sum += pack.at[i];
    const float mean = sum / N;
#pragma unroll
    for (int i = 0; i < N; ++i) m2 += (pack.at[i] - mean) * (pack.at[i] - mean);
    return {float(N), mean, m2};
}

INLINE float inverse_deviation(const Moments& moments, float eps) {
    return rsqrtf(moments.m2 / moments.count + eps);
}

// Joins the moments of a 1-d block's threads, and gives all of them the same result. Call it once per kernel.
INLINE Moments join_block(Moments own) {
    __shared__ Moments of_warp[BLOCK / WARP];
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        const Moments other = {__shfl_xor_sync(0xffffffffu, own.count, distance),
                               __shfl_xor_sync(0xffffffffu, own.mean, distance),
                               __shfl_xor_sync(0xffffffffu, own.m2, distance)};
        own = join(own, other);
    }
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = own;
    __syncthreads();
    Moments all = of_warp[0];
#pragma unroll
    for (int warp = 1; warp < BLOCK / WARP; ++warp) all = join(all, of_warp[warp]);
    return all;
}
