"""Three nodes go through an incident, and the operator does nothing but edit one policy file."""

import hashlib
import json
import time

import pytest

from harness import FAULTY, wait_until
from harness.leases import Holder
from harness.metrics import metrics
from harness.overrides import flat_copy
from harness.rms_norm import RmsNorm
from harness.wire import verdict

pytestmark = pytest.mark.warm_cache


class Node:
    """A daemon with a device of its own, and a job."""

    def __init__(self, daemon):
        self.daemon = daemon.start()
        self.holder = Holder(daemon.connect())
        self.device = self.holder.client.status().devices[0].name

    def call(self, **options):
        return RmsNorm(self.holder.client, (100, 64), **options)

    def runs(self, **options):
        """RmsNorm checks each answer."""
        return verdict(self.call(**options).run())


class Fleet:
    def __init__(self, make_daemon, folder, backend):
        self.policy, self.new = folder / "policy.yaml", f"live_wrong.{backend}"
        self.kernel = flat_copy(FAULTY / self.new, folder / "new") / "kernel.c"
        self.old, self.nodes = f"rms_norm.{backend}", []
        self.edit(use=self.old)
        for number in range(3):
            daemon = make_daemon(args=["--devices", str(number)] if backend == "host" else [])
            daemon.policy, daemon.overrides = self.policy, [self.kernel.parent]
            self.nodes.append(Node(daemon))

    def edit(self, rules=(), deny=(), lift=(), **defaults):
        """Saves the file, and waits until no node lags."""
        defaults |= {"first_call": "wait", "allow_slower": True}
        policy = {"version": 1, "defaults": defaults, "rules": rules, "deny": deny, "lift": lift}
        draft = self.policy.with_suffix(".new")
        draft.write_text(json.dumps(policy, indent=1))
        digest = hashlib.sha256(draft.read_bytes()).hexdigest()
        draft.replace(self.policy)
        wait_until(
            lambda: all(node.holder.client.status().policy.hash == digest for node in self.nodes),
            "every node to have the policy",
        )

    def runs(self, **options):
        return [node.runs(**options) for node in self.nodes]

    def denials(self):
        return [sorted(item.reason for item in n.holder.client.denials()) for n in self.nodes]


@pytest.fixture
def fleet(make_daemon, tmp_path, backend):
    return Fleet(make_daemon, tmp_path, backend)


def test_canary_ban_fix_and_lift(fleet):
    canary, old, new = fleet.nodes[0], fleet.old, fleet.new
    both = [new, old]
    assert fleet.runs() == [(old, "")] * 3

    # The canary gets the new kernel, under audit. It looks sound, so the others lease it.
    rule = {"name": "canary", "match": {"device": canary.device}, "use": both, "audit": "100%"}
    fleet.edit(rules=[rule], use=old)
    assert fleet.runs() == [(new, ""), (old, ""), (old, "")]
    fleet.edit(rules=[rule], use=both, run="leased")
    leases = [(node, node.holder.ask(node.call())) for node in fleet.nodes[1:]]
    assert {(lease.route, lease.outcome.served_by) for _, lease in leases} == {("leased", new)}

    # Only the canary's audit sees that it is wrong on some data.
    assert canary.runs(magic=True) == ("reference", "wrong_result")
    assert fleet.denials() == [["wrong_result"], [], []]
    learned = f'ovd_denials_in_force{{override="{new}",reason="wrong_result",source="state"}}'
    assert metrics(canary.daemon)[learned] == 1

    # One edit bans it everywhere: from leases, and through a crash.
    ban = {"override": new, "note": "wrong on large values"}
    fleet.edit(rules=[rule], deny=[ban], use=both, run="leased")
    for node, lease in leases:
        assert node.holder.generation != lease.generation
        assert not node.holder.check(node.call(), lease).allowed
    fleet.nodes[2].daemon.kill()
    fleet.nodes[2] = Node(fleet.nodes[2].daemon)
    assert fleet.runs(magic=True) == [(old, "operator")] * 3

    # The ban goes by name, so it holds for the fixed kernel too, until the canary is let off.
    fleet.kernel.write_text(fleet.kernel.read_text().replace("squares / 2", "squares"))
    others = {"device": [node.device for node in fleet.nodes[1:]]}
    fleet.edit(rules=[rule], deny=[ban | {"match": others}], use=both, run="leased")
    assert fleet.runs(magic=True) == [(new, ""), (old, "operator"), (old, "operator")]

    lift = {"override": new, "before": time.strftime("%FT%TZ", time.gmtime(time.time() + 1))}
    fleet.edit(lift=[lift], use=both, run="leased")
    assert fleet.runs(magic=True) == [(new, "")] * 3
    assert fleet.denials() == [[], [], []]
    kinds = [event["kind"] for event in canary.daemon.ovctl.json("events")]
    assert (kinds.count("denial"), kinds.count("denial_removed")) == (3, 3)
