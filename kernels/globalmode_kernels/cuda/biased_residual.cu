// (x + bias + residual + residual_bias) * factor. A channel lasts for `run` elements: all its pixels in a
// contiguous tensor, and one element in a channels-last one. Either bias may be null.
#include "common.cuh"

template <int N, typename T>
INLINE void add_bias(Pack<float, N>& sum, const void* bias, i64 is_float, i64 channel, i64 run) {
    if (!bias) return;
    if (run == 1) return add(sum, load_operand<N, T>(bias, is_float, channel));
    const float value = operand_or<T>(0.0f, bias, is_float, channel);
#pragma unroll
    for (int i = 0; i < N; ++i) sum.at[i] += value;
}

template <typename T, int N>
KERNEL biased_residual(const T* __restrict__ x, const T* __restrict__ residual, const void* __restrict__ bias,
                       const void* __restrict__ residual_bias, T* __restrict__ out, i64 count, i64 run,
                       i64 channels, i64 floats, float factor) {
#pragma unroll 1
    for (i64 at = thread_in_grid() * N; at < count; at += threads_in_grid() * N) {
        Pack<float, N> sum = load_floats<N>(x + at), other = load_floats<N>(residual + at);
        const i64 channel = at / run % channels;
        add_bias<N, T>(sum, bias, floats & 1, channel, run);
        add_bias<N, T>(other, residual_bias, floats & 2, channel, run);
#pragma unroll
        for (int i = 0; i < N; ++i) sum.at[i] = (sum.at[i] + other.at[i]) * factor;
        store_floats(out + at, sum);
    }
}
