"""Kernels that are wrong only by chance or in company are caught nearly every time."""

import collections
import itertools

import pytest

from harness.rms_norm import RmsNorm

pytestmark = pytest.mark.gpu

# A class for each run, since one that passed by luck would have no second trial.
RUNS = list(itertools.product((200, 500, 1000, 2000, 4000), ("same", None), (True, False)))


@pytest.mark.parametrize(("faulty", "detail"), [("no_barrier", ""), ("whole_gpu", "beside")])
def test_denied_in_19_runs_of_20(start_daemon, capsys, faulty, detail):
    client, outcomes = start_daemon(faulty=faulty).connect(), []
    for m, weight, rstd in RUNS:
        call = RmsNorm(client, (m, 1024), weight=weight, rstd=rstd)
        outcomes.append(client.call(run=call.message(wait=True)))
        # Three would deny the variant, and with it every later run.
        client.remove_denials()

    caught = [o for o in outcomes if o.reason == "nondeterministic" and detail in o.detail]
    reasons = collections.Counter(outcome.reason or "served" for outcome in outcomes)
    with capsys.disabled():
        print(f"\n{faulty}: caught in {len(caught)} runs of {len(RUNS)}: {dict(reasons)}")
    assert client.counters()["trials"] == len(RUNS)
    assert len(caught) >= 19, [outcome.detail for outcome in outcomes]
