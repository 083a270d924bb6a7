// What is the same for every build of the kernels: which of them the processor can run, and the guard on mappings.
#include <nanobind/nanobind.h>

#include "core/mapping_guard.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// The widest build that this processor can run.
static const char* best_build() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    return "avx512";
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    unsigned features, unused;  // not every compiler that can build for AVX-VNNI has a name for it here
    const bool vnni = __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features >> 4 & 1;
    return HAS_AVXVNNI && vnni ? "avxvnni" : "avx2";
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return "dotprod";
#endif
  return "baseline";
}

NB_MODULE(_cpu, m) {
  m.def("best_build", best_build);
  nanobind::class_<edge_tta::MappingGuard>(m, "MappingGuard")
      .def(nanobind::init<uintptr_t, uintptr_t>())
      .def("tripped", &edge_tta::MappingGuard::tripped);
}
