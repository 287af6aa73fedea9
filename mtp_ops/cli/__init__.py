"""The ``mtp-ops`` command."""

import click

from mtp_ops.cli.train import train


@click.group(commands=[train])
def main() -> None:
    """Speculative decoding in plain PyTorch."""
