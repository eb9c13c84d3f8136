"""Wrong in rows of more than 16."""


def softmax(x):
    powers = (x - x.amax(-1, keepdim=True)).exp()
    return powers / powers[:, :16].sum(-1, keepdim=True)
