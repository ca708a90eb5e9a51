// Puts our kernels in the place of ggml's, without patching llama.cpp.
//
// ggml's scheduler shows each node to a context's `cb_eval` just before it runs. `corral_hook_visit` turns a node of
// our kind into a custom operation, which ggml then runs on its own threads. Any other node stays as it is.

#include <cstring>
#include <optional>

#include "attention/kernel.h"
#include "export.h"
#include "ggml.h"
#include "matmul/matmul.h"

namespace {

using namespace ggml;

struct Hook {
    int32_t attention_op, matmul_op, custom_op;
    bool (*is_host)(void* buffer);
    uint64_t calls = 0;
    attention::Kernel kernel{};
    Buffer matmul_scratches[MAX_THREADS]{};
};

// The `op_params` of a node that has been taken over.
struct HookedParams {
    CustomParams custom;
    AttentionParams attention;
};

template <class Params>
Params params_of(const Tensor& node) {
    static_assert(sizeof(Params) <= sizeof node.op_params);
    Params params;
    std::memcpy(&params, node.op_params, sizeof params);
    return params;
}

std::optional<attention::Cache> cache_of(const Tensor& tensor) {
    using attention::Format;
    if (tensor.type != F16 && tensor.type != Q8_0 && tensor.type != Q4_0) return {};
    if (tensor.ne[0] % attention::HEAD_SIZE_MULTIPLE || tensor.ne[3] != 1) return {};
    if (tensor.nb[0] > tensor.nb[1]) return {};
    const Format format = tensor.type == F16 ? Format::F16 : tensor.type == Q8_0 ? Format::Q8_0 : Format::Q4_0;
    return {{(const char*)tensor.data, format, int(tensor.ne[0]), tensor.nb[1], tensor.nb[2]}};
}

// Describes an attention node, unless it needs something that the kernel lacks, such as ALiBi or a mask for each head.
std::optional<attention::Problem> attention_of(const Tensor& node, AttentionParams params) {
    const Tensor &q = *node.src[QUERIES], &k = *node.src[KEYS], &v = *node.src[VALUES];
    const Tensor *mask = node.src[MASK], *sinks = node.src[SINKS], *cells = node.src[CELLS];
    const auto keys = cache_of(k), values = cache_of(v);
    if (!keys || !values || params.max_bias || q.type != F32 || q.nb[0] != sizeof(float)) return {};
    if (k.ne[2] != v.ne[2] || q.ne[2] % k.ne[2]) return {};
    if (mask && (mask->type != F16 || mask->ne[2] != 1 || (mask->ne[3] != 1 && mask->ne[3] != q.ne[3]))) return {};

    attention::Problem problem{};
    problem.queries = {(const char*)q.data, q.nb[1], q.nb[2], q.nb[3]};
    problem.keys = *keys;
    problem.values = *values;
    problem.mask.slices = int(q.ne[3]);
    problem.mask.slice_tokens = int(q.ne[1]);
    problem.mask.columns = int(cells ? cells->ne[0] : k.ne[1]);
    problem.mask.cells = cells ? (const int32_t*)cells->data : nullptr;
    problem.mask.sources[0] = cells;
    problem.mask.sources[1] = mask;
    if (mask) {
        problem.mask.biases = (const char*)mask->data;
        problem.mask.token_stride = mask->nb[1];
        problem.mask.slice_stride = mask->ne[3] == 1 ? 0 : mask->nb[3];
    }
    problem.heads = int(q.ne[2]);
    problem.kv_heads = int(k.ne[2]);
    problem.scale = params.scale;
    problem.soft_cap = params.soft_cap;
    problem.sinks = sinks ? (const float*)sinks->data : nullptr;
    problem.output = (float*)node.data;
    return problem;
}

void compute_attention(Tensor* node, int thread, int threads, void* user_data) {
    Hook& hook = *(Hook*)user_data;
    if (thread == 0) hook.calls++;
    hook.kernel.run(*attention_of(*node, params_of<HookedParams>(*node).attention), thread, threads);
}

// Describes a product of one matrix of weights with floats. Their outer axes must be one evenly spaced run of tokens.
std::optional<matmul::Problem> matmul_of(const Tensor& node) {
    const Tensor &weights = *node.src[0], &inputs = *node.src[1];
    if ((weights.type != Q8_0 && weights.type != F16) || weights.ne[0] % matmul::COLUMNS_MULTIPLE) return {};
    if (!weights.ne[0] || weights.ne[2] != 1 || weights.ne[3] != 1 || weights.nb[0] > weights.nb[1]) return {};
    if (inputs.type != F32 || inputs.nb[0] != sizeof(float) || inputs.ne[3] != 1) return {};
    if (inputs.ne[2] != 1 && inputs.nb[2] != inputs.ne[1] * inputs.nb[1]) return {};
    return {{(const char*)weights.data, (const char*)inputs.data, (float*)node.data, weights.nb[1], inputs.nb[1],
             int(weights.ne[1]), int(weights.ne[0]), int(inputs.ne[1] * inputs.ne[2])}};
}

void compute_matmul(Tensor* node, int thread, int threads, void* user_data) {
    Hook& hook = *(Hook*)user_data;
    if (thread == 0) hook.calls++;
    if constexpr (matmul::IS_AVAILABLE) {
        const matmul::Problem problem = *matmul_of(*node);
        if (node->src[0]->type == F16) return matmul::multiply_f16(problem, thread, threads);
        matmul::multiply_q8_0(problem, thread, threads, hook.matmul_scratches[thread]);
    }
}

bool is_in_host_memory(const Hook& hook, const Tensor& node) {
    for (const Tensor* source : node.src)
        if (source && !(source->buffer && hook.is_host(source->buffer))) return false;
    return node.buffer && hook.is_host(node.buffer);
}

}  // namespace

