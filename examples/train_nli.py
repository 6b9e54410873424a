"""Train on NLI: columns sentence1, sentence2 and label. Entailments are positives, contradictions hard negatives.

accelerate launch examples/train_nli.py nli.tsv output/nli
"""

from common import make_nli_rows, make_training_parser, read_split, run_script, train_model
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import InBatchPlusHardNegativesLoss


def main() -> None:
    args = make_training_parser(__doc__).parse_args()
    rows = make_nli_rows(read_split(args, ["sentence1", "sentence2", "label"]))
    model = SentenceTransformer(args.model)
    train_model(model, rows, InBatchPlusHardNegativesLoss(model), args)


if __name__ == "__main__":
    run_script(main)
