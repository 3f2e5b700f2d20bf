"""Lays out the package and compiles its CPU kernels. The metadata is in pyproject.toml."""

import importlib.util
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("srwm_smt/ops/cpu")
CONFIGS = {
    f"srwm_smt.configs.{name}": f"configs/{name}" for name in ("fewshot", "formal", "rl", "smt")
}
FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=fast", "-w"]
X86_FLAGS = {
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx2", "-mfma", "-mavx512f", "-mavx512dq"],
}


class BuildKernels(build_ext):
    """Builds a plain shared library, with one copy of the kernels for each instruction set."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + ".so"

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []

    def build_extension(self, ext: Extension) -> None:
        jaxlib = importlib.util.find_spec("jaxlib")
        if jaxlib is None or jaxlib.origin is None:
            raise CompileError("jaxlib, which holds the XLA headers, is not installed")
        ext.include_dirs = [str(Path(jaxlib.origin).parent / "include")]
        instruction_sets = {"portable": []}
        if platform.machine().lower() in ("x86_64", "amd64"):
            instruction_sets |= X86_FLAGS
            ext.define_macros = [("HAS_X86_KERNELS", None)]

        def compiled(name: str) -> str:
            return self.compiler.compile(
                [str(SOURCES / "kernels.cc")],
                output_dir=str(Path(self.build_temp) / name),
                macros=[("KERNELS", f"kernels_{name}")],
                extra_postargs=FLAGS + instruction_sets[name],
            )[0]

        with ThreadPoolExecutor() as pool:
            ext.extra_objects = list(pool.map(compiled, instruction_sets))
        self.force = True  # A library left in build/ may be for another jaxlib.
        super().build_extension(ext)


setup(
    packages=[*find_packages(include=["srwm_smt", "srwm_smt.*"]), *CONFIGS],
    package_dir=CONFIGS,
    package_data={"srwm_smt": ["py.typed", "data/*.txt", "runs/pretrained/*", "reports/*.html"]},
    include_package_data=False,
    ext_modules=[
        Extension(
            "srwm_smt.ops.cpu.libkernels",
            sources=[str(SOURCES / "ffi.cc")],
            depends=[str(path) for path in (SOURCES / "kernels.cc", *SOURCES.glob("*.h"))],
            extra_compile_args=FLAGS,
            language="c++",
            optional=True,  # With no compiler the install goes on, and `scan` serves.
        )
    ],
    cmdclass={"build_ext": BuildKernels},
)
