"""FlashAttention in plain torch, served to transformers as a kernel from the hub. It runs on any device.

Like the real kernel it takes only fp16 and bf16, and makes upstream flatten each batch into one row.
"""

import sys
from itertools import pairwise

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from transformers.integrations import hub_kernels

NAME = "kernels-community/flash-attn2"
DTYPES = {torch.float16, torch.bfloat16}  # add fp32 to compare with a reference exactly


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    """Inputs and result are [rows, tokens, heads, width]."""
    if q.dtype not in DTYPES:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    by_head = [each.transpose(1, 2) for each in (q, k, v)]
    options = {"dropout_p": dropout_p, "scale": softmax_scale, "is_causal": causal, "enable_gqa": True}
    return F.scaled_dot_product_attention(*by_head, **options).transpose(1, 2)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False
):
    """Inputs and result are [tokens, heads, width], with the texts one after another."""
    texts = [[each[None, start:stop] for each in (q, k, v)] for start, stop in pairwise(cu_seqlens_q.tolist())]
    return torch.cat([flash_attn_func(*text, dropout_p, softmax_scale, causal)[0] for text in texts])


def flash_attn_with_kvcache(*_, **__):
    raise NotImplementedError("Embedding models keep no cache.")


def install():
    """Serve this module in place of the hub's kernel. As with the real one, only loading a model registers it."""
    from_hub = hub_kernels.get_kernel
    if from_hub.__module__ != __name__:

        def get_kernel(name, *args, **kwargs):
            return sys.modules[__name__] if name == NAME else from_hub(name, *args, **kwargs)

        hub_kernels.get_kernel = get_kernel


def load(folder, kind="bert", **model_kwargs):
    """As `models.load`, with FlashAttention."""
    install()
    model_kwargs["attn_implementation"] = NAME
    return SentenceTransformer(str(folder / kind), device="cpu", local_files_only=True, model_kwargs=model_kwargs)
