// Each block of weights is transposed so that a lane holds one row. A token's block then sums to an integer in that
// lane, and is scaled once. ggml scales eight partial sums for every row instead.

#include "matmul/matmul.h"

#ifdef __AVX2__

#include <immintrin.h>

#include <algorithm>

#include "simd.h"

namespace matmul {
namespace {

constexpr int BLOCK = 32, BLOCK_BYTES = 34, PAIRS = BLOCK / 2;
constexpr int VECTORS = 2, GROUP_ROWS = 8 * VECTORS;
constexpr int CHUNK_TOKENS = 64;  // Their inputs stay in the second-level cache.
// A weight is widened by putting it in the high byte. Inputs get the 12 bits with which a block's sum still fits in 32.
constexpr float WEIGHT_UNIT = 256, LARGEST_INPUT = 2047;

// One block of a token's input. Of each four numbers, the first pair has the even ones and the second the odd ones.
struct Input {
    int32_t pairs[PAIRS];
    float scale;
};

// One block of a group of rows, in the same pairs.
struct Weights {
    __m256i pairs[PAIRS][VECTORS];
    __m256 scales[VECTORS];
};

void quantize(const float* from, Input& to) {
    __m256 numbers[4], top = _mm256_setzero_ps();
    UNROLL for (int i = 0; i < 4; i++) {
        numbers[i] = _mm256_loadu_ps(from + 8 * i);
        top = _mm256_max_ps(top, _mm256_andnot_ps(_mm256_set1_ps(-0.f), numbers[i]));
    }
    top = _mm256_max_ps(top, _mm256_permute2f128_ps(top, top, 1));
    top = _mm256_max_ps(top, _mm256_permute_ps(top, 0x4E));
    const float largest = _mm256_cvtss_f32(_mm256_max_ps(top, _mm256_permute_ps(top, 0xB1)));
    to.scale = largest * (1 / (LARGEST_INPUT * WEIGHT_UNIT));
    const __m256 factor = _mm256_set1_ps(largest > 1e-30f ? LARGEST_INPUT / largest : 0);
    UNROLL for (int i = 0; i < 2; i++) {
        const __m256i packed = _mm256_packs_epi32(_mm256_cvtps_epi32(_mm256_mul_ps(numbers[2 * i], factor)),
                                                  _mm256_cvtps_epi32(_mm256_mul_ps(numbers[2 * i + 1], factor)));
        const __m256i paired = _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(packed, 0xD8), 0xD8);
        _mm256_storeu_si256((__m256i*)to.pairs + i, _mm256_permute4x64_epi64(paired, 0xD8));
    }
}

INLINE void unpack(const char* const (&rows)[GROUP_ROWS], size_t offset, Weights& to) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
        const auto block = [&](int row) { return rows[8 * v + row] + offset; };
        const auto scale = [&](int row) { return *(const int16_t*)block(row); };
        to.scales[v] = _mm256_cvtph_ps(
            _mm_setr_epi16(scale(0), scale(1), scale(2), scale(3), scale(4), scale(5), scale(6), scale(7)));
        UNROLL for (int half = 0; half < 2; half++) {
            __m256i x[4];
            UNROLL for (int i = 0; i < 4; i++)
                x[i] = _mm256_loadu2_m128i((const __m128i*)(block(i + 4) + 2) + half,
                                           (const __m128i*)(block(i) + 2) + half);
            const __m256i a = _mm256_unpacklo_epi32(x[0], x[1]), b = _mm256_unpacklo_epi32(x[2], x[3]);
            const __m256i c = _mm256_unpackhi_epi32(x[0], x[1]), d = _mm256_unpackhi_epi32(x[2], x[3]);
            const __m256i fours[] = {_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b),
                                     _mm256_unpacklo_epi64(c, d), _mm256_unpackhi_epi64(c, d)};
            UNROLL for (int i = 0; i < 4; i++) {
                to.pairs[8 * half + 2 * i][v] = _mm256_slli_epi16(fours[i], 8);
                to.pairs[8 * half + 2 * i + 1][v] = _mm256_and_si256(fours[i], _mm256_set1_epi16(-256));
            }
        }
    }
}

