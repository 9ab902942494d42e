#include "common.cuh"

template <int N, typename T>
INLINE void add_at(i64 at, const T* __restrict__ x, T* __restrict__ out, float scalar) {
    Pack<float, N> pack = load_floats<N>(x + at);
#pragma unroll
    for (int i = 0; i < N; ++i) pack.at[i] += scalar;
    store_floats(out + at, pack);
}

// The scalar arrives by value: the launcher has read it from host memory.
template <typename T, int N>
KERNEL host_scalar_add(const T* __restrict__ x, T* __restrict__ out, i64 count, float scalar) {
    const i64 packs = count / N;
#pragma unroll 1
    for (i64 pack = thread_in_grid(); pack < packs; pack += threads_in_grid()) {
        add_at<N>(pack * N, x, out, scalar);
    }
    const i64 leftover = packs * N + thread_in_grid();
    if (leftover < count) add_at<1>(leftover, x, out, scalar);
}
