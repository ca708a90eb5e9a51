// Picks a token from each of a step's rows of logits: masks, edits, top-k, top-p, min-p, the draw and logprobs.
//
// corral/core/sampling.py says what the fields mean, and corral/llama/sampling.py packs them. The draw is the
// Gumbel-max trick: the token with the highest logit / temperature + noise wins. Almost all the work is `scan`, which
// compares a row with a floor that few logits reach, so a row costs little more than reading it.

#include <algorithm>
#include <atomic>
#include <cfloat>
#include <cstddef>
#include <system_error>
#include <thread>
#include <vector>

#include "export.h"
#include "simd.h"

namespace {

constexpr int32_t ALL_FORBIDDEN = -1, NOT_NUMBERS = -2;
// Starting a thread pays once it has this many logits to read.
constexpr int64_t LOGITS_PER_THREAD = 1 << 20;
constexpr int GROUP_TOKENS = 512;
// A core reads memory faster from several distant places at once, since its prefetcher runs ahead in each.
constexpr int READ_STREAMS = 8;

struct Edit {
    double token, factor, bias;
};

struct Params {
    double top_p, min_p, temperature;
    int32_t top_k, size, noise_start, noise_stride, edits, allowed_bytes, alternatives, unused;
    // `edits` of Edit follow, and then the bits of the allowed tokens.
};

struct Pick {
    int32_t token, rank;
    double logprob;
};

struct NoiseTable {
    const float* values;
    const int32_t* peaks;  // The indices of all values above `ceiling`.
    int32_t size, peak_count;
    float ceiling;
};

struct Candidate {
    float logit;
    int32_t token;
};

// Of two tokens with equal logits, the lower id counts as the likelier.
bool likelier(Candidate a, Candidate b) { return a.logit > b.logit || (a.logit == b.logit && a.token < b.token); }

// A whole row, or a few of its tokens.
struct Logits {
    const float* values;
    int size;
    const int32_t* tokens = nullptr;

    Candidate operator[](int index) const { return {values[index], tokens ? tokens[index] : index}; }
};

// Visits, in order from `start` on, each token whose logit is at least `floor` or is NaN. A visit may raise the floor.
template <class Visit>
INLINE void scan(Logits logits, const float& floor, Visit visit, int start = 0) {
    using namespace simd;
    constexpr int BLOCK = 32;
    for (; start + BLOCK <= logits.size; start += BLOCK) {
        const Floats floors = splat(floor);
        uint32_t below = 0;
        for (int lane = 0; lane < BLOCK; lane += LANES) below |= greater(floors, load(logits.values + start + lane)) << lane;
        for (uint32_t rest = ~below; rest; rest &= rest - 1) visit(logits[start + lowest_bit(rest)]);
    }
    for (; start < logits.size; start++) {
        if (!(floor > logits.values[start])) visit(logits[start]);
    }
}

// Returns a floor that minus infinity, the logit of a forbidden token, does not reach.
float as_floor(double logit) { return float(std::clamp<double>(logit, -FLT_MAX, FLT_MAX)); }

// Returns the highest logit of each whole group of them, or infinity for a group that has a NaN.
std::vector<float> group_maxima(Logits logits) {
    using namespace simd;
    std::vector<float> maxima(logits.size / GROUP_TOKENS);
    // `max` may lose a NaN, but a sum keeps it. The sum is scaled so that it cannot overflow.
    const Floats scale = splat(0.5f / GROUP_TOKENS);
    const size_t stride = (maxima.size() + READ_STREAMS - 1) / READ_STREAMS;
    for (size_t first = 0; first < stride; first++) {
        size_t groups[READ_STREAMS];
        Floats highest[READ_STREAMS], checksum[READ_STREAMS];
        UNROLL for (int stream = 0; stream < READ_STREAMS; stream++) {
            groups[stream] = std::min(first + stream * stride, maxima.size() - 1);
            highest[stream] = splat(-INFINITY), checksum[stream] = splat(0);
        }
        for (int offset = 0; offset < GROUP_TOKENS; offset += 2 * LANES) {
            UNROLL for (int stream = 0; stream < READ_STREAMS; stream++) {
                const float* at = logits.values + groups[stream] * GROUP_TOKENS + offset;
                const Floats a = load(at), b = load(at + LANES);
                highest[stream] = max(highest[stream], max(a, b));
                checksum[stream] = fma(a, scale, fma(b, scale, checksum[stream]));
            }
        }
        UNROLL for (int stream = 0; stream < READ_STREAMS; stream++) {
            maxima[groups[stream]] = std::isnan(sum(checksum[stream])) ? INFINITY : largest(highest[stream]);
        }
    }
    return maxima;
}

// Returns the sum of exp(logit - highest).
double total_weight(Logits logits, float highest) {
    using namespace simd;
    constexpr int BLOCK = 32 * LANES;  // Short sums in single precision lose little.
    double total = 0;
    int start = 0;
    for (; start + BLOCK <= logits.size; start += BLOCK) {
        Floats part = splat(0);
        for (int at = start; at < start + BLOCK; at += LANES) part = part + exp(load(logits.values + at) - splat(highest));
        total += sum(part);
    }
    for (; start < logits.size; start++) total += std::exp(logits.values[start] - highest);
    return total;
}

// Returns the same sum over the tokens that are likelier than `token`.
double weight_before(Logits logits, float highest, Candidate token) {
    double total = 0;
    scan(logits, token.logit, [&](Candidate other) {
        if (likelier(other, token)) total += std::exp(other.logit - highest);
    });
    return total;
}

void apply_mask(float* logits, int size, const uint8_t* allowed, int bytes) {
    for (int start = 0; start < size && start / 8 < bytes; start += 8) {
        const int bits = allowed[start / 8], count = std::min(size - start, 8);
        if (bits == 0 && count == 8) {
            std::fill_n(logits + start, 8, -INFINITY);
        } else if (bits != 0xFF) {
            for (int bit = 0; bit < count; bit++) {
                if (!(bits >> bit & 1)) logits[start + bit] = -INFINITY;
            }
        }
    }
}

void apply_edits(float* logits, int size, const char* edits, int count) {
    for (int index = 0; index < count; index++) {
        Edit edit;
        std::memcpy(&edit, edits + index * sizeof edit, sizeof edit);
        if (edit.token < 0 || edit.token >= size) continue;
        float& logit = logits[int(edit.token)];
        logit = float((logit > 0 ? logit / edit.factor : logit * edit.factor) + edit.bias);
    }
}

// Samples one row.
class RowSampler {
  public:
    RowSampler(const NoiseTable& noise, const char* packed) : noise(noise), edits(packed + sizeof params) {
        std::memcpy(&params, packed, sizeof params);
    }

