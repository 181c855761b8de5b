"""The Mamba of `transformers` on hotloop's selective scan, with the same logits, gradients and generated tokens.

It needs torch and transformers. The model is small and has random weights; a pretrained one works alike.
"""

import time

import torch
import torch.nn.functional as F
from transformers import MambaConfig, MambaForCausalLM
from transformers.models.mamba import modeling_mamba

from hotloop.interop.torch import selective_scan


def scan_on_hotloop(
    x, dt, a, b, c, D=None, z=None, delta_bias=None, delta_softplus=False, return_last_state=False, **_
):
    """Stands in for `mamba_selective_scan`, whose sequences have time as their last axis. `.mT` copies nothing."""
    delta = dt.mT if delta_bias is None else dt.mT + delta_bias
    y, h = selective_scan(x.mT, F.softplus(delta) if delta_softplus else delta, a, b.mT, c.mT, D)
    y = y.mT if z is None else y.mT * F.silu(z)
    return (y, h) if return_last_state else y


torch.manual_seed(0)
model = MambaForCausalLM(MambaConfig(vocab_size=100, hidden_size=64, num_hidden_layers=2, initializer_range=0.3))
tokens = torch.randint(100, (2, 100))


def run(title):
    """The logits, the gradients of the loss, and a continuation."""
    times = []
    for _ in range(2):  # the first call compiles
        start = time.perf_counter()
        output = model(tokens, labels=tokens, use_cache=False)
        gradients = torch.autograd.grad(output.loss, list(model.parameters()))
        times.append(time.perf_counter() - start)
    print(f"{title}: {min(times) * 1e3:.1f} ms for the loss and its gradients")
    continued = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=8, do_sample=False)
    return output.logits, torch.cat([gradient.flatten() for gradient in gradients]), continued


before = run("PyTorch")
modeling_mamba.mamba_selective_scan = scan_on_hotloop
after = run("hotloop")
for name, ours, theirs in zip(("logits", "gradients"), after, before, strict=False):
    print(f"{name} differ by at most {(ours - theirs).abs().max() / theirs.abs().max():.1e} of the largest")
print("the same tokens:", torch.equal(after[2], before[2]))
