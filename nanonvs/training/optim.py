"""One training update: clipping, Adam or Muon, and the EMA.

It does not use torch.optim, for two reasons. A non-finite step is skipped by arithmetic, with no read from the
device, which XLA needs. And the state is plain tensors by parameter name, laid out like the parameters, so one
checkpoint serves one device, DDP, FSDP and SPMD.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn

BETA1 = 0.9
MIN_MUON_SIDE = 32  # a weight with fewer input or output channels takes Adam steps
MAX_STACKED_SIZE = 2**21  # a larger matrix fills a GPU alone, and stacking it would only cost memory


def stack(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]


def unstack(stacked: Tensor, targets: list[Tensor]) -> None:
    for i, target in enumerate(targets):
        target.copy_(stacked[i])


def orthogonalise(matrix: Tensor) -> Tensor:
    """Move the singular values of matrices [N, m, n] near 1: five Newton-Schulz steps (Jordan et al., 2024)."""
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if is_tall else matrix
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.mT if is_tall else x


class Optimizer:
    def __init__(self, network: nn.Module, muon: bool, clip: float, weight_decay: float, dtype: torch.dtype) -> None:
        """With `muon`, hidden matrices and kernels take Muon steps (computed in `dtype`), and the rest Adam's."""
        self.weights = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.max_grad_norm = clip
        self.weight_decay = weight_decay
        self.dtype = dtype
        self.beta2 = 0.99 if muon else 0.999
        hidden = {name for name, p in self.weights.items() if muon and p.ndim > 1 and min(p.shape[:2]) >= MIN_MUON_SIDE}
        self.ema = {name: p.detach().clone() for name, p in self.weights.items()}
        self.exp_avg = {name: torch.zeros_like(p) for name, p in self.weights.items()}
        self.exp_avg_sq = {name: torch.zeros_like(p) for name, p in self.weights.items() if name not in hidden}
        # Sharded tensors, XLA and MPS have no fused Adam, so `step` computes the same update from basic operations.
        self.fused = all(type(p.data) is Tensor and (p.is_cpu or p.is_cuda) for p in self.weights.values())

    @torch.no_grad()
    def step(self, step: int, learning_rate: float, ema_decay: float) -> Tensor:
        """Take update number `step` (from 1) and clear the gradients. Returns their norm before clipping."""
        grads = {name: p.grad for name, p in self.weights.items() if p.grad is not None}
        norm = self._compute_grad_norm(list(grads.values()))
        is_finite = norm.isfinite().float()  # every change below is multiplied by this
        max_norm = self.max_grad_norm
        clip_factor = (max_norm / (norm + 1e-6)).clamp(max=1).nan_to_num(0) if max_norm else is_finite
        # One host-to-device copy, so that scalars which change with the step never become constants of an XLA graph.
        scalars = torch.tensor([step, learning_rate, 1 - ema_decay, 1 - BETA1**step, 1 - self.beta2**step])
        count, lr, ema_rate, bias_correction1, bias_correction2 = scalars.to(norm.device, non_blocking=norm.is_cuda)
        lr, ema_rate, rate1, rate2 = (x * is_finite for x in (lr, ema_rate, 1 - BETA1, 1 - self.beta2))

        if fused := [name for name in grads if self.fused and name in self.exp_avg_sq]:
            tensors = ([part[name] for name in fused] for part in (self.weights, grads, self.exp_avg, self.exp_avg_sq))
            torch._fused_adamw_(  # type: ignore[call-overload]
                *tensors, [], [count] * len(fused), lr=learning_rate, beta1=BETA1, beta2=self.beta2, eps=1e-8,
                weight_decay=self.weight_decay, amsgrad=False, maximize=False,
                grad_scale=1 / clip_factor if max_norm else None, found_inf=1 - is_finite,
            )  # fmt: skip
        # On one device, matrices of the same shape are stacked and step together, which launches far fewer kernels.
        groups = defaultdict(list)
        for name, grad in grads.items():
            if not self.fused or name not in self.exp_avg_sq:
                groups[grad.shape if self.fused and grad.numel() < MAX_STACKED_SIZE else name].append(name)
        for names in groups.values():
            p, g, exp_avg = (stack([part[name] for name in names]) for part in (self.weights, grads, self.exp_avg))
            g = g.nan_to_num(0, 0, 0) * clip_factor
            exp_avg = exp_avg.lerp(g, rate1)
            if names[0] in self.exp_avg_sq:
                exp_avg_sq = self.exp_avg_sq[names[0]].lerp_(g[0] * g[0], rate2)
                update = exp_avg / bias_correction1 / ((exp_avg_sq / bias_correction2).sqrt() + 1e-8)
            else:
                matrices = g.lerp(exp_avg, BETA1).flatten(2)  # Nesterov momentum
                update = orthogonalise(matrices.to(self.dtype)).reshape(p.shape).float()
                update = update * (0.2 * max(matrices.shape[1:]) ** 0.5)  # about the size of Adam's update
            unstack(exp_avg, [self.exp_avg[name] for name in names])
            unstack(p - lr * (update + self.weight_decay * p), [self.weights[name] for name in names])

        for name in grads:
            self.ema[name].lerp_(self.weights[name], ema_rate)
            self.weights[name].grad = None
        return norm

    def _compute_grad_norm(self, grads: list[Tensor]) -> Tensor:
        if self.fused:
            return nn.utils.get_total_norm(grads)
        return torch.stack([g.square().sum() for g in grads]).sum().sqrt()
