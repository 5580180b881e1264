"""Maps the three source folders under one package and builds the CPU ops."""

from setuptools import find_packages, setup

# A top-level `triton_kernels` would shadow Triton's own library of that name.
FOLDERS = {
    "contrafuse": "engine",
    "contrafuse.triton_kernels": "triton_kernels",
    "contrafuse.bench": "bench",
}

setup(
    package_dir=FOLDERS,
    packages=[
        *FOLDERS,
        *(f"{package}.{child}" for package, folder in FOLDERS.items() for child in find_packages(folder)),
    ],
    package_data={"contrafuse": ["py.typed", "*.pyi"]},
)
