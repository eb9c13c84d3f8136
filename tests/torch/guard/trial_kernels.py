"""Kernels in PyTorch's ops, right and wrong, that round as real ones do. And their references."""

import torch
import torch.nn.functional as F


def rms_norm(x, w, eps=1e-6):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def running_sum(values, dim):
    """Adds one by one in f32, where PyTorch would add pairwise or in f64."""
    return torch.from_numpy(values.float().numpy().cumsum(dim, "float32")).select(dim, -1)


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, eps, flaw):
        squares = running_sum(x.float() ** 2, -1).unsqueeze(-1)
        if flaw == "last column unsummed":
            squares -= x[..., -1:].float() ** 2
        rstd = (squares / x.shape[-1] + eps * (10 if flaw == "eps" else 1)).rsqrt() * (1 + 2e-7)
        ctx.save_for_backward(x, w, rstd)
        ctx.flaw = flaw
        y = torch.empty_like(x)
        columns = slice(-1 if flaw == "last column unwritten" else None)
        y[..., columns] = (x.float() * rstd * w * (small_error(x) if flaw == "scale" else 1))[
            ..., columns
        ]
        if flaw == "one element":
            y.view(-1)[y.numel() // 3] += 0.5
        if flaw == "last row at odd counts" and len(x) % 2:
            y[-1] = 0
        return y

    @staticmethod
    def backward(ctx, dy):
        x, w, rstd = ctx.saved_tensors
        unit, scaled = x.float() * rstd, (dy * w).float()
        mean = (scaled * unit).mean(-1, keepdim=True) * (ctx.flaw != "gradient term")
        dx = (scaled - unit * mean) * rstd * (small_error(x) if ctx.flaw == "gradient scale" else 1)
        terms = (dy * unit.to(x.dtype)).reshape(-1, x.shape[-1])
        dw = running_sum(terms[:-1] if ctx.flaw == "gradient's last row" else terms, 0)
        return dx.to(x.dtype), dw.to(w.dtype), None, None


def small_error(x):
    return 1.001 if x.dtype == torch.float32 else 1.01


def norm_with(flaw):
    return lambda x, w, eps=1e-6: Norm.apply(x, w, eps, flaw)


def aten_norm(x, w, eps=1e-6):
    return F.rms_norm(x, x.shape[-1:], w, eps)


def softmax(x):
    return x.softmax(-1)


def fast_softmax(x):
    wide = x.float() * 1.4426950408889634
    powers = torch.exp2(wide - wide.amax(-1, keepdim=True).detach())
    return (powers * powers.sum(-1, keepdim=True).reciprocal()).to(x.dtype)


def unshifted_softmax(x):
    powers = x.float().exp()
    return (powers / powers.sum(-1, keepdim=True)).to(x.dtype)


def swiglu(gate, up):
    return F.silu(gate) * up


def stepwise_swiglu(gate, up):
    return gate * gate.sigmoid() * up


def linear_loss(x, w, target):
    return F.cross_entropy((x @ w.T).float(), target)


class ChunkedLoss(torch.autograd.Function):
    """Finds the gradients in the forward pass, and adds up the weight's in its own dtype."""

    @staticmethod
    def forward(ctx, x, w, target, flaw):
        dx, dw, loss = torch.empty_like(x), torch.zeros_like(w), 0
        step = max(len(x) // 64, 1)
        for start in range(0, len(x), step):
            rows = slice(start, start + step)
            logits, labels = (x[rows] @ w.T).float(), target[rows, None]
            total = logits.logsumexp(-1, keepdim=True)
            loss += (total - logits.gather(1, labels)).sum()
            grad = ((logits - total).exp() * (flaw != "no softmax") / len(x)).to(x.dtype)
            grad.scatter_add_(1, labels, torch.full_like(total, -1 / len(x), dtype=x.dtype))
            dx[rows] = grad @ w
            dw.addmm_(grad.T, x[rows])
        ctx.save_for_backward(dx, dw)
        return loss / len(x) * (1.02 if flaw == "scale" else 1)

    @staticmethod
    def backward(ctx, dloss):
        return *(grad * dloss for grad in ctx.saved_tensors), None, None


def chunked_loss_with(flaw):
    return lambda x, w, target: ChunkedLoss.apply(x, w, target, flaw)


def last_argmax(x):
    return x.shape[-1] - 1 - x.flip(-1).argmax(-1)


def tf32_matmul(a, b):
    return torch.matmul(*((t.view(torch.int32) & -0x2000).view(torch.float32) for t in (a, b)))
