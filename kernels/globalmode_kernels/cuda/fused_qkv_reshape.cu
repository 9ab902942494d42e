#include "common.cuh"

// Copies three strided 4-d tensors of one shape, [count / (size1 * size2 * size3), size1, size2, size3], to
// three contiguous ones. Threads walk the outputs, so stores are always coalesced, and one index
// calculation serves all three loads.
template <typename T, int N>
KERNEL fused_qkv_reshape(const T* __restrict__ q, const T* __restrict__ k, const T* __restrict__ v,
                         T* __restrict__ q_out, T* __restrict__ k_out, T* __restrict__ v_out,
                         i64 count, i64 size1, i64 size2, i64 size3,
                         i64 q0, i64 q1, i64 q2, i64 q3,
                         i64 k0, i64 k1, i64 k2, i64 k3,
                         i64 v0, i64 v1, i64 v2, i64 v3) {
#pragma unroll 1
    for (i64 at = thread_in_grid() * N; at < count; at += threads_in_grid() * N) {
        const i64 row = at / size3, i3 = at - row * size3;
        const i64 plane = row / size2, i2 = row - plane * size2;
        const i64 i0 = plane / size1, i1 = plane - i0 * size1;
        const Pack<T, N> from_q = load<N>(q + i0 * q0 + i1 * q1 + i2 * q2 + i3 * q3);
        const Pack<T, N> from_k = load<N>(k + i0 * k0 + i1 * k1 + i2 * k2 + i3 * k3);
        const Pack<T, N> from_v = load<N>(v + i0 * v0 + i1 * v1 + i2 * v2 + i3 * v3);
        store(q_out + at, from_q);
        store(k_out + at, from_k);
        store(v_out + at, from_v);
    }
}
