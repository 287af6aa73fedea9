"""The compiled extension, and whether it can run on a GPU."""

import torch

try:
    # A top-level module, so that a checkout in the working directory does not hide it.
    import _mtp_ops_cuda as extension
except ImportError as error:
    extension = None
    _IMPORT_FAILURE = str(error)

_OLDEST_CAPABILITY = (8, 0)
_NO_CODE_FOR_THE_GPU = ("cudaErrorNoKernelImageForDevice", "cudaErrorInvalidDeviceFunction")
_OLD_DRIVER = (
    "cudaErrorInsufficientDriver",
    "cudaErrorUnsupportedPtxVersion",
    "cudaErrorCallRequiresNewerDriver",
)
# Or pip would install the wheel that it built last time.
_REINSTALL = "reinstall with pip's --force-reinstall --no-deps --no-cache-dir"


def cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def why_not_loaded() -> str:
    return (
        f"the CUDA kernels of mtp-ops did not load ({_IMPORT_FAILURE}). They are built only if "
        f"nvcc is found during installation: put nvcc on PATH and {_REINSTALL}"
    )


def obstacle(ordinal: int) -> str | None:
    """The cause and the remedy, if the kernels cannot run on this GPU."""
    major, minor = capability = torch.cuda.get_device_capability(ordinal)
    if torch.version.hip or capability < _OLDEST_CAPABILITY:
        return (
            f"the kernels of mtp-ops need an NVIDIA GPU of compute capability 8.0 (an A100's) or "
            f"later, which the {torch.cuda.get_device_name(ordinal)} is not"
        )
    if extension is None:
        return why_not_loaded()
    with torch.cuda.device(ordinal):
        failure = extension.load_error(ordinal)
    if failure in _NO_CODE_FOR_THE_GPU:
        wanted = "90a" if capability == (9, 0) else f"{major}{minor}"
        return (
            f"the kernels of mtp-ops were built for {extension.architectures}, and this GPU has "
            f"compute capability {major}.{minor}: set MTP_OPS_CUDA_ARCHITECTURES={wanted} and "
            f"{_REINSTALL}"
        )
    if failure in _OLD_DRIVER:
        driver = cuda_version(extension.driver_version())
        return (
            f"the kernels of mtp-ops were built with CUDA "
            f"{cuda_version(extension.runtime_version())}, and the driver supports only {driver}: "
            f"update the driver, or put an nvcc no newer than {driver} on PATH and {_REINSTALL}"
        )
    return failure and f"the kernels of mtp-ops did not load on this GPU ({failure})"
