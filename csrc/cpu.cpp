#include "cpu.h"

namespace forerun {

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
#ifdef FORERUN_X86
  // Every processor with AVX2 has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
      supported.push_back(&forerun_avx512_kernels);
    supported.push_back(&forerun_avx2_kernels);
  }
#endif
  supported.push_back(&forerun_portable_kernels);
  return supported;
}

}  // namespace forerun
