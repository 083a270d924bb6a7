// Hides instruction sets from a process, so that every library in it picks the code that a smaller processor would get.
// Linux makes CPUID fault on request; the handler runs the instruction itself and clears bits in the answer.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static unsigned hidden[2][4];  // of leaf 7, by subleaf and register

static void answer(int number, siginfo_t* info, void* context) {
  greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  const unsigned char* code = (const unsigned char*)registers[REG_RIP];
  if (info->si_code != SI_KERNEL || code[0] != 0x0f || code[1] != 0xa2) {
    signal(number, SIG_DFL);  // a real fault, which now happens again
    return;
  }
  const unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX];
  const int places[4] = {REG_RAX, REG_RBX, REG_RCX, REG_RDX};
  unsigned found[4];
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
  __cpuid_count(leaf, subleaf, found[0], found[1], found[2], found[3]);
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
  for (int i = 0; i < 4; ++i) registers[places[i]] = found[i] & ~(leaf == 7 && subleaf < 2 ? hidden[subleaf][i] : 0);
  registers[REG_RIP] += 2;
}

int hide(const unsigned* bits) {
  unsigned found[8], present = 0;
  for (int i = 0; i < 8; i += 4) __cpuid_count(7, i / 4, found[i], found[i + 1], found[i + 2], found[i + 3]);
  for (int i = 0; i < 8; ++i) present |= found[i] & (hidden[i / 4][i % 4] = bits[i]);
  if (!present) return 0;  // as on the older processors, which cannot make CPUID fault
  const struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
  return sigaction(SIGSEGV, &action, 0) || syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
}
