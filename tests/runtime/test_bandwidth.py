import torch

from mtp_ops.runtime import bandwidth


def test_the_fastest_reader_sets_the_rate_within_the_free_memory(device, monkeypatch):
    now = [0.0]

    def taking(seconds):
        return lambda data: now.append(now[-1] + seconds)

    monkeypatch.setattr(bandwidth, "time_when_idle", lambda _: now[-1])
    monkeypatch.setattr(bandwidth, "available_bytes", lambda _: 2 << 20)
    rate = bandwidth.bytes_per_second(torch.device(device), lambda _: map(taking, (4, 2, 8)))
    assert rate == (1 << 20) / 2
