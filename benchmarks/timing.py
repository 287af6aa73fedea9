"""Timing that the benchmarks share: CUDA graph replays, host time and the read floor."""

import fcntl
import functools
import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from ctypes import CDLL, c_bool, c_char_p, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mtp_ops.runtime import bandwidth, bindings

Call = Callable[[], object]

# Past its limit on recompiles, Dynamo would quietly run a contender eagerly.
torch._dynamo.config.fail_on_recompile_limit_hit = True

TURNS = "MTP_OPS_BENCHMARK_TURNS"
_ROOT = Path(__file__).resolve().parents[1]
_L2_MULTIPLE = 4
_FLOOR_BLOCK_BYTES = 32768


def positive(text: str) -> int:
    """An argparse type."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


@functools.cache
def wait_for_turn() -> None:
    """Lets benchmarks compile side by side, and then time one at a time. Call it once warm.

    With ``TURNS`` set to ``FOLDER:COUNT``, it waits until so many processes have come here, and
    then for the folder's lock, which the process keeps. Whoever starts them marks one that fails.
    """
    if turns := os.environ.get(TURNS):
        folder, count = turns.rsplit(":", 1)
        Path(folder, f"{os.getpid()}.ready").touch()
        while len(list(Path(folder).glob("*.ready"))) < int(count):
            time.sleep(0.2)
        fcntl.flock(os.open(Path(folder, "lock"), os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX)


def copies_past_l2(size_bytes: int) -> int:
    """How many copies of some data to rotate through so that each is read from memory."""
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    return -(-_L2_MULTIPLE * l2_bytes // size_bytes)


@functools.cache
def _filler() -> Tensor:
    return torch.zeros(copies_past_l2(4), device="cuda")


def _flush_l2() -> None:
    _filler().sum()  # a read, so that no write-back is left for the next kernel


def capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph


def graph_microseconds(
    contenders: Mapping[str, Sequence[Call]],
    rounds: int = 7,
    replays: int = 3,
    flushed: bool = False,
) -> dict[str, float]:
    """The median time of one call, over replays of a graph that holds all of a contender's calls.

    Contenders take turns in shuffled order, because the clock that one gets depends on the power
    that the one before it drew. With ``flushed``, L2 is emptied before each replay, for inputs too
    small to push each other out.
    """
    graphs = {name: capture(calls) for name, calls in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    order = random.Random(0)
    for name in [name for _ in range(rounds) for name in order.sample(list(graphs), len(graphs))]:
        graph = graphs[name]
        spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(replays)]
        graph.replay()  # untimed: lets the host run ahead of the device
        for start, end in spans:
            if flushed:
                _flush_l2()
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        samples[name] += [
            start.elapsed_time(end) * 1000 / len(contenders[name]) for start, end in spans
        ]
    return {name: statistics.median(times) for name, times in samples.items()}


def bound(function: Callable[..., object], calls: Sequence[Sequence[Any]]) -> list[Call]:
    return [functools.partial(function, *call) for call in calls]


def each_microseconds(
    contenders: Mapping[str, Callable[..., object]], calls: Sequence[Sequence[Any]]
) -> dict[str, float]:
    """:func:`graph_microseconds`, where every contender gets the same arguments in turn."""
    return graph_microseconds({name: bound(each, calls) for name, each in contenders.items()})


def host_microseconds(contenders: Mapping[str, Call], rounds: int = 15) -> dict[str, float]:
    """The median time until a call returns, in bursts too short to fill the launch queue."""
    burst = 50
    for call in [*contenders.values()] * 3:
        call()
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, call) in itertools.product(range(rounds), contenders.items()):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(burst):
            call()
        samples[name].append((time.perf_counter() - start) * 1e6 / burst)
    return {name: statistics.median(times) for name, times in samples.items()}


@functools.cache
def _floor_kernel(capability: tuple[int, int]) -> Callable[..., bytes | None]:
    """Compiles csrc/floor on first use, since the package does not ship it."""
    source = _ROOT / "csrc/floor/read_floor.cu"
    architecture = "sm_{}{}".format(*capability)
    library = _ROOT / f"build/floor/{architecture}-{zlib.crc32(source.read_bytes()):08x}.so"
    if not library.exists():
        in_toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc")
        nvcc = os.environ.get("CUDACXX") or shutil.which("nvcc") or shutil.which(in_toolkit)
        if not nvcc:
            raise SystemExit("The read floor needs nvcc on PATH, in CUDACXX or under CUDA_HOME.")
        library.parent.mkdir(parents=True, exist_ok=True)
        # The rename lets several ranks compile at once.
        unfinished = library.with_suffix(f".{os.getpid()}.so")
        options = ["-O3", f"-arch={architecture}", "-shared", "-Xcompiler", "-fPIC"]
        subprocess.run([nvcc, *options, source, "-o", unfinished], check=True)
        unfinished.replace(library)
    kernel = CDLL(str(library)).read_floor
    kernel.argtypes = [c_int, c_void_p, c_void_p, c_int64, c_int, c_bool, c_void_p]
    kernel.restype = c_char_p
    return kernel


def _read(tensor: Tensor, blocks: int, evict_first: bool, sink: Tensor) -> None:
    device = tensor.get_device()
    kernel = _floor_kernel(torch.cuda.get_device_capability(device))
    stream = torch.cuda.current_stream(device).cuda_stream
    if error := kernel(
        device, stream, tensor.data_ptr(), tensor.nbytes, blocks, evict_first, sink.data_ptr()
    ):
        raise RuntimeError(f"The read floor did not launch: {error.decode()}")


def fastest_read(copies: Sequence[Tensor], flushed: bool = False) -> Callable[[Tensor], None]:
    """A kernel that only reads a tensor like these, in the best of several launch shapes."""
    sink = torch.zeros(1, dtype=torch.int32, device="cuda")
    multiprocessors = torch.cuda.get_device_properties().multi_processor_count
    most_blocks = -(-copies[0].nbytes // _FLOOR_BLOCK_BYTES)
    grids = {min(multiprocessors * factor, most_blocks) for factor in (2, 4, 16)} | {most_blocks}
    readers = {
        f"{blocks} {evict}": functools.partial(_read, blocks=blocks, evict_first=evict, sink=sink)
        for blocks in grids
        for evict in (False, True)
    }
    times = graph_microseconds(
        {
            name: [functools.partial(read, copy) for copy in copies]
            for name, read in readers.items()
        },
        rounds=2,
        flushed=flushed,
    )
    return readers[min(times, key=times.__getitem__)]


@functools.cache
def bytes_per_microsecond() -> float:
    """The rate of the read floor's kernel, which the package's own readers may not reach."""
    device = torch.device("cuda", torch.cuda.current_device())
    return bandwidth.bytes_per_second(device, lambda data: [fastest_read([data])]) / 1e6


class Results:
    """Rows of figures, printed as a table and saved after each one."""

    def __init__(self, path: Path | None, *, needs_gpu: bool = True) -> None:
        if needs_gpu and not torch.cuda.is_available():
            raise SystemExit("This benchmark needs a GPU.")
        if needs_gpu and (reason := bindings.why_unusable(torch.cuda.current_device())):
            raise SystemExit(f"This benchmark cannot run, because {reason}.")
        self._path = path
        self._columns: list[str] = []
        self._document: dict[str, Any] = {
            "gpu": torch.cuda.get_device_name() if needs_gpu else "CPU",
            "torch": torch.__version__,
            "rows": [],
        }
        print(f"{self._document['gpu']}, torch {torch.__version__}; times in microseconds")

    def add(self, row: dict[str, str | int | float]) -> None:
        if list(row) != self._columns:
            self._columns = list(row)
            print(f"\n| {' | '.join(row)} |\n|{'---|' * len(row)}")
        cells = (
            f"{cell:.{1 if cell >= 10 else 3}f}" if isinstance(cell, float) else str(cell)
            for cell in row.values()
        )
        print(f"| {' | '.join(cells)} |", flush=True)
        self._document["rows"].append(row)
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(self._document, indent=1))
