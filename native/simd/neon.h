// The primitives of portable.h, for 64-bit Arm.
#pragma once

#include <arm_neon.h>

namespace simd {

constexpr int LANES = 4;
constexpr int REGISTERS = 32;

struct Floats {
    float32x4_t lanes;
};

INLINE float from_half(uint16_t half) {
    return vgetq_lane_f32(vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(half))), 0);
}

INLINE uint8x8_t four_bytes(const void* from) {
    uint32_t word;
    std::memcpy(&word, from, sizeof word);
    return vreinterpret_u8_u32(vdup_n_u32(word));
}

INLINE Floats widen(int8x8_t bytes) { return {vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))))}; }

INLINE Floats splat(float x) { return {vdupq_n_f32(x)}; }
INLINE Floats load(const float* from) { return {vld1q_f32(from)}; }
INLINE Floats load_halves(const uint16_t* from) { return {vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)))}; }
INLINE Floats load_bytes(const int8_t* from) { return widen(vreinterpret_s8_u8(four_bytes(from))); }
INLINE void store(float* to, Floats x) { vst1q_f32(to, x.lanes); }

template <int SHIFT>
INLINE Floats load_nibbles(const uint8_t* from) {
    return widen(vreinterpret_s8_u8(vand_u8(vshl_u8(four_bytes(from), vdup_n_s8(-SHIFT)), vdup_n_u8(15))));
}

INLINE Floats operator+(Floats a, Floats b) { return {vaddq_f32(a.lanes, b.lanes)}; }
INLINE Floats operator-(Floats a, Floats b) { return {vsubq_f32(a.lanes, b.lanes)}; }
INLINE Floats operator*(Floats a, Floats b) { return {vmulq_f32(a.lanes, b.lanes)}; }
INLINE Floats operator/(Floats a, Floats b) { return {vdivq_f32(a.lanes, b.lanes)}; }
INLINE Floats fma(Floats a, Floats b, Floats c) { return {vfmaq_f32(c.lanes, a.lanes, b.lanes)}; }
INLINE Floats max(Floats a, Floats b) { return {vmaxq_f32(a.lanes, b.lanes)}; }
INLINE Floats round(Floats x) { return {vrndnq_f32(x.lanes)}; }

INLINE Floats power_of_two(Floats n) {
    return {vreinterpretq_f32_s32(vshlq_n_s32(vaddq_s32(vcvtq_s32_f32(n.lanes), vdupq_n_s32(127)), 23))};
}

INLINE unsigned greater(Floats a, Floats b) {
    const uint32_t bits[] = {1, 2, 4, 8};
    return vaddvq_u32(vandq_u32(vcgtq_f32(a.lanes, b.lanes), vld1q_u32(bits)));
}

INLINE float sum(Floats x) { return vaddvq_f32(x.lanes); }
INLINE float largest(Floats x) { return vmaxvq_f32(x.lanes); }

INLINE Floats add_bits(Floats a, Floats b) {
    return {vreinterpretq_f32_u32(vaddq_u32(vreinterpretq_u32_f32(a.lanes), vreinterpretq_u32_f32(b.lanes)))};
}

INLINE Floats splat_quad(const float* from) { return load(from); }
INLINE void transpose_quads(Floats (&)[1]) {}
INLINE Floats sum_quads(const Floats (&x)[4]) {
    return {vpaddq_f32(vpaddq_f32(x[0].lanes, x[1].lanes), vpaddq_f32(x[2].lanes, x[3].lanes))};
}

}  // namespace simd
