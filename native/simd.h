// A vector of floats, as wide as the instruction set for which this form of the library is compiled.
//
// simd/portable.h says what each primitive does. A new one goes in all four headers there; what can be built from
// the primitives goes here.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef _MSC_VER
#include <intrin.h>
#define INLINE __forceinline
#define NOINLINE __declspec(noinline)
#else
#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#endif

// Arrays of vectors stay in registers only if the loops over them are unrolled.
#ifdef __GNUC__
#define UNROLL _Pragma("GCC unroll 16")
#else
#define UNROLL
#endif

#include SIMD_HEADER

namespace simd {

constexpr float LOG2_E = 1.44269504f;

// Returns 2 to the power of x, for x up to 127, with a relative error below 3e-7. It is exactly 0 from -127 down.
INLINE Floats exp2(Floats x) {
    x = max(splat(-127), x);
    const Floats whole = round(x), part = x - whole;
    Floats y = splat(1.32647272e-3f);
    y = fma(y, part, splat(9.67151299e-3f));
    y = fma(y, part, splat(5.55073358e-2f));
    y = fma(y, part, splat(0.240222424f));
    y = fma(y, part, splat(0.693147004f));
    return fma(y, part, splat(1)) * power_of_two(whole);
}

INLINE Floats exp(Floats x) { return exp2(x * splat(LOG2_E)); }

// Starts to read a cache line into the second-level cache.
INLINE void prefetch(const char* address) {
#ifdef __GNUC__
    __builtin_prefetch(address, 0, 2);
#elif defined(_M_X64)
    _mm_prefetch(address, _MM_HINT_T1);
#endif
}

// Returns the index of the lowest bit that is set, as in a result of `greater`. One must be.
INLINE int lowest_bit(uint32_t bits) {
#ifdef _MSC_VER
    unsigned long index;
    _BitScanForward(&index, bits);
    return int(index);
#else
    return __builtin_ctz(bits);
#endif
}

}  // namespace simd
