#include "common.cuh"

// Each row of x is `width` values and then `width` gates. Rows start `row_stride` elements apart.
template <typename T, int N>
KERNEL geglu(const T* __restrict__ x, T* __restrict__ out, i64 rows, i64 width, i64 row_stride) {
#pragma unroll 1
    for (i64 at = thread_in_grid() * N; at < rows * width; at += threads_in_grid() * N) {
        const i64 row = at / width;
        const T* from = x + row * row_stride + (at - row * width);
        Pack<float, N> value = load_floats<N>(from);
        const Pack<float, N> gate = load_floats<N>(from + width);
#pragma unroll
        for (int i = 0; i < N; ++i) value.at[i] *= exact_gelu(gate.at[i]);
        store_floats(out + at, value);
    }
}
