"""Models the matrix product's inner loops on Arm cores with llvm-mca, since they cannot be timed on x86-64.

    python -m benchmarks.speed.arm_loops

It needs g++-aarch64-linux-gnu and llvm-19, whose model of the Neoverse N1 stands for the Cortex-A76, its close
relative. The model assumes that every load hits the L1 cache.
"""

import re
import subprocess
from pathlib import Path

from .tables import table

KERNELS = Path(__file__).parents[2] / "kernels"
FLAGS = ["-std=c++17", "-O2", "-ftree-vectorize", "-funswitch-loops", "-ffp-contract=fast", "-fno-schedule-insns"]
BUILDS = {"dotprod": ("neoverse-n1", ["-march=armv8.2-a+dotprod"]), "baseline": ("cortex-a72", [])}
WORDS = {"float32": 1, "16-bit": 2, "8-bit": 4}  # values in each, in the order of `Word`
ROWS, VECTORS, LANES, ITERATIONS = 6, 4, 4, 100  # of the full tile


def inner_loop(assembly, word):
    """The shortest loop of the tile that fetches ahead, which only the sum over words does."""
    body = re.search(
        rf"^_Z\w*tileIL\w*WordE{word}ELi{ROWS}ELi{VECTORS}E\w*:\n(.*?)\.cfi_endproc", assembly, re.M | re.S
    )
    loops = re.findall(r"^(\.L\d+):\n(?=(.*?^\tb\w*\t\1\n))", body[1], re.M | re.S)
    loop = min((text for _, text in loops if "prfm" in text), key=len)
    return [line for line in loop.splitlines() if re.match(r"\t[a-z]", line)]


def cycles(loop, processor):
    command = ["llvm-mca-19", "-mtriple=aarch64", f"-mcpu={processor}", f"-iterations={ITERATIONS}"]
    report = subprocess.run(command, input="\n".join(loop), capture_output=True, text=True, check=True).stdout
    return int(re.search(r"Total Cycles: +(\d+)", report)[1]) / ITERATIONS


def main():
    rows = []
    for build, (processor, flags) in BUILDS.items():
        command = ["aarch64-linux-gnu-g++", *FLAGS, *flags, "-I.", "-S", "-o-", "conv/gemm.cpp"]
        assembly = subprocess.check_output(command, cwd=KERNELS, text=True)
        for word, (name, values) in enumerate(WORDS.items()):
            if (build, name) == ("dotprod", "16-bit"):  # never used there
                continue
            loop, products = inner_loop(assembly, word), ROWS * VECTORS * LANES * values
            spills = sum("[sp" in line for line in loop)
            cells = len(loop), spills, f"{products / cycles(loop, processor):.1f}"
            rows.append([f"`{build}`", processor, name, *map(str, cells)])
    print(table(["build", "core", "operands", "instructions", "spills", "products a cycle"], rows, labels=3))


if __name__ == "__main__":
    main()
