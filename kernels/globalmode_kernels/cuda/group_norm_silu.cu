// silu(group_norm(x)). A batch of one has too few groups to fill a GPU with a block each, so groups are cut
// into chunks: one kernel takes each chunk's moments, and the next joins them.
#include "moments.cuh"

// Room for 64 registers. Left to itself, the assembler spills a few to fit more blocks on a multiprocessor.
#define NORM_KERNEL __global__ void __launch_bounds__(BLOCK, 4)

// A weight or a bias: absent, of type T, or float32 as under autocast.
template <typename T>
INLINE float parameter(const void* values, i64 is_float, i64 channel, float absent) {
    if (!values) return absent;
    return is_float ? static_cast<const float*>(values)[channel] : widen(static_cast<const T*>(values)[channel]);
}

// The mean is subtracted first: folded into the shift, a large one would cancel the result's digits.
INLINE float norm_silu(float x, float mean, float scale, float shift) {
    const float y = (x - mean) * scale + shift;
    return __fdividef(y, 1.0f + __expf(-y));
}

// Contiguous: a group is `length` neighbouring elements. Block b has chunk b % chunks of group b / chunks.

template <int N, typename T>
INLINE Moments own_moments(const T* __restrict__ group, i64 start, i64 stop) {
    Moments own = {};
#pragma unroll 4
    for (i64 at = start + threadIdx.x * N; at < stop; at += BLOCK * N) {
        own = join(own, moments_of(load_floats<N>(group + at)));
    }
    return own;
}

template <typename T, int N>
NORM_KERNEL contiguous_moments(const T* __restrict__ x, Moments* __restrict__ partials, i64 length,
                               i64 chunks, i64 chunk_length) {
    const i64 group = blockIdx.x / chunks, start = blockIdx.x % chunks * chunk_length;
    const i64 stop = smaller(start + chunk_length, length);
    const Moments all = join_block(own_moments<N>(x + group * length, start, stop));
    if (threadIdx.x == 0) partials[blockIdx.x] = all;
}

// With one chunk per group, `partials` is null and this kernel is the only one.
template <typename T, int N>
NORM_KERNEL contiguous_apply(const T* __restrict__ x, const Moments* __restrict__ partials,
                             const void* __restrict__ weight, const void* __restrict__ bias,
                             T* __restrict__ out, i64 length, i64 chunks, i64 chunk_length, i64 groups,
                             i64 pixels, i64 is_float, float eps) {
    // Last block first: what the previous kernel read last is the most likely to be still in the cache.
    const i64 block = gridDim.x - 1 - blockIdx.x;
    const i64 group = block / chunks, start = block % chunks * chunk_length;
    const i64 stop = smaller(start + chunk_length, length);
    x += group * length;
    out += group * length;

    Moments own = {};
    if (partials) {
        for (i64 chunk = threadIdx.x; chunk < chunks; chunk += BLOCK) {
            own = join(own, partials[group * chunks + chunk]);
        }
    } else {
        own = own_moments<N>(x, start, stop);
    }
    const Moments all = join_block(own);
    const float inverse = inverse_deviation(all, eps);

    const i64 first_channel = group % groups * (length / pixels);
#pragma unroll 2
    for (i64 at = start + threadIdx.x * N; at < stop; at += BLOCK * N) {
        Pack<float, N> pack = load_floats<N>(x + at);
        const i64 channel = first_channel + at / pixels;
        const float scale = inverse * parameter<T>(weight, is_float, channel, 1.0f);
        const float shift = parameter<T>(bias, is_float, channel, 0.0f);
#pragma unroll
        for (int i = 0; i < N; ++i) pack.at[i] = norm_silu(pack.at[i], all.mean, scale, shift);
        store_floats(out + at, pack);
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
        const float share = 1.0f / count;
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
NORM_KERNEL channels_last_affine(const Moments* __restrict__ partials, const void* __restrict__ weight,
                                 const void* __restrict__ bias, float* __restrict__ affine, i64 channels,
                                 i64 chunks, i64 groups, i64 is_float, float eps) {
    const i64 width = channels / groups;
    const i64 sample = blockIdx.x / groups, first = blockIdx.x % groups * width;
    Moments own = {};
    for (i64 at = threadIdx.x; at < chunks * width; at += BLOCK) {
        own = join(own, partials[(sample * chunks + at / width) * channels + first + at % width]);
    }
    const Moments all = join_block(own);
    const float inverse = inverse_deviation(all, eps);
    affine += sample * 3 * channels;
    for (i64 channel = first + threadIdx.x; channel < first + width; channel += BLOCK) {
        affine[channel] = all.mean;
        affine[channels + channel] = inverse * parameter<T>(weight, is_float, channel, 1.0f);
        affine[2 * channels + channel] = parameter<T>(bias, is_float, channel, 0.0f);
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
