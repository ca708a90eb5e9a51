// The arguments of one layer's attention: output = softmax(scale * queries . keys + mask) . values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <tuple>

namespace attention {

constexpr int HEAD_SIZE_MULTIPLE = 16;

enum class Format { F16, Q8_0, Q4_0 };

// The keys or the values. A cell holds one token's, for every KV head. All strides are in bytes.
struct Cache {
    const char* data;
    Format format;
    int head_size;
    size_t cell_stride, head_stride;
};

// Says which cells each token sees. The batch is cut into slices of equally many tokens, usually one for each sequence.
struct Mask {
    int slices, slice_tokens, columns;
    const int32_t* cells;  // Each slice's cell for each column, or -1 for none. If null, a column is its own cell.
    const char* biases;    // Each token's half-precision bias for each column; minus infinity hides it. May be null.
    size_t token_stride, slice_stride;
    const void* sources[2];  // The owners of `cells` and `biases`, whose memory another mask may reuse.

    auto identity() const { return std::tie(sources[0], sources[1], slices, slice_tokens, columns); }
    int tokens() const { return slices * slice_tokens; }
};

struct Queries {
    const char* data;
    size_t token_stride, head_stride, slice_stride;
};

struct Problem {
    Queries queries;
    Cache keys, values;
    Mask mask;
    int heads, kv_heads;
    float scale;
    float soft_cap;      // Unless it is 0, a score becomes soft_cap * tanh(score / soft_cap) before its bias is added.
    const float* sinks;  // For each head, the score of one more key, whose value is zero. May be null.
    float* output;       // Indexed by token, head and dimension, with no gaps.

    // The number of query heads that share a KV head.
    int group_size() const { return heads / kv_heads; }

    const float* query(int token, int head) const {
        const int slice = token / mask.slice_tokens, offset = token % mask.slice_tokens;
        return (const float*)(queries.data + slice * queries.slice_stride + offset * queries.token_stride +
                              head * queries.head_stride);
    }
};

}  // namespace attention
