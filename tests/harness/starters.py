"""Overrides that tests make from the starters of `ovctl override new`."""

OPS = ("rms_norm", "rms_norm_backward", "grouped_gemm", "prenorm_gemm")


def add_starter(daemon, name, op):
    """Installs the op's starter in a daemon that has not started. Gives its folder."""
    daemon.ovctl("override", "new", name, op, "--backend", daemon.backend)
    daemon.overrides.append(daemon.folder / name)
    return daemon.overrides[-1]
