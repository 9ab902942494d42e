// Enough of CUDA to run a .cu file on the CPU: blocks run in turn, and each thread is a fiber.
//
// A warp runs alone until all of it waits at __syncthreads, so a shuffle orders nothing between warps and a
// missing barrier gives a wrong result in at least one of the two thread orders.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <math.h>

#undef __global__
#undef __device__
#undef __shared__
#undef __forceinline__
#undef __launch_bounds__
#define __global__
#define __device__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)

#define __expf(x) expf(x)
#define __fdividef(a, b) ((a) / (b))
#define rsqrtf(x) (1.0f / sqrtf(x))

struct Index {
    unsigned x, y, z;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
float __shfl_xor_sync(unsigned mask, float value, int distance);

// One argument as the launcher packed it: a pointer ('u'), an i64 ('i') or a float ('f').
struct Argument {
    char kind;
    unsigned long long bits;
};

// `kinds` spells the parameters: 'r' and 'w' are pointers to read and to write, 'i' and 'f' as above.
struct Entry {
    Entry(const char* name, const char* kinds, void (*call)(const Argument*));
};

template <typename P> constexpr char kind_of = '?';
template <typename P> constexpr char kind_of<P*> = 'w';
template <typename P> constexpr char kind_of<const P*> = 'r';
template <> inline constexpr char kind_of<long long> = 'i';
template <> inline constexpr char kind_of<float> = 'f';

template <typename P>
P unpack(const Argument*& next) {
    P value;
    __builtin_memcpy(&value, &next++->bits, sizeof value);
    return value;
}

template <auto kernel, typename... P>
Entry entry(const char* name, void (*)(P...)) {
    static const char kinds[] = {kind_of<P>..., 0};
    // Braces unpack the arguments from left to right, which a plain call need not do.
    struct Call {
        Call(P... values) { kernel(values...); }
    };
    return Entry(name, kinds, [](const Argument* next) { Call{unpack<P>(next)...}; });
}