// Adds one block's products to the totals of `TOKENS` tokens.
template <int TOKENS>
INLINE void accumulate(const Weights& weights, const Input* inputs, __m256 (*totals)[VECTORS]) {
    __m256i sums[TOKENS][VECTORS] = {};
    UNROLL for (int pair = 0; pair < PAIRS; pair++)
        UNROLL for (int t = 0; t < TOKENS; t++) {
            const __m256i input = _mm256_set1_epi32(inputs[t].pairs[pair]);
            UNROLL for (int v = 0; v < VECTORS; v++) {
                sums[t][v] = _mm256_add_epi32(sums[t][v], _mm256_madd_epi16(weights.pairs[pair][v], input));
#ifdef __GNUC__
                asm("" : "+x"(sums[t][v]));  // Otherwise the compiler reorders the sums, and runs out of registers.
#endif
            }
        }
    UNROLL for (int t = 0; t < TOKENS; t++)
        UNROLL for (int v = 0; v < VECTORS; v++) {
            const __m256 scale = _mm256_mul_ps(weights.scales[v], _mm256_set1_ps(inputs[t].scale));
            totals[t][v] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums[t][v]), scale, totals[t][v]);
        }
}

// Computes a group of rows for a chunk of tokens, whose inputs are ordered by block and then by token.
void multiply_group(const Problem& problem, int first_row, int first_token, int tokens, const Input* inputs) {
    const char* rows[GROUP_ROWS];
    for (int i = 0; i < GROUP_ROWS; i++) rows[i] = problem.row(first_row + i);
    __m256 totals[CHUNK_TOKENS][VECTORS];
    std::memset(totals, 0, tokens * sizeof totals[0]);
    uintptr_t ahead = uintptr_t(rows[0]) + GROUP_ROWS * problem.row_stride;
    for (int block = 0; block < problem.columns / BLOCK; block++, inputs += tokens, ahead += GROUP_ROWS * BLOCK_BYTES) {
        UNROLL for (int at = 0; at < GROUP_ROWS * BLOCK_BYTES; at += 64) simd::prefetch((const char*)(ahead + at));
        Weights weights;
        unpack(rows, block * BLOCK_BYTES, weights);
        int t = 0;
        for (; t + 4 <= tokens; t += 4) accumulate<4>(weights, inputs + t, totals + t);
        if (tokens & 2) accumulate<2>(weights, inputs + t, totals + t), t += 2;
        if (tokens & 1) accumulate<1>(weights, inputs + t, totals + t);
    }
    const size_t bytes = std::min(GROUP_ROWS, problem.rows - first_row) * sizeof(float);
    for (int t = 0; t < tokens; t++)
        std::memcpy(problem.output + size_t(first_token + t) * problem.rows + first_row, totals[t], bytes);
}

}  // namespace

void multiply_q8_0(const Problem& problem, int thread, int threads, Buffer& scratch) {
    const int blocks = problem.columns / BLOCK;
    const int64_t groups = (problem.rows + GROUP_ROWS - 1) / GROUP_ROWS;
    const int64_t chunks = (problem.tokens + CHUNK_TOKENS - 1) / CHUNK_TOKENS;
    // A task is a group of rows for a chunk. A thread's tasks are consecutive, so it quantizes few chunks.
    const int64_t first = chunks * groups * thread / threads, end = chunks * groups * (thread + 1) / threads;
    Input* inputs = scratch.reserve<Input>(size_t(blocks) * std::min(problem.tokens, CHUNK_TOKENS));
    for (int64_t task = first; task < end; task++) {
        const int64_t chunk = task / groups;
        const int first_token = int(problem.tokens * chunk / chunks);
        const int tokens = int(problem.tokens * (chunk + 1) / chunks) - first_token;
        if (task == first || task % groups == 0)
            for (int t = 0; t < tokens; t++) {
                const float* input = (const float*)(problem.inputs + (first_token + t) * problem.token_stride);
                for (int block = 0; block < blocks; block++)
                    quantize(input + block * BLOCK, inputs[block * tokens + t]);
            }
        multiply_group(problem, int(task % groups) * GROUP_ROWS, first_token, tokens, inputs);
    }
}

}  // namespace matmul

#endif