// What ggml itself says about a tensor.
struct Sample {
    Tensor* tensor;
    int64_t type, ne[4], row_bytes;
    void *buffer, *data;
};

// Returns the state of one context's hook, or null if ggml's tensors are not laid out as ggml.h says.
//
// `samples` are the sources of an attention node, in order, and then that node, whose parameters are 1, 2 and 3.
// `custom` is a custom operation whose function is at address 1, and whose user data is at address 2.
// `product` is a matrix product, or null if those are to be left alone.
EXPORT void* corral_hook_new(const Sample* samples, const Tensor* custom, const Tensor* product,
                             bool (*is_host)(void*)) {
    const Tensor& node = *samples[ATTENTION_SOURCES].tensor;
    for (int i = 0; i <= ATTENTION_SOURCES; i++) {
        const Sample& sample = samples[i];
        const Tensor& tensor = *sample.tensor;
        if (tensor.type != sample.type || std::memcmp(tensor.ne, sample.ne, sizeof tensor.ne) ||
            int64_t(tensor.nb[1]) != sample.row_bytes || tensor.buffer != sample.buffer || tensor.data != sample.data ||
            node.src[i] != (i < ATTENTION_SOURCES ? &tensor : nullptr))
            return nullptr;
    }
    const auto params = params_of<AttentionParams>(node);
    const auto custom_params = params_of<CustomParams>(*custom);
    if (params.scale != 1 || params.max_bias != 2 || params.soft_cap != 3 || uintptr_t(custom_params.function) != 1 ||
        custom_params.tasks != ALL_THREADS || uintptr_t(custom_params.user_data) != 2 || node.op == custom->op)
        return nullptr;
    return new Hook{node.op, product && matmul::IS_AVAILABLE ? product->op : -1, custom->op, is_host};
}

EXPORT void corral_hook_free(void* hook) { delete (Hook*)hook; }

// Returns how many times our kernels have run.
EXPORT uint64_t corral_hook_calls(const void* hook) { return ((const Hook*)hook)->calls; }

// The `cb_eval` of a context. It asks to see no node's result, so that the graph still runs in one piece.
EXPORT bool corral_hook_visit(Tensor* node, bool, void* user_data) {
    Hook& hook = *(Hook*)user_data;
    hook.kernel.forget_masks();  // A graph that is run again has new inputs at the same addresses.
    HookedParams params{{nullptr, ALL_THREADS, &hook}, params_of<AttentionParams>(*node)};
    if (node->op == hook.attention_op && attention_of(*node, params.attention))
        params.custom.function = compute_attention;
    if (node->op == hook.matmul_op && matmul_of(*node)) params.custom.function = compute_matmul;
    if (params.custom.function && is_in_host_memory(hook, *node)) {
        std::memcpy(node->op_params, &params, sizeof params);
        node->op = hook.custom_op;
    }
    return false;
}
