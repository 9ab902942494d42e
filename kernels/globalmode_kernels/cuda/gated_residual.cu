// x + gate * y, for x and y of [rows / tokens, tokens, channels].
#include "rows.cuh"

template <typename T, int N>
KERNEL gated_residual(const T* __restrict__ x, const T* __restrict__ y, const void* __restrict__ gate,
                      T* __restrict__ out, i64 rows, i64 tokens, i64 channels, i64 x_sample, i64 x_token,
                      i64 y_sample, i64 y_token, i64 gate_sample, i64 gate_token, i64 is_float) {
    const i64 row = row_of(blockIdx.x), sample = row / tokens, token = row - sample * tokens;
    if (row >= rows) return;
    x += sample * x_sample + token * x_token;
    y += sample * y_sample + token * y_token;
    const i64 gate_at = sample * gate_sample + token * gate_token;
#pragma unroll 2
    EACH_PACK(column, channels) {
        const Pack<float, N> residual = load_floats<N>(x + column);
        Pack<float, N> sum = load_floats<N>(y + column);
        multiply(sum, load_operand<N, T>(gate, is_float, gate_at + column));
        add(sum, residual);
        store_floats(out + row * channels + column, sum);
    }
}
