"""From a shape's first call to its override serving, and the variant cache."""

import pytest

from harness import both_backends, wait_until, within
from harness.rms_norm import RmsNorm
from harness.wire import verdict


@both_backends
def test_reference_answers_until_the_override_is_compiled(daemon, client):
    call = RmsNorm(client, (64, 4096), "bf16")
    # Otherwise a quick compile can be over before the executor has started.
    assert verdict(call.run(reference=True)) == ("reference", "policy")
    assert verdict(call.run()) == ("reference", "pending")

    wait_until(lambda: client.explain().candidates[0].state == "ready", "the background compile")
    outcome = call.run()
    assert verdict(outcome) == (daemon.shipped, "")
    assert outcome.device == client.welcome.devices[0].name
    assert outcome.kernel_us > 0

    expected = {"requests": 3, "overridden": 1, "fallbacks": 1, "compiles": 1, "errors": 0}
    assert expected.items() <= client.counters().items()


def test_first_call_wait_is_served_by_the_override(start_daemon):
    daemon = start_daemon(first_call="wait")
    assert verdict(RmsNorm(daemon.connect(), (4, 64)).run()) == (daemon.shipped, "")


def test_callers_of_one_shape_share_a_compile(daemon, client):
    calls = [RmsNorm(daemon.connect(), (4, 64)) for _ in range(8)]
    for call, request in [(call, call.send(wait=True)) for call in calls]:
        assert verdict(call.finish(request)) == (daemon.shipped, "")
    assert client.counters()["compiles"] == 1


@both_backends
def test_token_sweep_compiles_a_handful(daemon, client):
    call = RmsNorm(client, (4096, 128), "bf16", rstd=False)
    call.y.clear()
    for m in range(1, 4097):
        call.x.sizes = call.y.sizes = (m, 128)
        assert client.call(run=call.message(wait=True)).served_by == daemon.shipped
    call.check()
    assert client.counters()["compiles"] <= 5


def test_declined_shape_is_unsupported_and_compiles_nothing(client):
    outcome = RmsNorm(client, (4, 64), views={"x": {"strides": (128, 2)}}).run(wait=True)
    assert verdict(outcome) == ("reference", "unsupported")
    assert outcome.detail
    assert {"compiles": 0, "fallbacks": 0}.items() <= client.counters().items()


def test_next_candidate_serves_what_the_first_declines(start_daemon):
    daemon = start_daemon(faulty="spin", use=["spin.host", "rms_norm.host"], first_call="wait")
    client = daemon.connect()
    assert verdict(RmsNorm(client, (4, 64), "f32").run()) == ("spin.host", "")
    assert verdict(RmsNorm(client, (4, 64), "f16").run()) == ("rms_norm.host", "")


def test_ready_candidate_serves_while_an_earlier_one_compiles(start_daemon):
    daemon = start_daemon(faulty="unroll", use=["rms_norm.host"])
    call = RmsNorm(daemon.connect(), (2, 32768))
    call.run(wait=True)
    daemon.change(use=["unroll.host", "rms_norm.host"])
    assert verdict(call.run()) == ("rms_norm.host", "pending")


@pytest.mark.serial
def test_waiting_gives_way_to_the_deadline(start_daemon):
    client = start_daemon(faulty="unroll").connect()
    RmsNorm(client, (2, 64)).run(wait=True)
    with within(3):
        outcome = RmsNorm(client, (2, 32768)).run(wait=True, timeout=2)
    assert verdict(outcome) == ("reference", "pending")


def test_explain_changes_nothing(daemon, client):
    wait_until(lambda: client.explain().candidates[0].state == "new", "the planner")
    assert [candidate.name for candidate in client.explain().candidates] == [
        daemon.shipped,
        "reference",
    ]
    assert not any(client.counters()[name] for name in ("requests", "compiles", "executor_starts"))


@both_backends
def test_cache_survives_a_restart(daemon):
    RmsNorm(daemon.connect(), (4, 64)).run(wait=True)
    client = daemon.restart().connect()
    assert verdict(RmsNorm(client, (4, 64)).run(wait=True)) == (daemon.shipped, "")
    assert client.counters()["compiles"] == 0
    assert client.counters()["cache_hits"] > 0


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda data: data[:-100], lambda _: b""], ids=["bit", "cut", "empty"]
)
def test_damaged_cache_entry_is_rebuilt(daemon, damage):
    RmsNorm(daemon.connect(), (4, 64)).run(wait=True)
    daemon.stop()
    for entry in (daemon.state / "cache").iterdir():
        entry.write_bytes(damage(entry.read_bytes()))

    for compiles in (1, 0):
        client = daemon.start().connect()
        assert verdict(RmsNorm(client, (4, 64)).run(wait=True)) == (daemon.shipped, "")
        assert client.counters()["compiles"] == compiles
        assert not client.denials()
        daemon.stop()
