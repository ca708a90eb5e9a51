// Computes the attention of one block's tokens to its keys: two small matrix products, with a softmax between them.
#pragma once

#include <vector>

#include "attention/plan.h"
#include "buffer.h"

namespace attention {

// Consecutive query heads: either whole groups, or part of one group.
struct Heads {
    int first, count;
};

// The attention of some tokens and heads to one segment each, not yet normalized.
//
// Each is the weighted sum of the values, then the largest score, and then the sum of the weights. A weight is 2 to the
// power of its score less the largest.
struct Partials {
    float* data;
    int head_size;
    Heads heads;

    static constexpr int EXTRA_FLOATS = 16;  // Two are used. The rest keep each sum aligned to a cache line.

    size_t token_floats() const { return size_t(heads.count) * (head_size + EXTRA_FLOATS); }
    float* at(size_t token, int head) const {
        return data + token * token_floats() + (head - heads.first) * (head_size + EXTRA_FLOATS);
    }
};

// One query head of one token.
struct Row {
    const float* query;
    const float* biases;
    float* scores;
    float* partial;
};

// One thread's working memory.
struct alignas(64) Scratch {
    std::vector<Row> rows;
    Buffer scores, unpacked, partials, totals;
};

// Writes the partial of each of the block's tokens, for each of these heads.
void attend(const Problem& problem, const Block& block, Heads heads, Partials partials, Scratch& scratch);

}  // namespace attention
