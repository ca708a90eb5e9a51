// Multiplies Q8_0 or F16 weights by a batch of activations, on x86. On Arm ggml has instructions that these lack.
//
// A token's result is the same to the last bit in any batch, and on any number of threads.
#pragma once

#include <cstddef>

#include "buffer.h"

namespace matmul {

#ifdef __AVX2__
constexpr bool IS_AVAILABLE = true;
#else
constexpr bool IS_AVAILABLE = false;
#endif

constexpr int COLUMNS_MULTIPLE = 32;

// Strides are in bytes.
struct Problem {
    const char* weights;  // `rows` rows of `columns` numbers.
    const char* inputs;   // `columns` floats for each token.
    float* output;        // `rows` floats for each token, with no gaps.
    size_t row_stride, token_stride;
    int rows, columns, tokens;

    // A group that reaches past the last row repeats it.
    const char* row(int index) const { return weights + (index < rows ? index : rows - 1) * row_stride; }
};

// Each computes one thread's share. The threads need not wait for each other, and `scratch` is the thread's own.
void multiply_q8_0(const Problem& problem, int thread, int threads, Buffer& scratch);
void multiply_f16(const Problem& problem, int thread, int threads);

}  // namespace matmul
