import re
import runpy
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

PACKAGE = Path("fairseq_ckpt_upgrade")
STARTUP = "_fairseq_ckpt_upgrade_startup"


class BuildWithStartupHook(build_py):
    """The hook and its .pth file go to the top of site-packages, in an editable install too."""

    def run(self) -> None:
        super().run()
        editable = getattr(self, "editable_mode", False)
        top = Path(self.get_finalized_command("install").install_lib if editable else self.build_lib)
        top.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(PACKAGE / "plugin" / "compat" / f"{STARTUP}.py"), str(top))
        (top / f"{PACKAGE}.pth").write_text(f"import {STARTUP}; {STARTUP}.at_start()\n")


setup(
    name="fairseq_ckpt_upgrade",
    version=re.findall(r'__version__ = "(.+)"', (PACKAGE / "__init__.py").read_text(encoding="utf-8"))[0],
    description="Load any fairseq checkpoint into any layout, at any world size, exactly",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    license_files=["LICENSE"],
    keywords=["fairseq", "checkpoint", "FSDP", "mBART", "wav2vec", "NLLB", "transformers", "safetensors"],
    classifiers=[
        "Development Status :: 4 - Beta",
        "Environment :: Console",
        "Intended Audience :: Science/Research",
        "Operating System :: POSIX :: Linux",
        *(f"Programming Language :: Python :: 3.{minor}" for minor in range(8, 14)),
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
    packages=find_packages(include=[f"{PACKAGE}*"]),
    package_data={str(PACKAGE): ["py.typed"]},
    python_requires=">=3.8",
    install_requires=[
        "numpy>=1.20",
        "PyYAML>=5.1",
        "tabulate>=0.8",
        "tqdm>=4.60",
        "zlib-ng>=0.4",
        "filelock>=3.12",
        "platformdirs>=3",
        "pooch>=1.7",
        "requests>=2.26",
        "huggingface_hub>=0.26",
    ],
    extras_require={
        **runpy.run_path(str(PACKAGE / "extras.py"))["EXTRAS"],
        "test": [
            "pytest",
            "pytest-xdist",
            "hypothesis",
            "ctranslate2",
            "subword-nmt",
            "soundfile",
            "editdistance",
            "onnxscript",
        ],
    },
    entry_points={"console_scripts": ["fairseq-ckpt-upgrade = fairseq_ckpt_upgrade.commands.main:main"]},
    cmdclass={"build_py": BuildWithStartupHook},
)
