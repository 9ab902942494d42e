#include "common.cuh"

struct Step {
    float guidance;
    float clean_from_sample, clean_from_prediction, clip;
    float from_clean, from_sample, from_prediction, from_noise;
};

template <int N, typename T>
INLINE void step_at(i64 at, const T* __restrict__ sample, const T* __restrict__ uncond,
                    const T* __restrict__ cond, const T* __restrict__ noise, T* __restrict__ out,
                    const Step& step) {
    const Pack<float, N> x = load_floats<N>(sample + at);
    const Pack<float, N> u = load_floats<N>(uncond + at);
    const Pack<float, N> c = load_floats<N>(cond + at);
    Pack<float, N> z = {};
    if (noise) z = load_floats<N>(noise + at);
    Pack<float, N> next;
#pragma unroll
    for (int i = 0; i < N; ++i) {
        const float prediction = u.at[i] + step.guidance * (c.at[i] - u.at[i]);
        float clean = step.clean_from_sample * x.at[i] + step.clean_from_prediction * prediction;
        // Not fminf and fmaxf, which would turn a NaN into a number.
        clean = clean > step.clip ? step.clip : clean < -step.clip ? -step.clip : clean;
        next.at[i] = step.from_clean * clean + step.from_sample * x.at[i] +
                     step.from_prediction * prediction + step.from_noise * z.at[i];
    }
    store_floats(out + at, next);
}

// Classifier-free guidance and one scheduler update. `noise` may be null.
template <typename T, int N>
KERNEL guided_step(const T* __restrict__ sample, const T* __restrict__ uncond, const T* __restrict__ cond,
                   const T* __restrict__ noise, T* __restrict__ out, i64 count, float guidance,
                   float clean_from_sample, float clean_from_prediction, float clip, float from_clean,
                   float from_sample, float from_prediction, float from_noise) {
    const Step step = {guidance,   clean_from_sample, clean_from_prediction, clip,
                       from_clean, from_sample,       from_prediction,       from_noise};
    const i64 packs = count / N;
#pragma unroll 1
    for (i64 pack = thread_in_grid(); pack < packs; pack += threads_in_grid()) {
        step_at<N>(pack * N, sample, uncond, cond, noise, out, step);
    }
    const i64 leftover = packs * N + thread_in_grid();
    if (leftover < count) step_at<1>(leftover, sample, uncond, cond, noise, out, step);
}
