"""Train a retriever: columns query and positive, and optionally negative (a text) or negatives (a list).

accelerate launch examples/train_retrieval.py queries.jsonl output/retrieval
"""

from common import arguments, records, retrieval_rows, run, train
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import InBatchPlusHardNegativesLoss


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--negatives", type=int, default=1, help="how many of a row's negatives to draw")
    args = parser.parse_args()
    rows = retrieval_rows(records(args, ["query", "positive"], "negative", "negatives"))
    model = SentenceTransformer(args.model)
    train(model, rows, InBatchPlusHardNegativesLoss(model), args, negatives_per_row=args.negatives)


if __name__ == "__main__":
    run(main)
