"""One AdamW step on 16-bit parameters and their remainders. `precise.optim.AdamW` calls it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _codes
from ._batching import Dims, sample_by_sample
from ._check import Checker, holds
from ._op import Op
from ._pieces import pieces
from ._sharding import Placed, Shape


def decomposition(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    remainders: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    max_exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor],
    lr: Tensor,
    ids: Sequence[int],
    offsets: Sequence[int],
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    maximize: bool,
    seed: int,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """Each line rounds as the kernels' does, so that a run can move between them."""
    if not params:
        return
    device = params[0].device

    def wide(scalar: Tensor) -> Tensor:
        return scalar.detach().reshape(()).to("cpu" if device.type == "mps" else device).double()

    def rounded(scalar: Tensor) -> Tensor:
        return scalar.float().to(device)

    def store(target: Tensor, value: Tensor) -> None:
        keep = None if found_inf is None else found_inf.reshape(()) != 0
        target.copy_(value if keep is None else torch.where(keep, target, value))

    lr = wide(lr)
    scale = torch.ones_like(lr) if grad_scale is None else wide(grad_scale)
    unscale = rounded((-1 if maximize else 1) / scale)
    decay = rounded(1 - lr * weight_decay)
    counts = torch.stack([step.reshape(()) for step in steps]).long()
    keys = _codes.key_of(torch.full_like(counts, seed), counts, torch.tensor(ids, device=device))
    step_sizes = rounded(lr / (1 - _power(beta1, counts.to(lr.device))))
    corrections = rounded(1 / (1 - _power(beta2, counts.to(lr.device))).sqrt())

    for i, param in enumerate(params):
        tensors = [param, grads[i], remainders[i], exp_avgs[i], exp_avg_sqs[i]]
        tensors = [tensor.detach() for tensor in (*tensors, *max_exp_avg_sqs[i : i + 1])]
        position = offsets[i]
        for weight, grad, remainder, *moments in pieces(tensors):
            m, v, *top = (moment.float() for moment in moments)
            g = grad.float() * unscale
            m = m + (g - m) * (1 - beta1)
            v = v * beta2 + ((1 - beta2) * g) * g
            values = [m, v, torch.maximum(top[0], v)] if top else [m, v]
            w = _codes.join(weight, remainder) * decay
            w = w - step_sizes[i] * m / (_sqrt(values[-1]) * corrections[i] + eps)

            if moments[0].dtype == torch.bfloat16:
                noise = _codes.noise(keys[i], position, w.numel()).view(w.shape)
                # With the same noise as v, the maximum stays above it.
                halves = noise & 0xFFFF, noise >> 16, noise >> 16
                values = list(map(_codes.round_with, values, [torch.bfloat16] * 3, halves))
            results = *_codes.split(w, weight.dtype), *values
            for target, value in zip((weight, remainder, *moments), results, strict=True):
                store(target, value)
            position += w.numel()


def _power(base: float, exponents: Tensor) -> Tensor:
    """By squaring, which unlike pow has the same bits on every device."""
    power = torch.ones_like(exponents, dtype=torch.float64)
    for bit in range(25):  # A float32 count stops at 2^24.
        power = torch.where(exponents & (1 << bit) != 0, power * base, power)
        base *= base
    return power


def _sqrt(x: Tensor) -> Tensor:
    """Correctly rounded. On the CPU torch's float32 root, which may be MKL's, is not always."""
    return x.double().sqrt().float() if x.is_cpu else x.sqrt()


def _check(*args: Any, **kwargs: Any) -> None:
    call = OPS[0].named(args, kwargs)
    params, lr = call["params"], call["lr"]
    check = Checker("adamw_", *(("params", params[0]) if params else ("lr", lr)))
    moments = ["exp_avgs", "exp_avg_sqs", *(["max_exp_avg_sqs"] if call["max_exp_avg_sqs"] else [])]
    for name in ("grads", "remainders", *moments, "steps", "ids", "offsets"):
        if len(call[name]) != len(params):
            check.fail(
                f"{name} must have {len(params)} entries like params, but has {len(call[name])}"
            )
    (Checker("adamw_", "lr", lr) if lr.is_cpu else check).tensor("lr", lr)
    if not holds(lr.numel() == 1):
        check.fail(f"lr must have one element, but got shape {tuple(lr.shape)}")
    for name in ("grad_scale", "found_inf"):
        if call[name] is not None:
            check.scalar(name, call[name], torch.float32)
    for i, step in enumerate(call["steps"]):
        names = "params", "grads", "remainders", *moments
        _check_entry(check.at_entry(i), {name: call[name][i] for name in names})
        check.at_entry(i).scalar("steps", step, torch.float32)


def _check_entry(check: Checker, tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        check.shape(name, check.strided(name, tensor), tensors["params"].shape)
        strides = zip(tensor.shape, tensor.stride(), strict=True)
        if name != "grads" and any(stride == 0 and size > 1 for size, stride in strides):
            check.fail(
                f"{name} is written, so its elements must not share memory, but it is expanded"
            )
    check.narrow_dtype("params", tensors["params"].dtype)
    check.dtype("grads", tensors["grads"].dtype)
    moments = tensors["exp_avgs"].dtype
    if moments not in (torch.bfloat16, torch.float32):
        check.fail(f"exp_avgs must be bfloat16 or float32, but got {moments}")
    wanted = {"remainders": torch.int16, "exp_avg_sqs": moments, "max_exp_avg_sqs": moments}
    for name, dtype in wanted.items():
        if name in tensors and tensors[name].dtype != dtype:
            check.fail(f"{name} must be {dtype}, but got {tensors[name].dtype}")


def _batch(info: Any, dims: Dims, *args: Any) -> Any:
    for argument, list_dims in zip(OPS[0].arguments, dims, strict=False):
        if argument.name in OPS[0].mutated and None in (list_dims or ()):
            raise RuntimeError(
                f"precise::adamw_: {argument.name} is written in place, so under vmap each of its "
                "tensors must have the batch dimension"
            )
    return sample_by_sample(torch.ops.precise.adamw_, info.batch_size, dims, *args)


def _shard(dim: int | None, param: Shape, *_: Any) -> Placed:
    """Each rank numbers its elements from `offsets`, which it may choose for itself."""
    return [], [dim] * 6


OPS = [
    Op(
        "adamw_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] remainders, "
        "Tensor(c!)[] exp_avgs, Tensor(d!)[] exp_avg_sqs, Tensor(e!)[] max_exp_avg_sqs, "
        "Tensor[] steps, Tensor lr, int[] ids, int[] offsets, float beta1, float beta2, float eps, "
        "float weight_decay, bool maximize, int seed, Tensor? grad_scale=None, "
        "Tensor? found_inf=None) -> ()",
        decomposition=decomposition,
        check=_check,
        batching=_batch,
        sharding=_shard,
        random=True,
        composite=True,
    ),
]
