// silu(group_norm(x + conv_bias + embedding)). A batch of one has too few groups to fill a GPU with a block
// each, so groups are cut into chunks: one kernel takes each chunk's moments, and the next joins them.
#include "moments.cuh"

// What there is for each channel. Any of the four may be null.
template <typename T>
struct Operands {
    const void *weights, *biases, *conv_biases, *embeddings;
    i64 floats, embedding_stride;

    INLINE float weight(i64 channel) const { return operand_or<T>(1.0f, weights, floats & 1, channel); }
    INLINE float bias(i64 channel) const { return operand_or<T>(0.0f, biases, floats & 2, channel); }
    // What is added to x before the norm. It moves a channel's mean, and leaves its spread alone.
    INLINE float added(i64 sample, i64 channel) const {
        return operand_or<T>(0.0f, conv_biases, floats & 4, channel) +
               operand_or<T>(0.0f, embeddings, floats & 8, sample * embedding_stride + channel);
    }
};

#define OPERANDS const void *weights, const void *biases, const void *conv_biases, const void *embeddings

// The mean is subtracted first: folded into the shift, a large one would cancel the result's digits.
INLINE float norm_silu(float x, float mean, float scale, float shift) {
    const float y = (x - mean) * scale + shift;
    return __fdividef(y, 1.0f + __expf(-y));
}

// Contiguous: a group is `length` neighbouring elements. Block b has chunk b % chunks of group b / chunks.

// Steps through a group by a block's width, and knows the channel without a division at each step.
template <int N>
struct Walk {
    i64 at, channel, pixel, pixels;
    int channels_per_step, pixels_per_step;

    INLINE Walk(i64 start, i64 first_channel, i64 pixels) : at(start + threadIdx.x * N), pixels(pixels) {
        channel = first_channel + at / pixels, pixel = at % pixels;
        channels_per_step = BLOCK * N / pixels, pixels_per_step = BLOCK * N % pixels;
    }
    INLINE void step() {
        at += BLOCK * N, pixel += pixels_per_step;
        const bool wraps = pixel >= pixels;
        channel += channels_per_step + wraps, pixel -= wraps ? pixels : 0;
    }
};

template <int N, typename T>
INLINE Moments own_moments(const T* __restrict__ group, Walk<N> walk, i64 stop, const Operands<T>& operands,
                           i64 sample) {
    // Loads come first, four at a time, so that they are in flight together whatever the compiler unrolls.
    constexpr int AHEAD = 4;
    Moments own = {};
#pragma unroll 1
    while (walk.at < stop) {
        Pack<T, N> packs[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            packs[i] = load<N>(group + smaller(walk.at + i * BLOCK * N, stop - N));
        }
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            if (walk.at >= stop) break;
            Moments part = moments_of(widen(packs[i]));
            part.mean += operands.added(sample, walk.channel);
            own = join(own, part);
            walk.step();
        }
    }
    return own;
}

template <typename T, int N>
NORM_KERNEL contiguous_moments(const T* __restrict__ x, Moments* __restrict__ partials, OPERANDS, i64 length,
                               i64 chunks, i64 chunk_length, i64 groups, i64 pixels, i64 floats,
                               i64 embedding_stride, float) {
    const Operands<T> operands = {weights, biases, conv_biases, embeddings, floats, embedding_stride};
    const i64 group = blockIdx.x / chunks, start = blockIdx.x % chunks * chunk_length;
    const i64 stop = smaller(start + chunk_length, length);
    const Walk<N> walk(start, group % groups * (length / pixels), pixels);
    const Moments all = join_row(own_moments(x + group * length, walk, stop, operands, group / groups));
    if (threadIdx.x == 0) partials[blockIdx.x] = all;
}

// For small groups `partials` is null, and this kernel is the only one.
template <typename T, int N>
__global__ void __launch_bounds__(BLOCK, 3)  // needs a few more than 64 registers
contiguous_apply(const T* __restrict__ x, const Moments* __restrict__ partials, OPERANDS, T* __restrict__ out,
                 i64 length, i64 chunks, i64 chunk_length, i64 groups, i64 pixels, i64 floats,
                 i64 embedding_stride, float eps) {
    const Operands<T> operands = {weights, biases, conv_biases, embeddings, floats, embedding_stride};
    // Last block first: what the previous kernel read last is the most likely to be still in the cache.
    const i64 block = gridDim.x - 1 - blockIdx.x;
    const i64 group = block / chunks, start = block % chunks * chunk_length;
    const i64 stop = smaller(start + chunk_length, length);
    const i64 sample = group / groups, first_channel = group % groups * (length / pixels);
    x += group * length;
    out += group * length;

    Moments own = {};
    if (partials) {
#pragma unroll 1
        for (i64 chunk = threadIdx.x; chunk < chunks; chunk += BLOCK) {
            own = join(own, partials[group * chunks + chunk]);
        }
    } else {
        own = own_moments(x, Walk<N>(0, first_channel, pixels), length, operands, sample);
    }
    const Moments all = join_row(own);
    const float inverse = inverse_deviation(all, eps);

#pragma unroll 2
    for (Walk<N> walk(start, first_channel, pixels); walk.at < stop; walk.step()) {
        Pack<float, N> pack = load_floats<N>(x + walk.at);
        const float mean = all.mean - operands.added(sample, walk.channel);
        const float scale = inverse * operands.weight(walk.channel), shift = operands.bias(walk.channel);
#pragma unroll
        for (int i = 0; i < N; ++i) pack.at[i] = norm_silu(pack.at[i], mean, scale, shift);
        store_floats(out + walk.at, pack);
    }
}

