// The little that the hook needs of ggml's own ggml.h, which is not there when this library is built.
// `corral_hook_new` checks all of it against real tensors.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ggml {

enum Type : int32_t { F32 = 0, F16 = 1, Q4_0 = 2, Q8_0 = 8, I32 = 26 };

// The first fields of `ggml_tensor`.
struct Tensor {
    Type type;
    void* buffer;
    int64_t ne[4];  // The size of each axis.
    size_t nb[4];   // The stride of each axis in bytes.
    int32_t op;
    int32_t op_params[16];
    int32_t flags;
    Tensor* src[10];
    Tensor* view_src;
    size_t view_offs;
    void* data;
};

// The `op_params` of `GGML_OP_CUSTOM`.
struct CustomParams {
    void (*function)(Tensor* node, int thread, int threads, void* user_data);
    int tasks;
    void* user_data;
};
constexpr int ALL_THREADS = -1, MAX_THREADS = 512;

// The `op_params` and the `src` of `GGML_OP_FLASH_ATTN_EXT`.
struct AttentionParams {
    float scale, max_bias, soft_cap;
};
enum AttentionSource { QUERIES, KEYS, VALUES, MASK, SINKS, CELLS, ATTENTION_SOURCES };

}  // namespace ggml
