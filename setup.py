"""Packaging. Upstream owns `sentence_transformers/`; this adds one subpackage to it and a start-up hook."""

from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

SUBPACKAGE = "sentence_transformers.accelerated"
SOURCE = "sentence_transformers/accelerated"
HOOK = "sentence_transformers_accelerated_hook"


class BuildWithHook(build_py):
    """Puts the `.pth` file at the top of the wheel, where `site` runs it at start-up."""

    def run(self) -> None:
        super().run()
        # An editable wheel leaves `build_lib` out and is made from `install_lib`.
        target = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(target)
        self.copy_file(f"patches/{HOOK}.pth", str(Path(target, f"{HOOK}.pth")))


setup(
    name="sentence-transformers-accelerated",
    version="0.9.0",
    description="Train and encode with sentence-transformers on any number of processes, through Accelerate",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=[HOOK, SUBPACKAGE, *(f"{SUBPACKAGE}.{name}" for name in find_packages(SOURCE))],
    package_dir={SUBPACKAGE: SOURCE, HOOK: f"patches/{HOOK}"},
    package_data={SUBPACKAGE: ["py.typed"]},
    install_requires=[
        "sentence-transformers>=6.0.0,<7",
        "torch>=2.7",
        "accelerate>=1.10",
        "transformers>=5,<6",
        "tqdm",
        "psutil",
        "numpy",
        "cloudpickle>=3",
        "xxhash>=3",
        "typer>=0.20",
        "joblib>=1.2",
        "llvmlite>=0.45; sys_platform == 'linux' and platform_machine == 'x86_64'",
        "filelock>=3.12",
        "xopen>=2.1",
        "charset-normalizer>=3",
    ],
    extras_require={
        "corpus": ["pyarrow>=19", "fsspec[http]>=2024.12", "duckdb>=1.5", "semantic-text-splitter>=0.27"],
        "deepspeed": ["deepspeed>=0.20,<0.21"],
        "faiss": ["faiss-cpu"],
        "lora": ["peft>=0.18"],
        "mining": [
            "pyarrow>=19",
            "fsspec[http]>=2024.12",
            "duckdb>=1.5",
            "semantic-text-splitter>=0.27",
            "datasets>=3",
            "matplotlib>=3.6",
        ],
        "onnx": ["onnx>=1.17", "onnxruntime>=1.20"],
        "parquet": ["pyarrow"],
        "plots": ["matplotlib>=3.6"],
        "s3": ["s3fs>=2024.12"],
        "tensorboard": ["tensorboard"],
        "train": ["datasets>=3"],
    },
    entry_points={"console_scripts": [f"st-accelerated = {SUBPACKAGE}.cli:main"]},
    cmdclass={"build_py": BuildWithHook},
)
