// The weights are converted as they are read, and the inputs stay floats. ggml rounds them to F16 first.

#include <algorithm>

#include "matmul/matmul.h"
#include "simd.h"

namespace matmul {
namespace {

using namespace simd;

constexpr int ROWS = 4, MOST_TOKENS = REGISTERS * 3 / 4 / ROWS;
// A chunk of tokens stays in the second-level cache while all the rows pass over it.
constexpr int CHUNK_FLOATS = 48 * 1024;

// Computes `ROWS` rows for the tokens from `token` to `end`, `TOKENS` at a time and then fewer.
template <int TOKENS>
void multiply_rows(const Problem& problem, int first_row, int token, int end) {
    const uint16_t* weights[ROWS];
    for (int r = 0; r < ROWS; r++) weights[r] = (const uint16_t*)problem.row(first_row + r);
    const uintptr_t next_rows = uintptr_t(weights[0]) + ROWS * problem.row_stride;
    const size_t output_bytes = std::min(ROWS, problem.rows - first_row) * sizeof(float);
    for (; token + TOKENS <= end; token += TOKENS) {
        const float* inputs[TOKENS];
        Floats sums[TOKENS][ROWS];
        UNROLL for (int t = 0; t < TOKENS; t++) {
            inputs[t] = (const float*)(problem.inputs + (token + t) * problem.token_stride);
            UNROLL for (int r = 0; r < ROWS; r++) sums[t][r] = splat(0);
        }
        for (ptrdiff_t column = 0, columns = problem.columns; column < columns; column += LANES) {
            prefetch((const char*)(next_rows + column * ROWS * sizeof(uint16_t)));
            Floats x[TOKENS];
            UNROLL for (int t = 0; t < TOKENS; t++) x[t] = load(inputs[t] + column);
            UNROLL for (int r = 0; r < ROWS; r++) {
                const Floats w = load_halves(weights[r] + column);
                UNROLL for (int t = 0; t < TOKENS; t++) sums[t][r] = fma(w, x[t], sums[t][r]);
            }
        }
        UNROLL for (int t = 0; t < TOKENS; t++) {
            float quads[LANES], totals[ROWS] = {};
            store(quads, sum_quads(sums[t]));
            UNROLL for (int lane = 0; lane < LANES; lane++) totals[lane % ROWS] += quads[lane];
            float* output = problem.output + size_t(token + t) * problem.rows + first_row;
            if (output_bytes == sizeof totals) std::memcpy(output, totals, sizeof totals);  // This is one store.
            else std::memcpy(output, totals, output_bytes);
        }
    }
    if constexpr (TOKENS > 1)
        if (token < end) multiply_rows<TOKENS - 1>(problem, first_row, token, end);
}

}  // namespace

void multiply_f16(const Problem& problem, int thread, int threads) {
    const int64_t groups = (problem.rows + ROWS - 1) / ROWS;
    const int chunk = std::max(CHUNK_FLOATS / problem.columns / MOST_TOKENS, 4) * MOST_TOKENS;
    for (int token = 0; token < problem.tokens; token += chunk)
        for (int64_t group = groups * thread / threads; group < groups * (thread + 1) / threads; group++)
            multiply_rows<MOST_TOKENS>(problem, int(group) * ROWS, token, std::min(token + chunk, problem.tokens));
}

}  // namespace matmul
