"""What tests/install.sh runs in each new environment. It needs nothing but the installation."""

import argparse
import importlib.util
import subprocess
import sys
from importlib import resources
from pathlib import Path

import torch


def compile_a_head(kernels):
    def head(hidden, weight):
        return (torch.nn.functional.rms_norm(hidden, [64]) @ weight.T).argmax(-1)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    arguments = torch.randn(4, 64, device=device), torch.randn(300, 64, device=device)
    compiled = torch.compile(head, backend="mtp")  # found by its entry point, with no import
    assert torch.equal(compiled(*arguments), head(*arguments))
    import compile_passes

    fuses = kernels or device == "cpu"
    assert compile_passes.explain(compiled, *arguments).fusions["lm_head_argmax"] == fuses


def generate():
    from transformers import LlamaConfig, LlamaForCausalLM

    from mtp_ops import SpeculativeConfig, SpeculativeDecoder

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes)).eval()
    decoder = SpeculativeDecoder(model, SpeculativeConfig(max_draft_len=0), compile=False)
    expected = model.generate(torch.tensor([[5, 6]]), max_new_tokens=4)[:, 2:]
    assert decoder.generate([[5, 6]], 4).tokens == expected.tolist()


def check_the_remedy():
    assert not importlib.util.find_spec("transformers")
    try:
        from mtp_ops import SpeculativeDecoder  # noqa: F401
    except ImportError as error:
        assert "pip install" in str(error)
    else:
        raise AssertionError("the decoder was imported without transformers")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", action="store_true")
    parser.add_argument("--transformers", action="store_true")
    expected = parser.parse_args()

    torch.manual_seed(0)
    compile_a_head(expected.kernels)
    generate() if expected.transformers else check_the_remedy()
    report = subprocess.check_output([sys.executable, "-m", "mtp_ops"], text=True)
    print(report)
    assert ("built with CUDA" if expected.kernels else "put nvcc on PATH") in report
    command = Path(sys.executable).with_name("mtp-ops")
    assert "--tokens" in subprocess.check_output([command, "train", "--help"], text=True)
    assert subprocess.check_output([command, "doctor"], text=True) == report
    for package in ("mtp_ops", "compile_passes"):
        marker = resources.files(package) / "py.typed"
        assert marker.is_file() and str(marker).startswith(sys.prefix)
