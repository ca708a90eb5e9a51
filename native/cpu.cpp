// Asks the processor which forms of the library it can run.

#include "export.h"

#if defined(_M_X64)
#include <intrin.h>
#endif

// Returns the names of those forms, fastest first. The operating system must also save the wider registers.
EXPORT const char* corral_instruction_sets() {
#if defined(__aarch64__) || defined(_M_ARM64)
    return "neon portable";
#else
#if defined(_M_X64)
    int basic[4], extended[4];
    __cpuid(basic, 1);
    __cpuidex(extended, 7, 0);
    const auto saved = basic[2] >> 27 & 1 ? _xgetbv(0) : 0;
    const bool avx2 = (saved & 0x06) == 0x06 && extended[1] >> 5 & 1 && basic[2] >> 12 & 1;
    const bool avx512 = (saved & 0xE6) == 0xE6 && extended[1] >> 16 & 1;
#elif defined(__x86_64__)
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = __builtin_cpu_supports("avx512f");
#else
    const bool avx2 = false, avx512 = false;
#endif
    return avx512 ? "avx512 avx2 portable" : avx2 ? "avx2 portable" : "portable";
#endif
}
