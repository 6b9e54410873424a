"""Train on NLI: columns sentence1, sentence2 and label. Entailments are positives, contradictions hard negatives.

accelerate launch examples/train_nli.py nli.tsv output/nli
"""

from common import arguments, nli_rows, records, run, train
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import InBatchPlusHardNegativesLoss


def main() -> None:
    args = arguments(__doc__).parse_args()
    rows = nli_rows(records(args, ["sentence1", "sentence2", "label"]))
    model = SentenceTransformer(args.model)
    train(model, rows, InBatchPlusHardNegativesLoss(model), args)


if __name__ == "__main__":
    run(main)
