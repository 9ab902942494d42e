// Runs the launches that arrive on standard input, and answers each with one line.
//
//   kinds NAME                     the kernel's parameters, as shim.h spells them
//   launch NAME REVERSE BLOCKS X Y then for each argument "KIND BITS", or "b START BYTES" for a buffer
//
// Buffers lie in the file argv[1]. Each is mapped by itself, between inaccessible pages and with the rest
// of its own pages poisoned, so that any access outside it stops the process.
#include <fcntl.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "shim.h"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr int MOST_THREADS = 256, LANES = 32, MOST_ARGUMENTS = 64, MOST_ENTRIES = 256;
constexpr size_t STACK_BYTES = 1 << 16, GUARD_BYTES = size_t(1) << 34;

enum State { RUNNABLE, AT_SHUFFLE, AT_BARRIER, DONE };

struct Fiber {
    void* context[5];
    State state;
    Index index;
    float offered, received;
    int distance;
} fibers[MOST_THREADS], *current;
void* scheduler[5];

struct Kernel {
    const char *name, *kinds;
    void (*call)(const Argument*);
} kernels[MOST_ENTRIES], *kernel;
int kernel_count;
Argument arguments[MOST_ARGUMENTS];

[[noreturn]] void fail(const char* why) {
    fprintf(stderr, "emulator: %s\n", why);
    _exit(1);
}

// swapcontext makes a system call each time, so it only starts the fibers, and these builtins switch them.
#define RAW __attribute__((noipa, no_sanitize_address))
RAW void jump(void** to) { __builtin_longjmp(to, 1); }
RAW void switch_to(void** from, void** to) {
    if (!__builtin_setjmp(from)) jump(to);
}

void wait(State state) {
    current->state = state;
    switch_to(current->context, scheduler);
}

void fiber_main() {
    for (;;) {
        wait(DONE);
        kernel->call(arguments);
    }
}

RAW void start(Fiber* fiber) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber_main, 0);
    current = fiber;
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

int count_in(Fiber* first, int count, State state) {
    int found = 0;
    for (int i = 0; i < count; ++i) found += first[i].state == state;
    return found;
}

void run_warp(Fiber* warp, bool reverse) {
    for (;;) {
        for (int i = 0; i < LANES; ++i) {
            current = warp + (reverse ? LANES - 1 - i : i);
            threadIdx = current->index;
            switch_to(scheduler, current->context);
        }
        const int shuffling = count_in(warp, LANES, AT_SHUFFLE);
        if (shuffling == 0) return;
        if (shuffling != LANES) fail("only part of a warp reached a shuffle");
        for (int i = 0; i < LANES; ++i) warp[i].received = warp[i ^ warp[i].distance].offered;
    }
}

void run_block(int threads, bool reverse) {
    const int warps = threads / LANES;
    for (;;) {
        for (int i = 0; i < warps; ++i) run_warp(fibers + LANES * (reverse ? warps - 1 - i : i), reverse);
        const int waiting = count_in(fibers, threads, AT_BARRIER);
        if (waiting == 0) return;
        if (waiting != threads) fail("only part of a block reached a barrier");
    }
}

struct Mapping {
    char *reserved, *first, *data;
    size_t length, bytes;

    void open(int file, size_t start, size_t size, bool writable) {
        const size_t page = getpagesize(), slack = start % page;
        bytes = size;
        length = (slack + bytes + page - 1) / page * page;
        reserved = (char*)mmap(0, length + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        const int access = PROT_READ | (writable ? PROT_WRITE : 0);
        first = (char*)mmap(reserved + GUARD_BYTES, length, access, MAP_SHARED | MAP_FIXED, file, start - slack);
        if (reserved == MAP_FAILED || first == MAP_FAILED) fail("cannot map a buffer");
        data = first + slack;
        ASAN_POISON_MEMORY_REGION(first, slack);
        ASAN_POISON_MEMORY_REGION(data + bytes, length - slack - bytes);
    }

    void close() {
        const size_t page = getpagesize();
        ASAN_UNPOISON_MEMORY_REGION(first, page);
        ASAN_UNPOISON_MEMORY_REGION(first + length - page, page);
        munmap(reserved, length + 2 * GUARD_BYTES);
    }
};

void launch(int file) {
    int reverse, mapped = 0;
    Mapping mappings[MOST_ARGUMENTS];
    gridDim = blockDim = {1, 1, 1};
    if (scanf("%d %u %u %u", &reverse, &gridDim.x, &blockDim.x, &blockDim.y) != 4) fail("bad launch");
    const int threads = blockDim.x * blockDim.y;
    if (threads > MOST_THREADS || threads % LANES) fail("bad block");
    for (int i = 0; kernel->kinds[i]; ++i) {
        Argument& argument = arguments[i];
        if (scanf(" %c %llu", &argument.kind, &argument.bits) != 2) fail("bad argument");
        if (argument.kind != 'b') continue;
        size_t bytes;
        if (scanf("%zu", &bytes) != 1) fail("bad buffer");
        mappings[mapped].open(file, argument.bits, bytes, kernel->kinds[i] == 'w');
        argument.bits = (unsigned long long)mappings[mapped++].data;
    }
    for (int i = 0; i < threads; ++i) fibers[i].index = {i % blockDim.x, i / blockDim.x, 0};
    for (unsigned i = 0; i < gridDim.x; ++i) {
        blockIdx = {reverse ? gridDim.x - 1 - i : i, 0, 0};
        run_block(threads, reverse);
    }
    while (mapped) mappings[--mapped].close();
}

}  // namespace

Entry::Entry(const char* name, const char* kinds, void (*call)(const Argument*)) {
    kernels[kernel_count++] = {name, kinds, call};
}

void __syncthreads() { wait(AT_BARRIER); }

float __shfl_xor_sync(unsigned mask, float value, int distance) {
    if (mask != 0xffffffffu || distance >= LANES) fail("unsupported shuffle");
    current->offered = value;
    current->distance = distance;
    wait(AT_SHUFFLE);
    return current->received;
}

int main(int, char** argv) {
    const int file = open(argv[1], O_RDWR);
    for (Fiber& fiber : fibers) start(&fiber);
    char command[16], name[128];
    while (scanf("%15s %127s", command, name) == 2) {
        for (kernel = kernels; kernel->name && strcmp(kernel->name, name); ++kernel) {}
        if (!kernel->name) fail("no such kernel");
        if (!strcmp(command, "launch")) launch(file);
        puts(kernel->kinds);
        fflush(stdout);
    }
}
