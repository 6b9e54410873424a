"""The cost of Performer attention beside softmax attention: forward and backward through a BERT, on one text.

python benchmarks/attention.py
"""

import argparse
import sys
import time
from functools import partial

from common import in_turns, measure, peak_memory, report


def one_pass(kind: str, tokens: int) -> None:
    """Without dropout, so that softmax attention gets torch's fused kernel."""
    import torch
    import transformers
    from sentence_transformers.accelerated.performer import PerformerTransformer, random_features

    shape = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2}
    network = transformers.BertModel(
        transformers.BertConfig(vocab_size=4000, max_position_embeddings=4096, **shape)
    ).eval()
    if kind == "performer":
        PerformerTransformer.alter(network, {"features": 64})
        for layer in network.encoder.layer:
            layer.attention.self.random_features.copy_(random_features(64, 32, seed=0))
    ids = torch.randint(4000, (1, tokens))
    before = peak_memory()
    times = []
    for _ in range(8):
        began = time.perf_counter()
        network(ids).last_hidden_state.square().mean().backward()
        times.append(time.perf_counter() - began)
    report(ms=1000 * min(times), MB=peak_memory() - before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    for tokens in (512, 4096):
        runs = {
            f"{kind}, {tokens} tokens": partial(measure, __file__, [kind, tokens]) for kind in ("softmax", "performer")
        }
        softmax, performer = in_turns(runs, rounds).values()
        print(f"Performer is {softmax['ms'] / performer['ms']:.2f} times as fast")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        one_pass(sys.argv[2], int(sys.argv[3]))
    else:
        main()
