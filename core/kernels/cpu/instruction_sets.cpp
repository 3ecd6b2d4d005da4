#include "core/kernels/cpu/instruction_sets.h"

#ifdef __aarch64__
#include <asm/hwcap.h>
#include <sys/auxv.h>

#ifndef HWCAP2_BF16  // the headers of Linux before 5.6 lack it
#define HWCAP2_BF16 (1 << 14)
#endif
#endif

namespace conclave::cpu {

extern const Routines portable;

#ifdef __x86_64__

extern const Routines avx2;
extern const Routines avx512;
extern const Routines avx512_bf16;

namespace {

bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __builtin_cpu_supports("f16c");
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

}  // namespace

bool has_bf16_instructions() { return has_avx512() && __builtin_cpu_supports("avx512bf16"); }

std::vector<const Routines*> supported_routines() {
  std::vector<const Routines*> found;
  if (has_bf16_instructions()) found.push_back(&avx512_bf16);
  if (has_avx512()) found.push_back(&avx512);
  if (has_avx2()) found.push_back(&avx2);
  found.push_back(&portable);
  return found;
}

#elif defined(__aarch64__)

extern const Routines neon;
extern const Routines neon_bf16;

bool has_bf16_instructions() { return (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0; }

std::vector<const Routines*> supported_routines() {
  if (has_bf16_instructions()) return {&neon_bf16, &neon, &portable};
  return {&neon, &portable};
}

#else

bool has_bf16_instructions() { return false; }

std::vector<const Routines*> supported_routines() { return {&portable}; }

#endif

}  // namespace conclave::cpu
