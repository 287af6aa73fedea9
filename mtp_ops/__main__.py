"""``python -m mtp_ops`` is ``mtp-ops doctor``, which then needs no script on the path."""

from mtp_ops.cli.doctor import doctor

if __name__ == "__main__":
    doctor()
