"""The package's build backend: maturin's, after building the plugin for ONNX Runtime.

maturin builds one library for a wheel. The plugin has to be a second one, because the native module
needs Python's symbols, and so a program in C++ or C# could not load it.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import maturin

build_sdist = maturin.build_sdist
get_requires_for_build_editable = maturin.get_requires_for_build_editable
get_requires_for_build_sdist = maturin.get_requires_for_build_sdist
get_requires_for_build_wheel = maturin.get_requires_for_build_wheel
prepare_metadata_for_build_editable = maturin.prepare_metadata_for_build_editable
prepare_metadata_for_build_wheel = maturin.prepare_metadata_for_build_wheel

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def add_plugin() -> None:
    """Builds it into the package's folder, from where pyproject.toml's `include` takes it."""
    # With the native module's crate beside it, the kernels are compiled once for both.
    command = ["cargo", "build", "--release", "--package=fewmul-ort", "--package=fewmul-py"]
    report = subprocess.check_output(
        [*command, "--message-format=json-render-diagnostics"],
        env=os.environ | {"PYO3_PYTHON": sys.executable},
    )
    artifacts = (own for own in map(json.loads, report.splitlines()) if "filenames" in own)
    (plugin,) = (own for own in artifacts if own["target"]["name"] == "fewmul_ort")
    shutil.copy(plugin["filenames"][0], "python/fewmul")


def build_wheel(
    wheel_directory: str,
    config_settings: Mapping[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    add_plugin()
    return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))


def build_editable(
    wheel_directory: str,
    config_settings: Mapping[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    add_plugin()
    return str(maturin.build_editable(wheel_directory, config_settings, metadata_directory))
