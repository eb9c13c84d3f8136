"""
Times a function of PyTorch tensors by replaying a CUDA graph of its calls. A result has each
contender's time under "us", or a word for why it has none.
"""

import statistics
import time

import torch

GIB = 1 << 30
REPLAYS, MAX_CALLS, GRAPH_US = 9, 16, 15000
REST_S = 0.03


def sets_for(moved_bytes):
    """How many sets of inputs outgrow L2."""
    return min(MAX_CALLS, GIB // moved_bytes + 1)


def microseconds(work):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


class Graph:
    def __init__(self, function, sets):
        calls = max(1, min(MAX_CALLS, int(GRAPH_US / microseconds(lambda: function(*sets[0])))))
        # The function may own tensors that the graph reads.
        self.function, self.graph = function, torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            # Keeping the outputs gives each call memory of its own to write.
            self.outputs = [function(*sets[i % len(sets)]) for i in range(calls)]

    def time(self):
        """Of one call."""
        # The GPU is still busy when the timed replay is queued, so no launch time counts.
        torch.cuda._sleep(200_000)
        return microseconds(self.graph.replay) / len(self.outputs)


def alternate(graphs):
    """Power limits move the clock, so the contenders take turns, each after a rest."""
    times = {who: [] for who, graph in graphs.items() if isinstance(graph, Graph)}
    for _ in range(REPLAYS):
        for who, own in times.items():
            time.sleep(REST_S)
            own.append(graphs[who].time())
    return graphs | {who: statistics.median(own) for who, own in times.items()}


def lead(result):
    """The best peer's time over ovd's."""
    peers = [us for who, us in result["us"].items() if who != "ovd" and isinstance(us, float)]
    return min(peers) / result["us"]["ovd"] if peers else float("nan")


def cells(result):
    return (f"{us:13.1f}" if isinstance(us, float) else f"{us:>13}" for us in result["us"].values())
