"""Train a retriever: columns query and positive, and optionally negative (a text) or negatives (a list).

accelerate launch examples/train_retrieval.py queries.jsonl output/retrieval
"""

from common import make_retrieval_rows, make_training_parser, read_split, run_script, train_model
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import InBatchPlusHardNegativesLoss


def main() -> None:
    parser = make_training_parser(__doc__)
    parser.add_argument("--negatives", type=int, default=1, help="how many of a row's negatives to draw")
    args = parser.parse_args()
    rows = make_retrieval_rows(read_split(args, ["query", "positive"], optional=["negative", "negatives"]))
    model = SentenceTransformer(args.model)
    train_model(model, rows, InBatchPlusHardNegativesLoss(model), args, negatives_per_row=args.negatives)


if __name__ == "__main__":
    run_script(main)
