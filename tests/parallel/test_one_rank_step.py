"""The benchmark of one rank's step reaches into the decoder, so it is tried on the CPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import releases

PROGRAM = Path(__file__).parents[2] / "benchmarks" / "one_rank_step.py"
SIZES = {
    "num_hidden_layers": 6, "num_attention_heads": 8, "num_key_value_heads": 8,
    "moe_intermediate_size": 64, "n_routed_experts": 16,
}  # fmt: skip


@pytest.mark.slow
def test_the_collectives_of_a_few_layers_are_extended_to_all(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(releases.CONFIGS["deepseek_v3"] | SIZES))
    options = f"--model {tmp_path} --device cpu --eager --layers 3 --batches 16 --prompt 8".split()
    subprocess.run([sys.executable, PROGRAM, *options, "--json", tmp_path / "rows"], check=True)
    rows = json.loads((tmp_path / "rows").read_text())["rows"]
    tensor, data = (
        row["collectives, with the bytes given to them"]
        for row in rows
        if row["layers"] == "6, extended"
    )
    # The MTP layer runs for each of three drafts, and the first layer has no experts.
    assert f"{2 * (6 + 3)} all_reduce" in tensor and f"{5 + 3} reduce_scatter" in data
