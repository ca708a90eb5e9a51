// Reads the formats in which keys and values are stored.
#pragma once

#include "attention/problem.h"
#include "simd.h"

namespace attention {

using namespace simd;

// A reader loads vectors from one of ggml's blocks, which has `SIZE` numbers in `BYTES` bytes. Every load is exact.

struct F32 {
    static constexpr int SIZE = 16, BYTES = 64;
    const float* floats;
    static INLINE F32 at(const char* block) { return {(const float*)block}; }
    INLINE Floats load(int i) const { return simd::load(floats + i); }
};

struct F16 {
    static constexpr int SIZE = 16, BYTES = 32;
    const uint16_t* halves;
    static INLINE F16 at(const char* block) { return {(const uint16_t*)block}; }
    INLINE Floats load(int i) const { return load_halves(halves + i); }
};

struct Q8_0 {
    static constexpr int SIZE = 32, BYTES = 34;
    Floats scale;
    const int8_t* bytes;
    static INLINE Q8_0 at(const char* block) {
        return {splat(from_half(*(const uint16_t*)block)), (const int8_t*)block + 2};
    }
    INLINE Floats load(int i) const { return load_bytes(bytes + i) * scale; }
};

struct Q4_0 {
    static constexpr int SIZE = 32, BYTES = 18;
    Floats scale, offset;
    const uint8_t* bytes;
    static INLINE Q4_0 at(const char* block) {
        const Floats scale = splat(from_half(*(const uint16_t*)block));
        return {scale, scale * splat(-8), (const uint8_t*)block + 2};
    }
    INLINE Floats load(int i) const {
        return fma(i < 16 ? load_nibbles<0>(bytes + i) : load_nibbles<4>(bytes + i - 16), scale, offset);
    }
};

template <class Function>
INLINE void with_format(Format format, Function function) {
    format == Format::F16 ? function(F16{}) : format == Format::Q8_0 ? function(Q8_0{}) : function(Q4_0{});
}

// Returns the size of one KV head in one cell.
inline int head_bytes(const Cache& cache) {
    int bytes = 0;
    with_format(cache.format, [&](auto reader) { bytes = cache.head_size / reader.SIZE * reader.BYTES; });
    return bytes;
}

}  // namespace attention
