"""As from a release that the adapter does not know."""


def cross_entropy(x, target, temperature=2.0):
    return -(x / temperature).log_softmax(-1).gather(-1, target[:, None]).mean()
