"""Maps the three source folders under one package and builds the CPU ops."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError
from setuptools.modified import newer_group

# A top-level `triton_kernels` would shadow Triton's own library of that name.
FOLDERS = {
    "contrafuse": "engine",
    "contrafuse.triton_kernels": "triton_kernels",
    "contrafuse.bench": "bench",
}

# Each kernel source is compiled once for each instruction set, and the module chooses at run time.
KERNELS = {
    "csrc/project.cpp": ["-ffp-contract=fast"],
    "csrc/attend.cpp": ["-ffp-contract=fast"],
    "csrc/full_attention.cpp": ["-ffp-contract=fast"],
    "csrc/activate.cpp": ["-ffp-contract=fast"],
    "csrc/step.cpp": ["-ffp-contract=off"],
    "csrc/checksum.cpp": [],
}
AVX512 = ["-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"]
X86_SETS = {
    "avx512bf16": [*AVX512, "-mavx512bf16", "-mavx512vnni"],
    "avx512": AVX512,
    "avx2": ["-mavx2", "-mfma"],
}
FLAGS = ["-std=c++17", "-O2", "-fvisibility=hidden", "-fno-math-errno", "-fno-wrapv", "-fno-strict-aliasing"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


class BuildKernels(build_ext):
    def build_extension(self, ext):
        if self.compiler.compiler_type != "unix":
            raise CompileError("the CPU ops need GCC or Clang")
        if not self.force and not newer_group(ext.depends, self.get_ext_fullpath(ext.name)):
            return
        sanitize = bool(os.environ.get("CONTRAFUSE_SANITIZE"))
        flags = [*FLAGS, *SANITIZERS, "-Og", "-g1"] if sanitize else [*FLAGS, "-g0"]
        x86 = platform.machine().lower() in ("x86_64", "amd64")
        sets = {name: needs for name, needs in X86_SETS.items() if x86 and self.accepts(needs)}
        sets["portable"] = []

        def compile_kernel(source, name):
            arguments = [*flags, *sets[name], *KERNELS[source], f"-DISA={name}"]
            return self.compiler.compile([source], f"{self.build_temp}/{name}", extra_postargs=arguments)[0]

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = [pool.submit(compile_kernel, source, name) for source in KERNELS for name in sets]
        openmp = ["-fopenmp"] if self.accepts(["-fopenmp"]) else []
        if not openmp:
            self.warn("the compiler has no OpenMP, so the CPU ops will use one thread")
        ext.extra_objects = [future.result() for future in objects]
        ext.extra_compile_args = [*flags, *openmp, *(f"-DCONTRAFUSE_HAS_{name}" for name in sets)]
        ext.extra_link_args = [*openmp, *(SANITIZERS if sanitize else [])]
        super().build_extension(ext)

    def accepts(self, flags):
        probe = Path(self.build_temp, "probe.cpp")
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.write_text("#ifdef _OPENMP\n#include <omp.h>\n#endif\n")
        try:
            objects = self.compiler.compile([str(probe)], self.build_temp, extra_postargs=flags)
            self.compiler.link_shared_object(objects, str(probe.with_suffix(".so")), extra_postargs=flags)
        except (CompileError, LinkError):
            return False
        return True


setup(
    package_dir=FOLDERS,
    packages=[
        *FOLDERS,
        *(f"{package}.{child}" for package, folder in FOLDERS.items() for child in find_packages(folder)),
    ],
    package_data={"contrafuse": ["py.typed", "*.pyi", "methods/tuned/*.json"]},
    ext_modules=[
        Extension(
            "contrafuse._cpu",
            ["csrc/module.cpp", "csrc/team.cpp"],
            depends=["setup.py", *sorted(map(str, Path("csrc").iterdir()))],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            optional=True,  # without a compiler the engine runs on torch
        )
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
