"""Data and shortcuts that the tests of fine-tuning share."""

from unittest import mock

from sentence_transformers.accelerated.finetuning import Recipe, job

from ..support import models
from ..support.corpora import write

QUERIES = [f"{word} {text}" for word, text in zip(models.WORDS, models.texts(40, seed=6, longest=4))]
PASSAGES = models.texts(40, seed=7)
PAIRS = list(zip(QUERIES, PASSAGES))
ONE_STEP = Recipe(num_negatives=0, batch_size=64)
NO_PROMPTS = {"query": "", "document": ""}


class Stop(Exception):
    """Ends a run at a chosen stage."""


def patch_training(side_effect):
    """Replace the stage in which `fine_tune` trains."""
    return mock.patch.object(job, "train_model", side_effect=side_effect)


def write_beir_folder(folder, queries, passages, relevant):
    """Write the `queries` and `passages`, which are texts by id, and each query's one `relevant` passage."""
    write(folder / "corpus.jsonl", [{"_id": name, "text": text} for name, text in passages.items()])
    write(folder / "queries.jsonl", [{"_id": name, "text": text} for name, text in queries.items()])
    judgements = [{"query-id": query, "corpus-id": passage, "score": 1} for query, passage in relevant.items()]
    write(folder / "qrels.tsv", judgements)
    return folder
