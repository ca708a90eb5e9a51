#pragma once

#include <atomic>
#include <thread>

// Makes threads wait for each other. ggml has a barrier too, but does not lend it to a custom operation.
class Barrier {
public:
    // Returns once all the threads have called it. The last to arrive first calls `prepare`, while the others wait.
    template <class Function>
    void wait(int threads, Function prepare) {
        const unsigned round = rounds.load(std::memory_order_relaxed);
        if (arrived.fetch_add(1, std::memory_order_acq_rel) == threads - 1) {
            prepare();
            arrived.store(0, std::memory_order_relaxed);
            rounds.store(round + 1, std::memory_order_release);
        }
        for (unsigned spins = 0; rounds.load(std::memory_order_acquire) == round; spins++)
            if (spins > SPINS_BEFORE_YIELDING) std::this_thread::yield();
    }

private:
    static constexpr unsigned SPINS_BEFORE_YIELDING = 100000;
    alignas(64) std::atomic<int> arrived{0};
    alignas(64) std::atomic<unsigned> rounds{0};
};
