"""Embed a corpus file into an .npy file. Row i is record i; after an interruption, the same command resumes.

python examples/encode_corpus.py corpus.csv vectors.npy --column text
"""

import argparse
import sys
from collections.abc import Iterator

from sentence_transformers.accelerated.jobs.loading import default_prompt, describe_model, load_model
from sentence_transformers.accelerated.readers import read_texts


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", help="lines, CSV, TSV, JSON, JSON Lines or Parquet; gzipped or not")
    parser.add_argument("output", help="the .npy file to write")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--prompt", help="default: the model's prompt for documents; '' means none")
    parser.add_argument("--trust-remote-code", action="store_true", help="let the model run its own code")
    parser.add_argument("--column", default="text")
    parser.add_argument("--format", choices=["lines", "csv", "tsv", "jsonl", "json", "parquet"], help="or by its name")
    parser.add_argument("--encoding", help="default: UTF-8, or what a byte order mark says")
    parser.add_argument("--blank", choices=["error", "skip", "keep"], default="error", help="for blank records")
    parser.add_argument("--quoted", action=argparse.BooleanOptionalAction, help="whether quotes enclose fields")
    parser.add_argument("--no-header", dest="header", action="store_false", help="then --column is a number, from 1")
    parser.add_argument("--precision", choices=["float32", "int8", "uint8", "binary", "ubinary"], default="float32")
    parser.add_argument("--normalize", action="store_true")
    parser.add_argument("--truncate-dim", type=int)
    parser.add_argument("--batch-size", type=int, default=32)
    return parser.parse_args()


def read_corpus(args: argparse.Namespace) -> Iterator[str]:
    return read_texts(
        args.corpus,
        args.column,
        format=args.format,
        encoding=args.encoding,
        blank=args.blank,
        quoted=args.quoted,
        header=args.header,
    )


def main() -> None:
    args = parse_arguments()
    # Read the whole file first: a fault in the last line should show before hours of encoding, not after.
    record_count = sum(1 for _ in read_corpus(args))
    if record_count == 0:
        raise ValueError(f"{args.corpus} holds no records.")
    model = load_model(args.model, args.trust_remote_code)
    prompt = default_prompt(model, "document") if args.prompt is None else args.prompt
    print(f"Model: {describe_model(model)}; prompt: {prompt!r}")
    vectors = model.encode_document(
        read_corpus(args),
        prompt=prompt,
        output_path=args.output,
        precision=args.precision,
        normalize_embeddings=args.normalize,
        truncate_dim=args.truncate_dim,
        batch_size=args.batch_size,
        show_progress_bar=True,
    )
    print(f"{args.output}: {vectors.shape[0]} rows of {vectors.shape[1]} {vectors.dtype} values")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command resumes.")
