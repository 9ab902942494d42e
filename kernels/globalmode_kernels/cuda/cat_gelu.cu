// Each row of the result is a row of `first`, and then the GELU of a row of x.
#include "rows.cuh"

// (1 + tanh(u)) / 2 is the sigmoid of 2u, which takes one fast exponential.
INLINE float tanh_gelu(float x) {
    return __fdividef(x, 1.0f + __expf(-1.5957691216057308f * (x + 0.044715f * x * x * x)));
}

template <typename T, int N>
KERNEL cat_gelu(const T* __restrict__ first, const T* __restrict__ x, T* __restrict__ out, i64 rows, i64 tokens,
                i64 first_channels, i64 channels, i64 first_sample, i64 first_token, i64 x_sample, i64 x_token,
                i64 is_tanh) {
    const i64 row = row_of(blockIdx.x), sample = row / tokens, token = row - sample * tokens;
    if (row >= rows) return;
    const i64 first_at = sample * first_sample + token * first_token, x_at = sample * x_sample + token * x_token;
    out += row * (first_channels + channels);
#pragma unroll 2
    EACH_PACK(column, first_channels) {
        const Pack<T, N> pack = load<N>(first + first_at + column);
        store(out + column, pack);
    }
#pragma unroll 2
    EACH_PACK(column, channels) {
        Pack<float, N> pack = load_floats<N>(x + x_at + column);
#pragma unroll
        for (int i = 0; i < N; ++i) pack.at[i] = is_tanh ? tanh_gelu(pack.at[i]) : exact_gelu(pack.at[i]);
        store_floats(out + first_channels + column, pack);
    }
}