// Channels-last: x is [samples, pixels, channels], and a pack may straddle groups. So a thread keeps to N
// channels and walks down the pixels; a block is blockDim.x such columns by blockDim.y pixels.

struct Tile {
    i64 sample, chunk, channel, start, stop;
};

template <int N>
INLINE Tile tile_of(i64 block, i64 pixels, i64 channels, i64 chunks, i64 chunk_pixels) {
    const i64 across = (channels / N + blockDim.x - 1) / blockDim.x;
    const i64 chunk = block / across % chunks, start = chunk * chunk_pixels;
    const i64 channel = (block % across * blockDim.x + threadIdx.x) * N;
    const i64 stop = channel < channels ? smaller(start + chunk_pixels, pixels) : start;
    return {block / across / chunks, chunk, channel, start, stop};
}

// Writes partials[sample][chunk][channel].
template <typename T, int N>
NORM_KERNEL channels_last_moments(const T* __restrict__ x, Moments* __restrict__ partials, i64 pixels,
                                  i64 channels, i64 chunks, i64 chunk_pixels) {
    __shared__ Moments shared[N][BLOCK];
    const Tile tile = tile_of<N>(blockIdx.x, pixels, channels, chunks, chunk_pixels);
    float count = 0.0f;
    Pack<float, N> mean = {}, m2 = {};
#pragma unroll 4
    for (i64 pixel = tile.start + threadIdx.y; pixel < tile.stop; pixel += blockDim.y) {
        const Pack<float, N> pack = load_floats<N>(x + (tile.sample * pixels + pixel) * channels + tile.channel);
        count += 1.0f;
        const float share = count > 1.0f ? __fdividef(1.0f, count) : 1.0f;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const float gap = pack.at[i] - mean.at[i];
            mean.at[i] += gap * share;
            m2.at[i] += gap * (pack.at[i] - mean.at[i]);
        }
    }

    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
    for (int i = 0; i < N; ++i) shared[i][thread] = {count, mean.at[i], m2.at[i]};
    for (int distance = BLOCK / 2; distance >= int(blockDim.x); distance /= 2) {
        __syncthreads();
        if (thread >= distance) continue;
#pragma unroll
        for (int i = 0; i < N; ++i) shared[i][thread] = join(shared[i][thread], shared[i][thread + distance]);
    }
    if (threadIdx.y != 0 || tile.channel >= channels) return;
    partials += (tile.sample * chunks + tile.chunk) * channels + tile.channel;
#pragma unroll
    for (int i = 0; i < N; ++i) partials[i] = shared[i][thread];
}

// One block per sample and group. Writes affine[sample][mean, scale or shift][channel].
template <typename T>
NORM_KERNEL channels_last_affine(const Moments* __restrict__ partials, OPERANDS, float* __restrict__ affine,
                                 i64 channels, i64 chunks, i64 groups, i64 floats, i64 embedding_stride,
                                 float eps) {
    const Operands<T> operands = {weights, biases, conv_biases, embeddings, floats, embedding_stride};
    const i64 width = channels / groups;
    const i64 sample = blockIdx.x / groups, first = blockIdx.x % groups * width;
    Moments own = {};
#pragma unroll 1
    for (i64 at = threadIdx.x; at < chunks * width; at += BLOCK) {
        const i64 channel = first + at % width;
        Moments part = partials[(sample * chunks + at / width) * channels + channel];
        part.mean += operands.added(sample, channel);
        own = join(own, part);
    }
    const Moments all = join_row(own);
    const float inverse = inverse_deviation(all, eps);
    affine += sample * 3 * channels;
#pragma unroll 1
    for (i64 channel = first + threadIdx.x; channel < first + width; channel += BLOCK) {
        affine[channel] = all.mean - operands.added(sample, channel);
        affine[channels + channel] = inverse * operands.weight(channel);
        affine[2 * channels + channel] = operands.bias(channel);
    }
}

template <typename T, int N>
NORM_KERNEL channels_last_apply(const T* __restrict__ x, const float* __restrict__ affine, T* __restrict__ out,
                                i64 pixels, i64 channels, i64 chunks, i64 chunk_pixels) {
    const Tile tile = tile_of<N>(gridDim.x - 1 - blockIdx.x, pixels, channels, chunks, chunk_pixels);
    if (tile.channel >= channels) return;
    affine += tile.sample * 3 * channels + tile.channel;
    const Pack<float, N> mean = load<N>(affine);
    const Pack<float, N> scale = load<N>(affine + channels);
    const Pack<float, N> shift = load<N>(affine + 2 * channels);
#pragma unroll 2
    for (i64 pixel = tile.start + threadIdx.y; pixel < tile.stop; pixel += blockDim.y) {
        const i64 at = (tile.sample * pixels + pixel) * channels + tile.channel;
        Pack<float, N> pack = load_floats<N>(x + at);
#pragma unroll
        for (int i = 0; i < N; ++i) pack.at[i] = norm_silu(pack.at[i], mean.at[i], scale.at[i], shift.at[i]);
        store_floats(out + at, pack);
    }
}
