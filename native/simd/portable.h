// The primitives in plain C++, for any processor. This header is also their specification.
#pragma once

namespace simd {

constexpr int LANES = 4;
constexpr int REGISTERS = 16;  // How many vectors a loop can keep out of memory.

struct Floats {
    float lanes[LANES];
};

template <class Lane>
INLINE Floats each(Lane lane) {
    return {{lane(0), lane(1), lane(2), lane(3)}};
}

INLINE float from_bits(uint32_t bits) {
    float x;
    std::memcpy(&x, &bits, sizeof x);
    return x;
}

// Converts one IEEE half-precision number.
INLINE float from_half(uint16_t half) {
    const uint32_t sign = uint32_t(half & 0x8000) << 16, rest = uint32_t(half & 0x7FFF) << 13;
    return (half & 0x7C00) == 0x7C00 ? from_bits(sign | rest | 0x7F800000) : from_bits(sign | rest) * 0x1p112f;
}

// Loads and stores need no alignment.
INLINE Floats splat(float x) { return {{x, x, x, x}}; }
INLINE Floats load(const float* from) { return each([&](int i) { return from[i]; }); }
INLINE Floats load_halves(const uint16_t* from) { return each([&](int i) { return from_half(from[i]); }); }
INLINE Floats load_bytes(const int8_t* from) { return each([&](int i) { return float(from[i]); }); }
INLINE void store(float* to, Floats x) { std::memcpy(to, x.lanes, sizeof x); }

// Loads the four bits from bit `SHIFT` up of each byte, where that is 0 or 4, as a number from 0 to 15.
template <int SHIFT>
INLINE Floats load_nibbles(const uint8_t* from) {
    return each([&](int i) { return float(from[i] >> SHIFT & 15); });
}

INLINE Floats operator+(Floats a, Floats b) { return each([&](int i) { return a.lanes[i] + b.lanes[i]; }); }
INLINE Floats operator-(Floats a, Floats b) { return each([&](int i) { return a.lanes[i] - b.lanes[i]; }); }
INLINE Floats operator*(Floats a, Floats b) { return each([&](int i) { return a.lanes[i] * b.lanes[i]; }); }
INLINE Floats operator/(Floats a, Floats b) { return each([&](int i) { return a.lanes[i] / b.lanes[i]; }); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

// If b is NaN, so is the result. If only a is, the result differs between instruction sets.
INLINE Floats max(Floats a, Floats b) {
    return each([&](int i) { return a.lanes[i] > b.lanes[i] ? a.lanes[i] : b.lanes[i]; });
}

// Rounds to the nearest whole number.
INLINE Floats round(Floats x) { return each([&](int i) { return std::rint(x.lanes[i]); }); }

// Returns 2 to the power of a whole number up to 127, and 0 for -127.
INLINE Floats power_of_two(Floats n) {
    return each([&](int i) { return from_bits(uint32_t(n.lanes[i] + 127) << 23); });
}

// Returns a bit for each lane in which a is greater than b. Lane 0 is the lowest bit.
INLINE unsigned greater(Floats a, Floats b) {
    unsigned bits = 0;
    for (int i = 0; i < LANES; i++) bits |= unsigned(a.lanes[i] > b.lanes[i]) << i;
    return bits;
}

INLINE float sum(Floats x) { return (x.lanes[0] + x.lanes[1]) + (x.lanes[2] + x.lanes[3]); }
INLINE float largest(Floats x) {
    return std::fmax(std::fmax(x.lanes[0], x.lanes[1]), std::fmax(x.lanes[2], x.lanes[3]));
}

// Adds the lanes' bits as integers, which wrap around.
INLINE Floats add_bits(Floats a, Floats b) {
    uint32_t x[LANES], y[LANES];
    std::memcpy(x, a.lanes, sizeof x);
    std::memcpy(y, b.lanes, sizeof y);
    return each([&](int i) { return from_bits(x[i] + y[i]); });
}

// A quad is four neighboring lanes, within which every instruction set shuffles cheaply.

// Loads four floats into every quad.
INLINE Floats splat_quad(const float* from) { return load(from); }

// Swaps quad j of vector i with quad i of vector j.
INLINE void transpose_quads(Floats (&)[LANES / 4]) {}

// Returns, in lane i of each quad, the sum of that quad of vector i. All lanes add in the same order.
INLINE Floats sum_quads(const Floats (&x)[4]) { return each([&](int i) { return sum(x[i]); }); }

}  // namespace simd
