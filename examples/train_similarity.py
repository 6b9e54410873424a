"""Train on scored pairs: columns sentence1, sentence2 and score, and optionally split (train or dev).

accelerate launch examples/train_similarity.py pairs.tsv output/similarity
"""

import argparse

from common import make_training_parser, read_split, run_script, train_model
from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss


def read_scored_pairs(args: argparse.Namespace, split: str) -> list[InputExample]:
    """Return one split's pairs, with scores scaled to lie between 0 and 1."""
    rows = []
    for *texts, score in read_split(args, ["sentence1", "sentence2", "score"], split=split):
        try:
            # A comma is a decimal mark, since scores are too small for thousands marks.
            label = float(str(score).replace(",", ".")) / args.max_score
        except ValueError:
            raise ValueError(f"The score {score!r} of {texts[0]!r:.60} is not a number.") from None
        if not 0 <= label <= 1:
            raise ValueError(f"The score {score!r} of {texts[0]!r:.60} is not between 0 and --max-score.")
        rows.append(InputExample(texts=texts, label=label))
    return rows


def main() -> None:
    parser = make_training_parser(__doc__)
    parser.add_argument("--max-score", type=float, default=5, help="the score of two texts that mean the same")
    args = parser.parse_args()
    rows = read_scored_pairs(args, "train")
    held_out = read_scored_pairs(args, "dev")
    model = SentenceTransformer(args.model)
    evaluator = EmbeddingSimilarityEvaluator.from_input_examples(held_out) if held_out else None
    train_model(model, rows, CosineSimilarityLoss(model), args, evaluator=evaluator)


if __name__ == "__main__":
    run_script(main)
