// The primitives of portable.h, for AVX-512F.
#pragma once

// GCC 12 warns of the undefined vectors in its own header.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include <immintrin.h>

namespace simd {

constexpr int LANES = 16;
constexpr int REGISTERS = 32;

struct Floats {
    __m512 lanes;
};

INLINE float from_half(uint16_t half) { return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(half))); }

INLINE Floats splat(float x) { return {_mm512_set1_ps(x)}; }
INLINE Floats load(const float* from) { return {_mm512_loadu_ps(from)}; }
INLINE Floats load_halves(const uint16_t* from) { return {_mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from))}; }
INLINE Floats load_bytes(const int8_t* from) {
    return {_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)from)))};
}
INLINE void store(float* to, Floats x) { _mm512_storeu_ps(to, x.lanes); }

template <int SHIFT>
INLINE Floats load_nibbles(const uint8_t* from) {
    const __m512i bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)from));
    return {_mm512_cvtepi32_ps(SHIFT ? _mm512_srli_epi32(bytes, SHIFT)
                                     : _mm512_and_si512(bytes, _mm512_set1_epi32(15)))};
}

INLINE Floats operator+(Floats a, Floats b) { return {_mm512_add_ps(a.lanes, b.lanes)}; }
INLINE Floats operator-(Floats a, Floats b) { return {_mm512_sub_ps(a.lanes, b.lanes)}; }
INLINE Floats operator*(Floats a, Floats b) { return {_mm512_mul_ps(a.lanes, b.lanes)}; }
INLINE Floats operator/(Floats a, Floats b) { return {_mm512_div_ps(a.lanes, b.lanes)}; }
INLINE Floats fma(Floats a, Floats b, Floats c) { return {_mm512_fmadd_ps(a.lanes, b.lanes, c.lanes)}; }
INLINE Floats max(Floats a, Floats b) { return {_mm512_max_ps(a.lanes, b.lanes)}; }
INLINE Floats round(Floats x) { return {_mm512_roundscale_ps(x.lanes, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)}; }

INLINE Floats power_of_two(Floats n) {
    const __m512i exponent = _mm512_add_epi32(_mm512_cvtps_epi32(n.lanes), _mm512_set1_epi32(127));
    return {_mm512_castsi512_ps(_mm512_slli_epi32(exponent, 23))};
}

INLINE unsigned greater(Floats a, Floats b) { return _mm512_cmp_ps_mask(a.lanes, b.lanes, _CMP_GT_OQ); }
INLINE float sum(Floats x) { return _mm512_reduce_add_ps(x.lanes); }
INLINE float largest(Floats x) { return _mm512_reduce_max_ps(x.lanes); }

INLINE Floats add_bits(Floats a, Floats b) {
    return {_mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(a.lanes), _mm512_castps_si512(b.lanes)))};
}

INLINE Floats splat_quad(const float* from) { return {_mm512_broadcast_f32x4(_mm_loadu_ps(from))}; }

INLINE void transpose_quads(Floats (&x)[4]) {
    const __m512 a = _mm512_shuffle_f32x4(x[0].lanes, x[1].lanes, 0x44);
    const __m512 b = _mm512_shuffle_f32x4(x[0].lanes, x[1].lanes, 0xEE);
    const __m512 c = _mm512_shuffle_f32x4(x[2].lanes, x[3].lanes, 0x44);
    const __m512 d = _mm512_shuffle_f32x4(x[2].lanes, x[3].lanes, 0xEE);
    x[0] = {_mm512_shuffle_f32x4(a, c, 0x88)};
    x[1] = {_mm512_shuffle_f32x4(a, c, 0xDD)};
    x[2] = {_mm512_shuffle_f32x4(b, d, 0x88)};
    x[3] = {_mm512_shuffle_f32x4(b, d, 0xDD)};
}

INLINE Floats sum_quads(const Floats (&x)[4]) {
    const auto sum_pairs = [](Floats a, Floats b) {
        return Floats{_mm512_shuffle_ps(a.lanes, b.lanes, 0x88)} + Floats{_mm512_shuffle_ps(a.lanes, b.lanes, 0xDD)};
    };
    return sum_pairs(sum_pairs(x[0], x[1]), sum_pairs(x[2], x[3]));
}

}  // namespace simd
