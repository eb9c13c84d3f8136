"""A client that goes, at any point, takes its buffers and requests with it and nothing else."""

from harness import both_backends, stays_true, wait_until
from harness.rms_norm import Bystander, RmsNorm
from harness.wire import encode, memfd, verdict


def assert_all_released(client, clients, buffers):
    def released():
        status = client.status()
        return (status.clients, status.buffers) == (clients, buffers)

    wait_until(released, "clients and buffers to be released")


@both_backends
def test_no_descriptors_or_mappings_pile_up(daemon, client):
    def held():
        with open(f"/proc/{daemon.child('ovd-executor').pid}/maps") as maps:
            return daemon.descriptor_count(), maps.read().count("memfd:test")

    with Bystander(daemon):
        descriptors, mappings = held()
        for i in range(30):
            with daemon.connect() as leaver, memfd(4096) as fd:
                leaver.call(add_buffer={"kind": "BUFFER_DEVICE", "size": 4096})
                call = RmsNorm(leaver, (64, 64))
                call.run()
                for _ in range(i % 5):
                    call.send()
                leaver.send(add_buffer={"kind": "BUFFER_DEVICE", "size": 4096})
                leaver.send_bytes(encode(id=99, add_buffer={"kind": "BUFFER_MEMFD"})[:-1], [fd])
        assert_all_released(client, clients=2, buffers=4)
        wait_until(lambda: held()[0] <= descriptors and held()[1] <= mappings, "all to be closed")
    assert client.counters()["executor_starts"] == 1


def test_no_descriptors_pile_up_over_failures(start_daemon):
    daemon = start_daemon(faulty="fault")
    client = daemon.connect()
    call = RmsNorm(client, (3, 64), magic=True)
    counts = []
    for _ in range(10):
        client.call(remove_denials={"ids": [call.run(wait=True).denial]})
        counts.append(daemon.descriptor_count())
    wait_until(lambda: daemon.descriptor_count() <= counts[0], "descriptors to be closed")


def test_client_goes_while_its_kernel_spins(start_daemon):
    daemon = start_daemon(faulty="spin", launch_timeout="1s")
    client = daemon.connect()
    with Bystander(daemon):
        leaver = daemon.connect()
        queued = RmsNorm(leaver, (64, 64))
        RmsNorm(leaver, (3, 64)).start_spinning()
        queued.send()
        leaver.socket.close()
        wait_until(client.denials, "the watchdog")
        assert_all_released(client, clients=2, buffers=4)
    stays_true(queued.y.untouched, "the queued request was dropped")


def test_client_goes_while_it_waits_for_a_shared_compile(daemon, client):
    stayer = RmsNorm(client, (4, 64))
    with daemon.connect() as leaver:
        RmsNorm(leaver, (4, 64)).send(wait=True)
        request = stayer.send(wait=True)
    assert verdict(stayer.finish(request)) == (daemon.shipped, "")
    assert_all_released(client, clients=1, buffers=4)


def test_buffers_released_mid_request_last_until_it_ends(start_daemon):
    client = start_daemon(faulty="spin", launch_timeout="1s").connect()
    call = RmsNorm(client, (3, 64))
    request = call.start_spinning()
    for buffer in client.buffers:
        client.call(release_buffer={"id": buffer.id})
    assert verdict(call.finish(request)) == ("reference", "launch_timeout")
    assert_all_released(client, clients=1, buffers=0)
