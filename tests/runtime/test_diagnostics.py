"""`python -m mtp_ops`, and what is said when the kernels cannot run."""

import contextlib
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch

from mtp_ops.runtime import availability, bindings


@pytest.fixture
def diagnose(monkeypatch, capsys):
    def run():
        monkeypatch.setattr(sys, "argv", ["mtp_ops"])
        with pytest.raises(SystemExit, match="0"):
            runpy.run_module("mtp_ops", run_name="__main__")
        return capsys.readouterr().out

    yield run
    bindings.describe_device.cache_clear()


def imitate(monkeypatch, capability, built_for, failure, ptx=80):
    major, minor = capability
    gpu = SimpleNamespace(name="Card", major=major, minor=minor, multi_processor_count=8)
    gpu.shared_memory_per_block_optin = 2**16
    extension = built_for and SimpleNamespace(
        architectures=built_for,
        load_error=lambda ordinal: failure,
        ptx_version=lambda ordinal: ptx,
        runtime_version=lambda: 13000,
        driver_version=lambda: 12080,
    )
    for module in (availability, bindings):
        monkeypatch.setattr(module, "extension", extension)
    monkeypatch.setattr(availability, "_IMPORT_FAILURE", "no such module", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda ordinal: gpu)
    bindings.describe_device.cache_clear()


@pytest.mark.parametrize(
    ("capability", "built_for", "failure", "verdict"),
    [
        ((9, 0), "80-real 90a-real", None, "All kernels will run"),
        ((9, 0), "90", None, "screens. For those, build with MTP_OPS_CUDA_ARCHITECTURES=90a"),
        ((8, 6), "80-real", None, "will run, with torch's matmul"),
        ((7, 5), "80-real", None, "need an NVIDIA GPU of compute capability 8.0"),
        ((9, 0), None, None, "put nvcc on PATH and reinstall"),
        ((8, 9), "90a-real", "cudaErrorNoKernelImageForDevice", "ARCHITECTURES=89 and reinstall"),
        ((9, 0), "90a", "cudaErrorInsufficientDriver", "13.0, and the driver supports only 12.8"),
        ((9, 0), "90a", "cudaErrorUnknown", "did not load on this GPU (cudaErrorUnknown)"),
    ],
)
def test_each_machine_gets_its_verdict(
    monkeypatch, diagnose, capability, built_for, failure, verdict
):
    imitate(monkeypatch, capability, built_for, failure)
    assert verdict in diagnose().splitlines()[-1]


@pytest.mark.usefixtures("diagnose")
@pytest.mark.parametrize(
    ("capability", "built_for", "ptx", "overlaps"),
    [
        ((12, 0), "80 100-real", 80, False),
        ((12, 0), "80-real 100", 100, True),
        ((12, 0), "120", 120, True),
        ((9, 0), "80", 80, False),
        ((9, 0), "80-real 90a-real", 90, True),
    ],
)
def test_launches_overlap_only_if_the_loaded_code_waits(
    monkeypatch, capability, built_for, ptx, overlaps
):
    imitate(monkeypatch, capability, built_for, None, ptx)
    assert bindings.describe_device(0, False).overlaps_launches == overlaps
    assert not bindings.describe_device(0, True).overlaps_launches


def test_this_machine(diagnose):
    report = diagnose()
    assert torch.__version__ in report and 'backend="mtp"  registered' in report
    assert (availability.extension.architectures if availability.extension else "nvcc") in report
    assert ("torch finds none" in report) != torch.cuda.is_available()


def test_a_real_build_without_a_driver():
    if availability.extension is None or availability.extension.driver_version():
        pytest.skip("needs the kernels, on a machine without a driver")
    assert availability.extension.load_error(0) in availability._OLD_DRIVER


@pytest.mark.cuda
def test_the_kernels_run_here(diagnose):
    assert "kernels will run" in diagnose()
    device = bindings.describe_device(0, False)
    assert device.overlaps_launches or not device.hopper
