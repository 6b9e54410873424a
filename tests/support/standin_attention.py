"""The stand-in's versions of CUDA's variable-length attention kernels, in plain torch on the CPU."""

from itertools import pairwise

import torch

NOTHING = torch.zeros(0)


def _texts(query, key, value, offsets, p, causal, seed, scale, left=None, right=None):
    """Yield each text's rows, its inputs as [heads, tokens, width], its weights, and dropout's factors."""
    draws = torch.Generator().manual_seed(int(seed))
    group = query.shape[1] // key.shape[1]
    inputs = query, key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    for start, stop in pairwise(offsets.tolist()):
        q, k, v = (each[start:stop].transpose(0, 1).float() for each in inputs)
        ahead = torch.arange(stop - start) - torch.arange(stop - start)[:, None]
        hidden = (ahead > 0) & causal
        hidden |= (ahead < -left) if left not in (None, -1) else False
        hidden |= (ahead > right) if right not in (None, -1) else False
        weights = (scale * q @ k.mT).masked_fill(hidden, -torch.inf).softmax(-1)
        yield slice(start, stop), q, k, v, weights, (torch.rand(weights.shape, generator=draws) >= p) / (1 - p)


def _forward(query, key, value, offsets, longest, p, causal, seed, scale, *window):
    assert offsets.dtype == torch.int32 and offsets.diff().max() <= longest and offsets[-1] == len(query)
    assert query.dtype == key.dtype == value.dtype
    texts = _texts(query, key, value, offsets, p, causal, seed, scale or query.shape[-1] ** -0.5, *window)
    return torch.cat([(weights * kept @ v).transpose(0, 1) for *_, v, weights, kept in texts]).to(query.dtype)


def _backward(gradient, query, key, value, offsets, p, causal, seed, scale, *window):
    scale = scale or query.shape[-1] ** -0.5
    parts = []
    for rows, q, k, v, weights, kept in _texts(query, key, value, offsets, p, causal, seed, scale, *window):
        given = gradient[rows].transpose(0, 1).float()
        to_weights = given @ v.mT * kept
        to_scores = scale * weights * (to_weights - (to_weights * weights).sum(-1, keepdim=True))
        parts.append((to_scores @ k, to_scores.mT @ q, (weights * kept).mT @ given))
    whole = (torch.cat(each, 1).transpose(0, 1) for each in zip(*parts))
    return tuple(
        each.unflatten(1, (like.shape[1], -1)).sum(2).to(like.dtype) for each, like in zip(whole, (query, key, value))
    )


def _window(options):
    return options.get("scale"), options.get("window_size_left"), options.get("window_size_right")


def flash_forward(query, key, value, offsets, _, longest, __, p, causal, debug, **options):
    if query.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    seed = torch.randint(1 << 62, (1,)) if p else torch.zeros(1, dtype=torch.int64)
    output = _forward(query, key, value, offsets, longest, p, causal, seed, *_window(options))
    return output, torch.zeros(query.shape[1], len(query)), seed, NOTHING.clone(), NOTHING.clone()


def flash_backward(gradient, query, key, value, out, sums, offsets, _, __, ___, p, causal, seed, unused, **options):
    return _backward(gradient, query, key, value, offsets, p, causal, seed, *_window(options))


def efficient_forward(query, key, value, bias, offsets, _, longest, __, p, causal, learns=False, scale=None):
    output = _forward(query[0], key[0], value[0], offsets, longest, p, bool(causal), 0, scale)
    return output[None], torch.zeros(int(learns)), NOTHING.clone(), NOTHING.clone(), longest, longest


def efficient_backward(gradient, query, key, value, bias, out, offsets, *more, scale=None, **_):
    *_, sums, p, _, _, causal, _ = more
    assert len(sums), "the forward pass was told that no backward pass follows"
    gradients = _backward(gradient[0], query[0], key[0], value[0], offsets, p, bool(causal), 0, scale)
    return (*(each[None] for each in gradients), None)


def register(library, as_kernel):
    library.impl("_flash_attention_forward", as_kernel(flash_forward), "PrivateUse1")
    library.impl("_flash_attention_backward", as_kernel(flash_backward), "PrivateUse1")
    library.impl("_efficient_attention_forward", as_kernel(efficient_forward), "PrivateUse1")
    library.impl("_efficient_attention_backward", as_kernel(efficient_backward), "PrivateUse1")
