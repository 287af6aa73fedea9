"""Trains an MTP head with ``mtp-ops train``, for about so many minutes.

The minutes become a budget in tokens, by the model's size and the usual speed of the device. So a
busy machine takes longer, and gives the same head.
"""

import argparse
import math

import torch

from mtp_ops.cli.train import train
from mtp_ops.hf.checkpoints.folder import Folder
from mtp_ops.training.settings import DEFAULT_MODEL

# This is the tokens of a minute, times the model's layers, times the square of its width.
WORK_A_MINUTE = {"cpu": 2e11, "gpu": 5e13}
MOST_TOKENS_A_MINUTE = {"cpu": 1e5, "gpu": 3e5}  # A small model's time is all overhead.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--output", required=True, help="a new or empty folder")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--prompts", help="a UTF-8 file with a prompt on each line")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if not 0 < arguments.minutes < math.inf:
        parser.error(f"--minutes must be positive, got {arguments.minutes}")
    try:
        config = Folder(arguments.model, {}).config
    except (OSError, ValueError) as error:
        parser.error(str(error))
    kind = "cpu" if arguments.device == "cpu" else "gpu"
    speed = WORK_A_MINUTE[kind] / (config.num_hidden_layers * config.hidden_size**2)
    tokens = math.ceil(arguments.minutes * min(speed, MOST_TOKENS_A_MINUTE[kind]))
    options = ["--model", arguments.model, "--output", arguments.output, "--tokens", str(tokens)]
    options += ["--data", arguments.prompts] if arguments.prompts else []
    try:
        train([*options, "--device", arguments.device, "--resume"])
    except SystemExit as end:  # click also exits when it has succeeded.
        if end.code:
            raise


if __name__ == "__main__":
    main()
