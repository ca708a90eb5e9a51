// Runs the kernels outside of ggml, so that a sanitizer or an emulator sees only them.
//
// Reads attention problems from stdin, as test_sanitized_kernels.py writes them, and writes each result to stdout.

#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "attention/formats.h"
#include "attention/kernel.h"
#include "matmul/matmul.h"

namespace {

// Each array has an allocation of exactly its size, so that the address sanitizer sees any read past its end.
std::vector<char> read_array() {
    int64_t bytes = 0;
    if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) std::exit(0);
    std::vector<char> array(bytes);
    if (bytes && std::fread(array.data(), bytes, 1, stdin) != 1) std::exit(1);
    return array;
}

template <class Function>
void on_threads(int threads, Function function) {
    std::vector<std::thread> running;
    for (int thread = 0; thread < threads; thread++) running.emplace_back(function, thread);
    for (std::thread& one : running) one.join();
}

struct Sizes {
    int32_t threads, slices, tokens, heads, kv_heads, columns, key_size, value_size, key_format, value_format, soft_cap;
};

attention::Cache cache_of(const std::vector<char>& data, int format, int head_size, int kv_heads) {
    attention::Cache cache{data.data(), attention::Format(format), head_size, 0, 0};
    cache.head_stride = attention::head_bytes(cache);
    cache.cell_stride = cache.head_stride * kv_heads;
    return cache;
}

// Multiplies the queries by the keys as if those were weights. Only the sanitizers judge this.
void multiply(const attention::Problem& p, size_t key_bytes, int threads) {
    const int rows = int(key_bytes / p.keys.head_stride), tokens = p.mask.tokens() * p.heads;
    std::vector<float> output(size_t(rows) * tokens);
    const matmul::Problem problem{p.keys.data, p.queries.data, output.data(), p.keys.head_stride,
                                  p.queries.head_stride, rows, p.keys.head_size, tokens};
    on_threads(threads, [&](int thread) {
        Buffer scratch;
        if (p.keys.format == attention::Format::F16) matmul::multiply_f16(problem, thread, threads);
        if constexpr (matmul::IS_AVAILABLE)
            if (p.keys.format == attention::Format::Q8_0) matmul::multiply_q8_0(problem, thread, threads, scratch);
    });
}

}  // namespace

int main() {
    attention::Kernel kernel;
    while (true) {
        const auto sizes = read_array(), queries = read_array(), keys = read_array(), values = read_array();
        const auto biases = read_array(), cells = read_array(), sinks = read_array();
        const Sizes& s = *(const Sizes*)sizes.data();
        std::vector<float> output(size_t(s.slices) * s.tokens * s.heads * s.value_size);
        const size_t head = s.key_size * sizeof(float), row = s.columns * sizeof(uint16_t);

        attention::Problem problem{};
        problem.queries = {queries.data(), head * s.heads, head, head * s.heads * s.tokens};
        problem.keys = problem.values = cache_of(keys, s.key_format, s.key_size, s.kv_heads);
        problem.values.head_size = s.value_size;
        if (!values.empty()) problem.values = cache_of(values, s.value_format, s.value_size, s.kv_heads);
        problem.mask = {s.slices, s.tokens, s.columns,
                        (const int32_t*)cells.data(), biases.data(), row, row * s.tokens, {}};
        problem.heads = s.heads;
        problem.kv_heads = s.kv_heads;
        problem.scale = 1 / std::sqrt(float(s.key_size));
        problem.soft_cap = float(s.soft_cap);
        problem.sinks = (const float*)sinks.data();
        problem.output = output.data();

        kernel.forget_masks();
        for (int layer = 0; layer < 2; layer++)  // The second reuses the plan of the first.
            on_threads(s.threads, [&](int thread) { kernel.run(problem, thread, s.threads); });
        multiply(problem, keys.size(), s.threads);
        std::fwrite(output.data(), sizeof(float), output.size(), stdout);
    }
}
