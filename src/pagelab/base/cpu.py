"""Instruction-set levels, and the features of this processor."""

from functools import cache

_X86_V2 = ("cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3")
_X86_V3 = (*_X86_V2, "abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave")
_X86_V4 = (*_X86_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_ARM_V81 = ("asimdrdm", "atomics", "crc32")

# The -march name of each level, and the /proc/cpuinfo flags that it needs.
LEVELS: dict[str, tuple[str, ...]] = {
    "x86-64": (),
    "x86-64-v2": _X86_V2,
    "x86-64-v3": _X86_V3,
    "x86-64-v4": _X86_V4,
    "armv8-a": (),
    "armv8.1-a": _ARM_V81,
    "armv8.2-a": (*_ARM_V81, "dcpop"),
}


def cpuinfo(*names: str) -> str:
    """Return the first value in /proc/cpuinfo that has one of these names."""
    with open("/proc/cpuinfo") as file:
        for line in file:
            name, _, value = line.partition(":")
            if name.strip() in names:
                return value.strip()
    return ""


@cache
def cpu_flags() -> frozenset[str]:
    return frozenset(cpuinfo("flags", "Features").split())


def instruction_flags() -> tuple[str, ...]:
    """Return the flags that a -march=native build may rely on. Other flags vary with the kernel."""
    families = ("avx", "amx", "bmi", "sse", "sha", "sve", "vaes", "vpclmul", "gfni", "adx", "asimd")
    levelled = {flag for flags in LEVELS.values() for flag in flags}
    return tuple(sorted(flag for flag in cpu_flags() if flag in levelled or flag.startswith(families)))
