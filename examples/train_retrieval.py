"""Train a retriever: columns query and positive, and optionally negative (a text) or negatives (a list).

accelerate launch examples/train_retrieval.py queries.jsonl output/retrieval
"""

from common import arguments, records, run, train
from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.sentence_transformer.losses import InBatchPlusHardNegativesLoss


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--negatives", type=int, default=1, help="how many of a row's negatives to use")
    args = parser.parse_args()
    rows = []
    for query, positive, one, many in records(args, ["query", "positive"], "negative", "negatives"):
        if many and not isinstance(many, list):
            raise ValueError("The column 'negatives' must hold lists. Name a column of single texts 'negative'.")
        negatives = [text for text in [one, *(many or [])] if text]
        rows.append(InputExample(texts=[query, positive, *negatives[: args.negatives]]))
    model = SentenceTransformer(args.model)
    train(model, rows, InBatchPlusHardNegativesLoss(model), args)


if __name__ == "__main__":
    run(main)
