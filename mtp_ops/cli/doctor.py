"""``mtp-ops doctor``."""

import os
import platform
from collections.abc import Iterator
from importlib import metadata

import click
import torch

from mtp_ops.runtime import availability, bindings


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _backend() -> str:
    if metadata.entry_points(group="torch_dynamo_backends", name="mtp"):
        return "registered"
    return "not registered: install this package with pip"


def _build() -> str:
    if (extension := availability.extension) is None:
        return f"none, because {availability.why_not_loaded()}"
    version = availability.cuda_version(extension.runtime_version())
    return f"built with CUDA {version} for {extension.architectures}"


def _verdict(ordinal: int) -> str:
    if obstacle := availability.obstacle(ordinal):
        return f"The kernels will not run, because {obstacle}."
    if bindings.describe_device(ordinal, portable=False).hopper:
        return "All kernels will run."
    verdict = "The kernels will run, with torch's matmul in place of the weight stream and screens."
    if torch.cuda.get_device_capability(ordinal) == (9, 0):
        verdict += " For those, build with MTP_OPS_CUDA_ARCHITECTURES=90a."
    return verdict


def _facts() -> Iterator[tuple[str, str]]:
    yield "mtp-ops", _version("mtp-ops")
    yield "Python", platform.python_version()
    yield "torch", f"{torch.__version__}, CUDA {torch.version.cuda or 'not built in'}"
    yield "transformers", _version("transformers")
    yield 'backend="mtp"', _backend()
    yield "Kernels", _build()
    if availability.extension and (driver := availability.extension.driver_version()):
        yield "Driver", f"supports CUDA {availability.cuda_version(driver)}"
    yield from sorted(item for item in os.environ.items() if item[0].startswith("MTP_OPS_"))
    if not torch.cuda.is_available():
        yield "GPU", "torch finds none, so the kernels will not run; the ops use plain PyTorch"
        return
    for ordinal in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(ordinal)
        yield f"GPU {ordinal}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}. {_verdict(ordinal)}"


@click.command()
def doctor() -> None:
    """Says what is installed, and whether the kernels will run."""
    for name, fact in _facts():
        click.echo(f"{name:<14} {fact}")
