"""Train on NLI: columns sentence1, sentence2 and label. Entailments are positives, contradictions hard negatives.

accelerate launch examples/train_nli.py nli.tsv output/nli
"""

from collections import defaultdict

from common import arguments, records, run, train
from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.sentence_transformer.losses import InBatchPlusHardNegativesLoss

LABELS = ("entailment", "neutral", "contradiction")


def main() -> None:
    args = arguments(__doc__).parse_args()
    premises: dict[str, dict[str, list[str]]] = defaultdict(lambda: {label: [] for label in LABELS})
    for premise, hypothesis, label in records(args, ["sentence1", "sentence2", "label"]):
        if (name := str(label).strip().lower()) not in LABELS:
            raise ValueError(f"The label {label!r} of {premise!r:.60} is none of {LABELS}.")
        premises[premise][name].append(hypothesis)
    rows = [
        InputExample(texts=[premise, positive, *hypotheses["contradiction"]])
        for premise, hypotheses in premises.items()
        for positive in hypotheses["entailment"]
    ]
    model = SentenceTransformer(args.model)
    train(model, rows, InBatchPlusHardNegativesLoss(model), args)


if __name__ == "__main__":
    run(main)
