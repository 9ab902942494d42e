// Queries, keys and values on their way to attention: RMSNorm, joining two runs of tokens, and the rotary
// embedding. Each block serves one of the three.
#include "rows.cuh"

// One of q, k and v. A token has `width` elements, which are normed in rows of `span`: one head, or all.
// The result has `tokens`: `first_tokens` from `first`, and the rest from `second`.
template <typename T>
struct Stream {
    const T *first, *second;
    const void *first_weight, *second_weight;
    T* out;
    i64 blocks, first_tokens, tokens, width, span, first_sample, first_token, second_sample, second_token, floats;
};

// cos and sin are [tokens, head_dim], or null. With `per_pair`, a pair takes its first cosine and second sine.
struct Rotary {
    const void *cos, *sin;
    i64 head_dim, floats, per_pair;
};

// A thread needs both elements of a rotated pair. So where packs are narrow it takes two, one at a time.
template <int N, int M, typename T>
INLINE Pack<float, M> gather(const void* values, i64 is_float, i64 at, bool has_second) {
    if constexpr (N == M) {
        return load_operand<N, T>(values, is_float, at);
    } else {
        const float first = load_operand<1, T>(values, is_float, at).at[0];
        return {{first, has_second ? load_operand<1, T>(values, is_float, at + 1).at[0] : 0.0f}};
    }
}

template <int WIDTH, typename T>
INLINE void prepare(const Stream<T>& stream, const Rotary& rotary, i64 block, i64 samples, float eps) {
    constexpr int N = WIDTH == 1 ? 2 : WIDTH;
    const i64 row = row_of(block), rows_per_token = stream.width / stream.span;
    const i64 place = row / rows_per_token, start = (row - place * rows_per_token) * stream.span;
    const i64 sample = place / stream.tokens, token = place - sample * stream.tokens;
    const i64 length = sample < samples ? stream.span : 0;
    const bool is_first = token < stream.first_tokens;
    const T* x = is_first ? stream.first : stream.second;
    const i64 from = start + (is_first ? sample * stream.first_sample + token * stream.first_token
                                       : sample * stream.second_sample +
                                             (token - stream.first_tokens) * stream.second_token);
    const void* weight = is_first ? stream.first_weight : stream.second_weight;

    float inverse = 1.0f;
    if (stream.first_weight || stream.second_weight) {
        float squares = 0.0f;
#pragma unroll 4
        EACH_PACK(column, length) {
            const Pack<float, N> y = gather<WIDTH, N, T>(x, 0, from + column, column + 1 < length);
#pragma unroll
            for (int i = 0; i < N; ++i) squares += y.at[i] * y.at[i];
        }
        inverse = rsqrtf(join_row(squares) / stream.span + eps);
    }

#pragma unroll 2
    EACH_PACK(column, length) {
        const bool has_second = column + 1 < length;
        Pack<float, N> y = gather<WIDTH, N, T>(x, 0, from + column, has_second);
        if (weight) {
            multiply(y, gather<WIDTH, N, T>(weight, stream.floats & (is_first ? 1 : 2), column, has_second));
#pragma unroll
            for (int i = 0; i < N; ++i) y.at[i] *= inverse;
        }
        if (rotary.cos) {
            const i64 at = token * rotary.head_dim + unsigned(column) % unsigned(rotary.head_dim);
            const Pack<float, N> cos = gather<WIDTH, N, T>(rotary.cos, rotary.floats & 1, at, true);
            const Pack<float, N> sin = gather<WIDTH, N, T>(rotary.sin, rotary.floats & 2, at, true);
#pragma unroll
            for (int i = 0; i < N; i += 2) {
                const float a = y.at[i], b = y.at[i + 1];
                y.at[i] = a * cos.at[i] - b * (rotary.per_pair ? sin.at[i + 1] : sin.at[i]);
                y.at[i + 1] = b * (rotary.per_pair ? cos.at[i] : cos.at[i + 1]) + a * sin.at[i + 1];
            }
        }
        T* to = stream.out + row * stream.span + column;
        if constexpr (N == WIDTH) {
            store_floats(to, y);
        } else {
            narrow(y.at[0], to[0]);
            if (has_second) narrow(y.at[1], to[1]);
        }
    }
}

#define POINTERS(s) \
    const T *s##_first, const T *s##_second, const void *s##_first_weight, const void *s##_second_weight, T *s##_out
#define SIZES(s)                                                                                          \
    i64 s##_blocks, i64 s##_first_tokens, i64 s##_tokens, i64 s##_width, i64 s##_span, i64 s##_first_sample, \
        i64 s##_first_token, i64 s##_second_sample, i64 s##_second_token, i64 s##_floats
#define OWN(name) (is_q ? q_##name : is_k ? k_##name : v_##name)

template <typename T, int N>
KERNEL prepare_qkv(POINTERS(q), POINTERS(k), POINTERS(v), const void* cos, const void* sin, SIZES(q), SIZES(k),
                   SIZES(v), i64 samples, i64 head_dim, i64 floats, i64 per_pair, float eps) {
    const bool is_q = blockIdx.x < q_blocks, is_k = !is_q && blockIdx.x < q_blocks + k_blocks;
    const Stream<T> stream = {OWN(first),         OWN(second),       OWN(first_weight), OWN(second_weight),
                              OWN(out),           OWN(blocks),       OWN(first_tokens), OWN(tokens),
                              OWN(width),         OWN(span),         OWN(first_sample), OWN(first_token),
                              OWN(second_sample), OWN(second_token), OWN(floats)};
    const Rotary rotary = {is_q || is_k ? cos : nullptr, sin, head_dim, floats, per_pair};
    prepare<N>(stream, rotary, blockIdx.x - (is_q ? 0 : is_k ? q_blocks : q_blocks + k_blocks), samples, eps);
}
