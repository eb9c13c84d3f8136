"""Reading a daemon's metrics, from ovctl or over HTTP."""

import http.client
import re


def samples(text):
    """{'ovd_clients': 1.0, 'ovd_calls_total{op="rms_norm",route="leased"}': 0.0, ...}"""
    pairs = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {name: float(value) for name, value in pairs}


def metrics(daemon):
    return samples(daemon.ovctl("metrics").stdout)


def http_port(daemon):
    """Of a daemon that was given port 0."""
    return int(re.findall(r"http://127\.0\.0\.1:(\d+)/", daemon.log())[-1])


def fetch(daemon, path, method="GET"):
    """The status and the body."""
    connection = http.client.HTTPConnection("127.0.0.1", http_port(daemon), timeout=30)
    try:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()
