"""Overrides as an author has them: the starter for rms_norm, with edits."""

import json

SHAPE = ("m=4", "n=64")


def edit(path, *replacements):
    """Each replacement is the old text, which must be there, and the new."""
    text = path.read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new, 1)
    path.write_text(text)


def starter(ovctl, *replacements, backend="cuda", name="mine"):
    """Makes the folder, and edits its kernel."""
    ovctl("override", "new", name, "rms_norm", "--backend", backend)
    (kernel,) = ovctl.cwd.glob(f"{name}/kernel.*")
    edit(kernel, *replacements)
    return kernel.parent


def compile_only(ovctl, folder, *keys):
    """The report of one shape, for sm_90 and with no GPU."""
    report = ovctl.json("override", "check", folder, "--arch", "sm_90", *SHAPE, *keys, status=None)
    (shape,) = report["shapes"]
    assert report["ok"] == (shape["result"] == "compiled")
    return shape


def allow_slower(ovctl):
    """The options that let a check pass on a busy machine."""
    policy = {"version": 1, "defaults": {"allow_slower": True}}
    (ovctl.cwd / "slow.yaml").write_text(json.dumps(policy))
    return "--policy", "slow.yaml"
