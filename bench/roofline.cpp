// The two limits of any attention kernel on this machine, measured with the kernel's own vectors.

#include <cstddef>

#include "export.h"
#include "simd.h"

using namespace simd;

// Reads every cache line of the memory once, in several streams, and returns a number that depends on them all.
EXPORT float read_memory(const float* data, size_t floats) {
    constexpr int STREAMS = 4;
    const size_t length = floats / STREAMS;
    Floats sums[STREAMS] = {};
    for (size_t at = 0; at + LANES <= length; at += 16)
        UNROLL for (int i = 0; i < STREAMS; i++) sums[i] = sums[i] + load(data + i * length + at);
    return sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Does this many multiply-adds, all in registers.
EXPORT float multiply_add(float factor, size_t count) {
    constexpr int CHAINS = 12;
    Floats sums[CHAINS], total = splat(0);
    UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = splat(i);
    for (size_t done = 0; done < count; done += CHAINS * LANES)
        UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = fma(splat(factor), splat(factor), sums[i]);
    UNROLL for (int i = 0; i < CHAINS; i++) total = total + sums[i];
    return sum(total);
}
