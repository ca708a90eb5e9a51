// Multiplies Q8_0 weights by a batch of activations.
//
// On x86 ggml has no blocked kernel for this type, so two tokens cost it twice as much as one. Arm has one, and keeps it.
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

// Strides are in bytes.
struct Problem {
    const char* weights;  // `rows` rows of `columns` numbers.
    const char* inputs;   // `columns` floats for each token.
    float* output;        // `rows` floats for each token, with no gaps.
    size_t row_stride, token_stride;
    int rows, columns, tokens;
};

// Computes one thread's share, with that thread's own memory. The threads need not wait for each other.
void run(const Problem& problem, int thread, int threads, Buffer& scratch);

}  // namespace matmul
