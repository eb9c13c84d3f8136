"""python -m ovd.torch: runs an unchanged script or module with ovd on."""

import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import NoReturn

from ovd.torch._startup import start_now

_USAGE = """\
usage: python -m ovd.torch [--stats] SCRIPT [ARG...]
       python -m ovd.torch [--stats] -m MODULE [ARG...]
"""
_HELP = """
Runs the script or module as Python would, with ovd on as under ovd-run.

  --stats  print ovd.torch.stats() to stderr at exit
"""


def _refuse(message: str) -> NoReturn:
    sys.stderr.write(f"ovd.torch: {message}\n{_USAGE}")
    sys.exit(2)


def _check(words: list[str]) -> None:
    if words[:1] in (["-h"], ["--help"]):
        print(_USAGE + _HELP, end="")
        sys.exit(0)
    if words in ([], ["-m"]):
        _refuse("expected a script, or -m and a module")
    if words[0] == "-m":
        return
    if words[0].startswith("-"):
        _refuse(f"unknown option '{words[0]}'")
    if not os.access(words[0], os.R_OK):
        _refuse(f"cannot read the script '{words[0]}'")


def _search_first(folder: str) -> None:
    """Puts `folder` first in sys.path, in place of the current folder that -m adds without -P."""
    sys.path[: 0 if sys.flags.safe_path else 1] = [folder]


def _run(words: list[str]) -> None:
    # runpy's public functions put the old __main__ back when the code returns, and the script's
    # threads and exit handlers could then no longer pickle its classes.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if words[0] == "-m":
        sys.argv = ["-m", *words[2:]]
        run_as_main(words[1])
        return

    sys.argv = words
    path = os.path.join(os.getcwd(), words[0])
    if pkgutil.get_importer(path):
        _search_first(path)
        run_as_main("__main__", alter_argv=False)
        return

    if not sys.flags.safe_path:
        _search_first(os.path.dirname(os.path.realpath(path)))
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec"), vars(main))


def _main(words: list[str]) -> None:
    print_stats = words[:1] == ["--stats"]
    words = words[print_stats:]
    _check(words)
    start_now(print_stats)
    try:
        _run(words)
    except SystemExit:
        raise
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        # Python chooses the exit status, or dies of SIGINT, and must not print the error again.
        sys.excepthook = lambda *_: None
        raise


if __name__ == "__main__":
    _main(sys.argv[1:])