    // With logprobs, `row` is left as it is, and `top` gets the likeliest tokens, ending early at a negative token.
    Pick sample(float* row, Pick* top) {
        const bool is_scored = params.alternatives >= 0;
        std::vector<float> copy;
        float* edited = row;
        if (is_scored && (params.edits || params.allowed_bytes)) {
            copy.assign(row, row + params.size);
            edited = copy.data();
        }
        const auto allowed = reinterpret_cast<const uint8_t*>(edits + params.edits * sizeof(Edit));
        apply_mask(edited, params.size, allowed, params.allowed_bytes);
        apply_edits(edited, params.size, edits, params.edits);
        Pick pick{after_top_k({edited, params.size}), 0, 0};
        if (is_scored && pick.token >= 0) score({row, params.size}, pick, top);
        if (!is_usable) pick.token = NOT_NUMBERS;
        return pick;
    }

  private:
    const NoiseTable& noise;
    const char* edits;
    Params params;
    bool is_usable = true;  // False once a logit has turned out to be NaN or plus infinity.

    bool check(Candidate candidate) { return is_usable &= candidate.logit < INFINITY; }

    // Returns the `count` likeliest tokens in any order, or fewer if the others are forbidden.
    std::vector<Candidate> likeliest(Logits logits, size_t count) {
        std::vector<Candidate> kept;
        kept.reserve(2 * count);
        float floor = -FLT_MAX;
        const auto trim = [&] {
            std::nth_element(kept.begin(), kept.begin() + (count - 1), kept.end(), likelier);
            kept.resize(count);
            floor = logits.tokens ? kept.back().logit : std::nextafter(kept.back().logit, INFINITY);
        };
        const auto keep = [&](Candidate candidate) {
            if (check(candidate)) kept.push_back(candidate);
            if (kept.size() == 2 * count) trim();
        };
        int start = 0;
        if (count > 1 && count < size_t(logits.size / GROUP_TOKENS)) {
            // At least `count` logits reach the count-th highest of the groups' maxima, and few groups need a look.
            const std::vector<float> maxima = group_maxima(logits);
            std::vector<float> ranked = maxima;
            std::nth_element(ranked.begin(), ranked.end() - count, ranked.end());
            floor = as_floor(ranked.end()[-ptrdiff_t(count)]);
            for (const float maximum : maxima) {
                if (maximum >= floor) scan({logits.values, start + GROUP_TOKENS, logits.tokens}, floor, keep, start);
                start += GROUP_TOKENS;
            }
        }
        scan(logits, floor, keep, start);
        if (kept.size() > count) trim();
        return kept;
    }

