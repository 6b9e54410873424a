"""Data and shortcuts that the tests of fine-tuning share."""

import itertools
import json
import random
from unittest import mock

from sentence_transformers.accelerated.finetuning import Recipe
from sentence_transformers.accelerated.finetuning.job import FineTuningJob
from sentence_transformers.accelerated.finetuning.training import stage

from ..support import models
from ..support.corpora import write

QUERIES = [f"{word} {text}" for word, text in zip(models.WORDS, models.texts(40, seed=6, longest=4))]
PASSAGES = models.texts(40, seed=7)
PAIRS = list(zip(QUERIES, PASSAGES))
ONE_STEP = Recipe(num_negatives=0, batch_size=64, select="last")
QUICK = Recipe(epochs=3, learning_rate=3e-3)  # which `learnable_pairs` teach a tiny model enough in
NO_PROMPTS = {"query": "", "document": ""}


def learnable_pairs(count=300, seed=0):
    """Return pairs whose passage has one word of the query, and for each of its words a fixed other one."""
    generator = random.Random(seed)
    words = models.WORDS[:20]
    translations = dict(zip(words, models.WORDS[20:]))
    queries = generator.sample(list(itertools.combinations(words, 3)), count)
    return [(" ".join(query), " ".join([query[0], *map(translations.get, query)])) for query in queries]


def mismatch(pairs):
    return [(query, text) for (query, _), (_, text) in zip(pairs, pairs[1:] + pairs[:1])]


def read_report(output):
    return json.loads((output / "report.json").read_text())


class Stop(Exception):
    """Ends a run at a chosen stage."""


def patch_training(side_effect):
    """Replace the stage in which `fine_tune` trains."""
    return mock.patch.object(stage, "train_model", side_effect=side_effect)


def write_beir_folder(folder, queries, passages, relevant):
    """Write the `queries` and `passages`, which are texts by id, and each query's one `relevant` passage."""
    write(folder / "corpus.jsonl", [{"_id": name, "text": text} for name, text in passages.items()])
    write(folder / "queries.jsonl", [{"_id": name, "text": text} for name, text in queries.items()])
    judgements = [{"query-id": query, "corpus-id": passage, "score": 1} for query, passage in relevant.items()]
    write(folder / "qrels.tsv", judgements)
    return folder


def stop_after_training():
    """End a run where it would publish its model, so that its work folder stays."""
    return mock.patch.object(FineTuningJob, "_finish", side_effect=Stop)
