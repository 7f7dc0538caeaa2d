"""Getting the packages that a container or a machine lacks, also where it has no network.

    python3 -m unite.utils.packages install [--all]  the dependencies, or the optional ones too
    python3 -m unite.utils.packages bundle FOLDER    wheels, for the hook and make gpu-check

This module runs before those packages are installed. So it imports only `packaging`, which
Determined and pytest bring.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

# No trial or command can start without these.
ALWAYS = (
    "appdirs",
    "yacs>=0.1.8",
    "pillow>=10.1",
    "ruamel.yaml>=0.17",
    "tensorboard>=2.9",
    "tqdm>=4.60",
    "matplotlib>=3.6",
    "scipy>=1.9",
)
# A container that cannot get one of these goes on, since its task may not need it.
SOMETIMES = (
    "click>=8.1",
    "contourpy>=1.0",
    "huggingface_hub>=0.25",
    "jinja2>=3",
    "pycocotools>=2.0.8",
    "safetensors>=0.4",
    "tabulate",
    "tifffile>=2023.7.10",
)
# A container installs these when they are first needed. The keys are their modules' names.
ON_DEMAND = {
    "av": "av>=14.1",
    "cvxpy": "cvxpy>=1.4",
    "onnx": "onnx",
    "onnxruntime": "onnxruntime",
    "onnxscript": "onnxscript",
    "OpenEXR": "OpenEXR>=3.3",
    "optuna": "optuna>=5",
    "pillow_heif": "pillow-heif>=0.18",
    "pyogrio": "pyogrio>=0.10",
    "qpsolvers": "qpsolvers>=1.0.1",
    "quadprog": "quadprog>=0.1.11",
    "rasterio": "rasterio>=1.4",
    "shapely": "shapely>=2.1",
    "skimage": "scikit-image>=0.22",
    "timm": "timm>=1.0",
    "torchjd": "torchjd>=0.8.1",  # the last that accepts the stock image's torch
}

# The offline bundle's packages and their dependencies, except those of torch, matplotlib and
# TensorBoard. Determined's clients for clouds, Docker and SSH would fill the bundle, and training
# needs none of them.
BUNDLED = (
    *("determined==0.38.1", "appdirs", "pathspec", "psutil", "ruamel.yaml", "tqdm"),
    *("requests", "certifi", "charset-normalizer", "idna", "urllib3"),
    *("yacs", "pyyaml", "pillow>=10.1", "click", "tabulate", "timm", "safetensors", "pycocotools"),
    "tifffile",
    *("huggingface_hub<1", "hf-xet"),  # later versions need another HTTP client
)
_PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_17", "manylinux2014")
_HELD = ("torch", "torchvision", "numpy", "determined")
_WHEELS = "/unite-wheels"


def missing(requirements: Iterable[str]) -> list[str]:
    """Return the requirements that are not installed, or are installed in a wrong version."""
    return [
        text
        for text in requirements
        if not (version := _version((wanted := Requirement(text)).name))
        or not wanted.specifier.contains(version, prereleases=True)
    ]


def install(requirements: Iterable[str]) -> str:
    """Install the missing requirements, from the mounted wheels or else from pip's index.

    torch, NumPy and Determined stay as they are.

    Returns:
        A message that names what could not be installed, or an empty string.
    """
    wheels = os.environ.get("UNITE_WHEELS", _WHEELS)
    sources = [["--no-index", "--find-links", wheels]] if os.path.isdir(wheels) else []
    sources.append(["--retries", "1", "--timeout", "5"])
    with tempfile.NamedTemporaryFile("w") as held:
        held.writelines(f"{name}=={_version(name)}\n" for name in _HELD if _version(name))
        held.flush()
        lacking = [
            wanted
            for wanted in missing(requirements)
            if not any(_pip("install", "-c", held.name, *source, wanted) for source in sources)
        ]
    if not lacking:
        return ""
    return (
        f"This container lacks {', '.join(lacking)}, and pip could not install that from "
        f"{wheels} or its index. Mount the folder from `make offline-bundle` at {wheels}, with "
        "any other wheel that is needed, or use an image built from the Dockerfile."
    )


def unpack(bundle: Path, target: Path) -> None:
    """Install the packages of `bundle` that this Python lacks into `target`, for PYTHONPATH."""
    absent = [text for text in BUNDLED if not _version(Requirement(text).name)]
    options = ["--no-index", "--no-deps", "--upgrade", "--find-links", bundle, "--target", target]
    if absent and not _pip("install", *options, *absent):
        sys.exit(
            f"This Python lacks {', '.join(absent)}, and {bundle} does not have them all for it. "
            f"Where there is a network, run: make offline-bundle PYTHONS={_python()}"
        )


def gather(bundle: Path, pythons: Sequence[str], more: Sequence[str]) -> None:
    """Download the wheels for these versions of Python on x86-64 Linux into `bundle`."""
    for earlier in bundle.glob("*.whl"):
        earlier.unlink()
    options = [f"--platform={platform}_x86_64" for platform in _PLATFORMS]
    options += ["--no-deps", "--only-binary=:all:", f"--dest={bundle}"]
    for python in pythons:
        if not _pip("download", *options, f"--python-version={python}", *BUNDLED, *more):
            sys.exit(f"pip could not download the wheels for Python {python}. See its message.")
    sizes = [wheel.stat().st_size for wheel in bundle.glob("*.whl")]
    print(f"{bundle} holds {len(sizes)} wheels, {sum(sizes) / 1e6:.1f} MB.")


def _python() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _pip(*arguments: object) -> bool:
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    return subprocess.run([*command, *map(str, arguments)]).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("install").add_argument("--all", action="store_true")
    bundle = commands.add_parser("bundle")
    bundle.add_argument("folder", type=Path)
    bundle.add_argument("--pythons", nargs="+", required=True)
    bundle.add_argument("--more", nargs="*", default=[])
    arguments = parser.parse_args()
    if arguments.command == "bundle":
        gather(arguments.folder, arguments.pythons, arguments.more)
    elif arguments.all:
        sys.exit(install([*ALWAYS, *SOMETIMES, *ON_DEMAND.values()]) or 0)
    elif problem := install(ALWAYS):
        sys.exit(problem)
    elif problem := install(SOMETIMES):
        print(f"Some settings and commands will not work. {problem}", file=sys.stderr)


if __name__ == "__main__":
    main()
