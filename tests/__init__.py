"""The tests run the same CPU kernels on every x86 host: those for AVX2.

The libraries read these variables when they load, so they are set before any test imports one.
A value from the shell wins, for trying the tests on other kernels.
"""

import os
import platform

if platform.machine() == "x86_64":
    os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")
    os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")
    os.environ.setdefault("MKL_ENABLE_INSTRUCTIONS", "AVX2")
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_max_isa=AVX2")
