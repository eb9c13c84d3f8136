"""The processes that hold guards' trials, and what they leave in the daemon."""

import os

from harness import processes, wait_until


def living(name):
    """This process's descendants of that name. It adopts the reapers of all its jobs."""
    found = processes.descendants(os.getpid())
    return [process for process in found if process.name == name and process.state != "Z"]


def is_gone(pid):
    process = processes.find(pid)
    return process is None or process.state == "Z"


def await_pids(path):
    """The pids that a kernel has written to the file, in one line."""
    wait_until(lambda: path.exists() and path.read_text().endswith("\n"), "the kernel to run")
    return [int(word) for word in path.read_text().split()]


def denials_of(daemon, name):
    denials = daemon.connect().call(list_denials={"scripts": True}).denials
    return [denial for denial in denials if denial.override == name]
