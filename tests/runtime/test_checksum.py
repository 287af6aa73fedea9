import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mtp_ops.runtime import bindings
from mtp_ops.runtime import checksum as module
from mtp_ops.runtime.checksum import checksum

pytestmark = pytest.mark.kernels

DTYPES = [*oracle.DTYPES, torch.float64, torch.uint8, torch.int64, torch.float8_e4m3fn]


def random_bytes(count):
    return torch.randint(256, (count,), dtype=torch.uint8)


def wrapped(number):
    return (number + 2**63) % 2**64 - 2**63


def exact_sum(data):
    """The sum in Python's integers, a word at a time."""

    def factor(index):
        mixed = index + 1
        for mixer in module._MIXERS:
            mixed = wrapped(mixed * mixer)
            mixed ^= mixed >> 32
        return mixed | 1

    total = 0
    for index, at in enumerate(range(0, len(data), 8)):
        word = int.from_bytes(data[at : at + 8].ljust(8, b"\0"), "little", signed=True)
        total += (word + (word >> 29)) * factor(index % 512) * factor(512 + index // 512)
    return wrapped(total)


@pytest.mark.parametrize("offset", [0, 1, 8, 16])
def test_the_sums_at_each_size_and_alignment(device, monkeypatch, offset):
    monkeypatch.setattr(module, "_CPU_CHUNK_ROWS", 3)
    sizes = [1, 7, 8, 17, 4095, 4096, 4097, 8 * 4096, 32 * 4096, 41 * 4096 + 5]
    data = random_bytes(offset + max(sizes))
    sums = module.queue_sums([data.to(device)[offset : offset + size] for size in sizes])
    assert sums.tolist() == [exact_sum(data[offset:][:size].numpy().tobytes()) for size in sizes]


@given(
    shapes=st.lists(st.sampled_from([(), (0, 3), (5,), (1, 1), (70, 130), (40, 3, 512)])),
    dtype=st.sampled_from(DTYPES),
    layout=oracle.layouts,
)
def test_devices_and_strides_do_not_matter(device, monkeypatch, shapes, dtype, layout):
    monkeypatch.setattr(module, "_CPU_CHUNK_ROWS", 2)
    tensors = [(torch.rand(shape) * 100).to(dtype) for shape in shapes]
    moved = [oracle.lay_out(each.to(device), layout) if each.dim() else each for each in tensors]
    assert checksum(moved) == checksum(each for each in tensors if each.numel())


def test_expanded_and_stepped_tensors(device):
    row = torch.randn(3000, device=device)
    views = [row.expand(5, -1), row[::2], row[::3000], row[:7, None].expand(-1, 9)]
    assert checksum(views) == checksum(torch.tensor(each.tolist()) for each in views)


@pytest.mark.parametrize("dtype", [*oracle.DTYPES, torch.float64])
def test_each_kind_of_write_shows(device, dtype):
    weight = torch.randn(64, 2048).to(dtype)
    nudged, last, two_columns, two_rows = (weight.clone() for _ in range(4))
    nudged.view(torch.uint8)[3, 5] ^= 1
    last.view(torch.uint8)[-1, -1] ^= 128
    two_columns[:, [3, 7]] *= -1  # Their signs are the top bits of 64-bit words.
    two_rows[[0, 1]] = weight[[1, 0]]
    others = [weight, nudged, last, two_columns, two_rows, -weight, weight * 2, weight * 0]
    others += [weight.flip(0), weight.flip(1), weight.roll(4, 1), weight.T, weight[:32] * 0]
    others += [weight[[0, 1, 1, 0]], weight[[1, 0, 0, 1]]]
    assert len({checksum([each.to(device)]) for each in others}) == len(others)


def test_swapped_tensors_and_writes_through_data_show(device):
    first, second = (torch.nn.Parameter(torch.randn(9, 8, device=device)) for _ in range(2))
    with torch.enable_grad():
        before = checksum([first, second])
    assert checksum([second, first]) != before == checksum([first, second])
    second.data[4, 4] += 1
    assert checksum([first, second]) != before


def test_more_tensors_than_one_launch_takes(device):
    tensors = [random_bytes(2 * 300 * (index % 7) ** 3).view(-1, 2) for index in range(520)]
    moved = [each.to(device) for each in tensors]
    moved[1::5] = [each.T.contiguous().T for each in moved[1::5]]
    assert checksum(moved) == checksum(tensors)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_cpu_makes_no_large_copy(transposed):
    weight = torch.zeros(4096, 2049)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        checksum([weight.T if transposed else weight])
    assert max(event.self_cpu_memory_usage for event in profile.events()) < weight.nbytes / 4


@pytest.mark.cuda
def test_a_gpu_without_the_kernels_agrees(monkeypatch):
    weights = [torch.randn(3001, 3001, device="cuda"), torch.randn(5, 3, device="cuda").T]
    expected = checksum(weights)
    monkeypatch.setattr(bindings, "why_unusable", lambda ordinal: "they were not built")
    monkeypatch.setattr(bindings, "extension", None)
    assert checksum(weights) == expected


@pytest.mark.cuda
def test_many_tensors_take_one_launch():
    weights = [torch.randn(64, 1024, device="cuda") for _ in range(200)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        checksum(weights)
    assert sum("checksum_kernel" in event.name for event in profile.events()) == 1


@pytest.mark.cuda
def test_offsets_past_32_bits():
    weight = torch.zeros(2**32 + 2**16 + 3, dtype=torch.uint8, device="cuda")
    weight[-(2**17) :] = random_bytes(2**17)
    assert module._kernel([weight]) == module._reference([weight]) != 0
