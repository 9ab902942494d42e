// (layer_norm(x) * weight + bias) * (offset + scale) + shift, for x of [rows / tokens, tokens, channels].
// The four operands may be null. A row is read twice, the second time from the cache.
#include "moments.cuh"

template <typename T, int N>
NORM_KERNEL modulated_layer_norm(const T* __restrict__ x, const void* __restrict__ scale,
                                 const void* __restrict__ shift, const void* __restrict__ weight,
                                 const void* __restrict__ bias, T* __restrict__ out, i64 rows, i64 tokens,
                                 i64 channels, i64 x_sample, i64 x_token, i64 scale_sample, i64 scale_token,
                                 i64 shift_sample, i64 shift_token, i64 floats, float offset, float eps) {
    const i64 row = row_of(blockIdx.x), sample = row / tokens, token = row - sample * tokens;
    const i64 length = row < rows ? channels : 0;
    const i64 from = sample * x_sample + token * x_token;
    Moments own = {};
#pragma unroll 4
    EACH_PACK(column, length) own = join(own, moments_of(load_floats<N>(x + from + column)));
    const Moments all = join_row(own);
    const float inverse = inverse_deviation(all, eps);

    const i64 scale_at = sample * scale_sample + token * scale_token;
    const i64 shift_at = sample * shift_sample + token * shift_token;
#pragma unroll 1
    EACH_PACK(column, length) {
        Pack<float, N> y = load_floats<N>(x + from + column), factor = {}, term = {};
#pragma unroll
        for (int i = 0; i < N; ++i) y.at[i] = (y.at[i] - all.mean) * inverse;
        if (weight) multiply(y, load_operand<N, T>(weight, floats & 4, column));
        if (bias) add(y, load_operand<N, T>(bias, floats & 8, column));
        if (scale) factor = load_operand<N, T>(scale, floats & 1, scale_at + column);
        if (shift) term = load_operand<N, T>(shift, floats & 2, shift_at + column);
#pragma unroll
        for (int i = 0; i < N; ++i) y.at[i] = y.at[i] * (offset + factor.at[i]) + term.at[i];
        store_floats(out + row * channels + column, y);
    }
}
