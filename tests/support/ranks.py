"""Runs a test's function in real processes, which talk over loopback."""

import contextlib
import datetime
import multiprocessing
import multiprocessing.forkserver
import os
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import codegen
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

# CPU ranks are forked from rank_server.py, which sees no GPU.
_STARTS = {"cpu": "forkserver", "cuda": "spawn"}
_HUNG_AFTER_SECONDS = 900


def on_gpu(*values):
    return pytest.param(*values, "cuda", marks=pytest.mark.cuda)


def run(count, function, *args, device="cpu", backend="gloo", seconds=600):
    """Calls `function(mesh, *args)` on each rank. `seconds` is the group's time-out."""
    if device == "cpu":
        _start_server()
    with tempfile.TemporaryDirectory() as folder:
        setup = (count, Path(folder), device, backend, seconds, codegen.is_skipped())
        context = multiprocessing.get_context(_STARTS[device])
        ranks = [
            context.Process(target=_main, args=(rank, *setup, function, args))
            for rank in range(count)
        ]
        deadline = time.monotonic() + _HUNG_AFTER_SECONDS
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(max(deadline - time.monotonic(), 0))
            codes = [process.exitcode for process in ranks]
        finally:
            for process in filter(lambda each: each.is_alive(), ranks):
                process.kill()
        errors = sorted(Path(folder).glob("error*"), key=lambda path: path.stat().st_mtime)
        assert codes == [0] * count, "\n".join([str(codes), *map(Path.read_text, errors)])


def _start_server():
    """It does not take this process's `sys.path` until after it has preloaded its modules."""
    multiprocessing.set_forkserver_preload(["rank_server"])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        multiprocessing.forkserver.ensure_running()


def _main(rank, count, folder, device, backend, seconds, skip_codegen, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch._inductor.config.compile_threads = 1
    warnings.filterwarnings(
        "error", "A piece of the graph will run|A pass will run|A head is not screened"
    )
    warnings.filterwarnings("ignore", "Draft acceptance is near zero")
    try:
        if device == "cuda":
            torch.cuda.set_device(0)
        store = dist.FileStore(str(folder / "store"), count)
        dist.init_process_group(backend, store=store, rank=rank, world_size=count)
        group = dist.new_group(timeout=datetime.timedelta(seconds=seconds))
        with torch.no_grad(), codegen.skipped() if skip_codegen else contextlib.nullcontext():
            function(DeviceMesh.from_group(group, device), *args)
    except BaseException:
        (folder / f"error{rank}").write_text(f"Rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    with contextlib.suppress(RuntimeError):  # some tests end a rank early
        dist.barrier()
    os._exit(0)


def traffic(function, *args):
    """The result, and the name and bytes sent of each collective that gloo's profile shows."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        result = function(*args)
    sizes = {"long int": 8, "float": 4, "c10::BFloat16": 2, "unsigned char": 1}
    events = profile.profiler.kineto_results.events()
    return result, [
        (
            event.name().removeprefix("gloo:"),
            torch.Size(event.shapes()[0]).numel() * sizes[event.dtypes()[0]],
        )
        for event in sorted(events, key=lambda event: event.start_ns())
        if event.name().startswith("gloo:")
    ]


def hard_logits(vocabulary, dtype=torch.float32, device="cpu"):
    """Ties within and across shards, rows below any padding, NaN, infinities and both zeros."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(-4, 0, (16, vocabulary), generator=generator).float()
    last, middle = vocabulary - 1, vocabulary // 2
    rows[1], rows[2], rows[3] = -torch.inf, -1, -9
    rows[3, last] = -8
    rows[4, [middle, last]] = torch.nan
    rows[5, 0], rows[5, last] = torch.inf, -torch.nan
    rows[6, [middle, last]] = torch.inf
    rows[7, 0], rows[7, last] = -0.0, 0.0
    rows[8, 0], rows[8, last] = 0.0, -0.0
    rows[12:] = torch.randn(4, vocabulary, generator=generator)
    return rows.to(device, dtype)
