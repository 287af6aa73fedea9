"""The ``mtp-ops`` command."""

import click

from mtp_ops.cli.bench import bench
from mtp_ops.cli.doctor import doctor
from mtp_ops.cli.generate import generate
from mtp_ops.cli.serve import serve
from mtp_ops.cli.train import train


@click.group(commands=[bench, doctor, generate, serve, train])
def main() -> None:
    """Speculative decoding in plain PyTorch."""