    int32_t after_top_k(Logits row) {
        if (params.top_k == 0 || params.top_k >= row.size) return from_nucleus(row);
        std::vector<float> values;
        std::vector<int32_t> tokens;
        for (const Candidate candidate : likeliest(row, params.top_k)) {
            values.push_back(candidate.logit);
            tokens.push_back(candidate.token);
        }
        return from_nucleus({values.data(), int(values.size()), tokens.data()});
    }

    // Draws from what top-p and min-p leave. A winner that top-p would have dropped is dropped then, with all that is
    // less likely, and the draw is repeated. With the same noise, that ends at the winner among the tokens that top-p
    // keeps, in about 1 / top_p draws, and never needs them in order.
    int32_t from_nucleus(Logits logits) {
        Candidate cut{-INFINITY, 0};  // Only likelier tokens take part.
        if (params.top_p >= 1 && params.min_p <= 0) return draw(logits, cut).token;
        const std::vector<Candidate> first = likeliest(logits, 1);
        if (first.empty() || !is_usable) return ALL_FORBIDDEN;
        const float highest = first[0].logit;
        if (params.min_p > 0) cut = {as_floor(highest + std::log(params.min_p)), INT32_MAX};
        if (params.top_p >= 1) return draw(logits, cut).token;
        const double nucleus = params.top_p * total_weight(logits, highest);
        while (true) {
            cut = draw(logits, cut);
            if (cut.token == first[0].token || weight_before(logits, highest, cut) < nucleus) return cut.token;
        }
    }

    // Returns the winner among the tokens that are likelier than `cut`.
    Candidate draw(Logits logits, Candidate cut) {
        const uint32_t last = noise.size - 1, start = params.noise_start, stride = params.noise_stride;
        Candidate winner{0, ALL_FORBIDDEN};
        double best = -INFINITY;
        float floor = as_floor(cut.logit);
        const auto challenge = [&](Candidate candidate) {
            if (!check(candidate) || !likelier(candidate, cut)) return;
            const double score = candidate.logit / params.temperature + noise.values[(start + candidate.token * stride) & last];
            if (score <= best) return;
            winner = candidate, best = score;
            if (!logits.tokens) floor = std::max(floor, as_floor((best - noise.ceiling) * params.temperature));
        };
        if (!logits.tokens) {
            // The few tokens with very high noise go first. Any other can then win only with a high logit.
            uint32_t inverse = stride;
            for (int round = 0; round < 4; round++) inverse *= 2 - stride * inverse;  // Newton's method, modulo 2^32.
            for (int peak = 0; peak < noise.peak_count; peak++) {
                const int token = (noise.peaks[peak] - start) * inverse & last;
                if (token < logits.size) challenge(logits[token]);
            }
        }
        scan(logits, floor, challenge);
        return winner;
    }

    void score(Logits row, Pick& pick, Pick* top) {
        std::vector<Candidate> first = likeliest(row, std::max(params.alternatives, 1));
        if (first.empty() || !is_usable) return;
        std::sort(first.begin(), first.end(), likelier);
        const double log_total = first[0].logit + std::log(total_weight(row, first[0].logit));
        const float logit = row.values[pick.token];
        pick.logprob = logit - log_total, pick.rank = 1;
        scan(row, std::nextafter(logit, INFINITY), [&](Candidate) { pick.rank++; });
        for (int index = 0; index < params.alternatives; index++) {
            const bool exists = index < int(first.size());
            top[index] = exists ? Pick{first[index].token, index + 1, first[index].logit - log_total} : Pick{-1, 0, 0};
        }
    }
};

}  // namespace

// Samples `count` rows of about `size` logits, on up to `threads` threads. Each row has `width` of `picks`: the picked
// token, and then its alternatives.
EXPORT void corral_sample(const NoiseTable* noise, const char* const* params, float* const* rows, int count, int size,
                          Pick* picks, int width, int threads) {
    std::atomic<int> next{0};
    const auto work = [&] {
        for (int row; (row = next++) < count;) {
            picks[row * width] = RowSampler(*noise, params[row]).sample(rows[row], picks + row * width + 1);
        }
    };
    std::vector<std::thread> helpers;
    try {
        const auto wanted = std::min<int64_t>(threads, int64_t(count) * size / LOGITS_PER_THREAD);
        for (int started = 1; started < wanted; started++) helpers.emplace_back(work);
    } catch (const std::system_error&) {
        // The system has no more threads to give, so fewer do the work.
    }
    work();
    for (std::thread& helper : helpers) helper.join();
}
