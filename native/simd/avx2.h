// The primitives of portable.h, for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

namespace simd {

constexpr int LANES = 8;
constexpr int REGISTERS = 16;

struct Floats {
    __m256 lanes;
};

INLINE float from_half(uint16_t half) { return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(half))); }

INLINE Floats splat(float x) { return {_mm256_set1_ps(x)}; }
INLINE Floats load(const float* from) { return {_mm256_loadu_ps(from)}; }
INLINE Floats load_halves(const uint16_t* from) { return {_mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from))}; }
INLINE Floats load_bytes(const int8_t* from) {
    return {_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)))};
}
INLINE void store(float* to, Floats x) { _mm256_storeu_ps(to, x.lanes); }

template <int SHIFT>
INLINE Floats load_nibbles(const uint8_t* from) {
    const __m256i bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from));
    return {_mm256_cvtepi32_ps(SHIFT ? _mm256_srli_epi32(bytes, SHIFT)
                                     : _mm256_and_si256(bytes, _mm256_set1_epi32(15)))};
}

INLINE Floats operator+(Floats a, Floats b) { return {_mm256_add_ps(a.lanes, b.lanes)}; }
INLINE Floats operator-(Floats a, Floats b) { return {_mm256_sub_ps(a.lanes, b.lanes)}; }
INLINE Floats operator*(Floats a, Floats b) { return {_mm256_mul_ps(a.lanes, b.lanes)}; }
INLINE Floats operator/(Floats a, Floats b) { return {_mm256_div_ps(a.lanes, b.lanes)}; }
INLINE Floats fma(Floats a, Floats b, Floats c) { return {_mm256_fmadd_ps(a.lanes, b.lanes, c.lanes)}; }
INLINE Floats max(Floats a, Floats b) { return {_mm256_max_ps(a.lanes, b.lanes)}; }
INLINE Floats round(Floats x) { return {_mm256_round_ps(x.lanes, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)}; }

INLINE Floats power_of_two(Floats n) {
    const __m256i exponent = _mm256_add_epi32(_mm256_cvtps_epi32(n.lanes), _mm256_set1_epi32(127));
    return {_mm256_castsi256_ps(_mm256_slli_epi32(exponent, 23))};
}

INLINE unsigned greater(Floats a, Floats b) { return _mm256_movemask_ps(_mm256_cmp_ps(a.lanes, b.lanes, _CMP_GT_OQ)); }

INLINE float sum(Floats x) {
    __m128 y = _mm_add_ps(_mm256_castps256_ps128(x.lanes), _mm256_extractf128_ps(x.lanes, 1));
    y = _mm_add_ps(y, _mm_movehl_ps(y, y));
    return _mm_cvtss_f32(_mm_add_ss(y, _mm_movehdup_ps(y)));
}

INLINE float largest(Floats x) {
    __m128 y = _mm_max_ps(_mm256_castps256_ps128(x.lanes), _mm256_extractf128_ps(x.lanes, 1));
    y = _mm_max_ps(y, _mm_movehl_ps(y, y));
    return _mm_cvtss_f32(_mm_max_ss(y, _mm_movehdup_ps(y)));
}

INLINE Floats add_bits(Floats a, Floats b) {
    return {_mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(a.lanes), _mm256_castps_si256(b.lanes)))};
}

INLINE Floats splat_quad(const float* from) { return {_mm256_broadcast_ps((const __m128*)from)}; }

INLINE void transpose_quads(Floats (&x)[2]) {
    const __m256 a = x[0].lanes, b = x[1].lanes;
    x[0] = {_mm256_permute2f128_ps(a, b, 0x20)};
    x[1] = {_mm256_permute2f128_ps(a, b, 0x31)};
}

INLINE Floats sum_quads(const Floats (&x)[4]) {
    const auto sum_pairs = [](Floats a, Floats b) {
        return Floats{_mm256_shuffle_ps(a.lanes, b.lanes, 0x88)} + Floats{_mm256_shuffle_ps(a.lanes, b.lanes, 0xDD)};
    };
    return sum_pairs(sum_pairs(x[0], x[1]), sum_pairs(x[2], x[3]));
}

}  // namespace simd
