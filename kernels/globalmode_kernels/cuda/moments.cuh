// Means and variances that stay accurate when the mean is large: sums of squares are always taken about
// a mean, and parts are joined by the formula of Chan, Golub and LeVeque.
#pragma once

#include "rows.cuh"

// Room for 64 registers. Left to itself, the assembler spills a few to fit more blocks on a multiprocessor.
#define NORM_KERNEL __global__ void __launch_bounds__(BLOCK, 4)

struct Moments {
    float count, mean, m2;  // m2 is the sum of squared distances from the mean
};

INLINE Moments join(const Moments& a, const Moments& b) {
    const float count = a.count + b.count;
    // An IEEE division has a slow branch, which would keep the callers' loops from unrolling.
    const float share = a.count > 0.0f ? __fdividef(b.count, count) : 1.0f;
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

INLINE Moments shuffled(const Moments& own, int distance) {
    return {shuffled(own.count, distance), shuffled(own.mean, distance), shuffled(own.m2, distance)};
}
