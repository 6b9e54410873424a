"""Embed Parquet files with Ray Data, into files with the `id` and `embedding` columns that `st-accelerated` writes.

python examples/encode_with_ray.py corpus/ vectors/
"""

import argparse
import math

import ray
from sentence_transformers.accelerated import Embedder


def share_gpus(gpus: int, actors: int) -> float:
    """Return each actor's share of a GPU, at most 1. Ray hides every GPU from an actor that asks for none."""
    if gpus == 0:
        return 0
    actors_per_gpu = math.ceil(actors / gpus)
    return 1 / actors_per_gpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", help="Parquet files with the columns id and text")
    parser.add_argument("output")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--actors", type=int, help="default: one for each GPU of the cluster, or else 2")
    parser.add_argument("--gpus", type=float, help="for each actor; default: its share of the cluster's, at most 1")
    args = parser.parse_args()

    ray.init(ignore_reinit_error=True)
    gpus = int(ray.cluster_resources().get("GPU", 0))
    default_actors = gpus if gpus else 2
    actors = args.actors or default_actors
    ray.data.read_parquet(args.corpus).map_batches(
        Embedder,
        fn_constructor_args=(args.model,),
        fn_constructor_kwargs={"text_columns": ["text"], "keep_columns": ["id"]},
        batch_format="pyarrow",  # with NumPy batches, Ray would write its own tensor type in place of a list
        batch_size=2048,
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_gpus=share_gpus(gpus, actors) if args.gpus is None else args.gpus,
    ).write_parquet(args.output)


if __name__ == "__main__":
    main()
