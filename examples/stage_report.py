"""The report that compress.py prints after each stage: a model's size, speed and retrieval quality."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
from common import read_filled_records
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.compression import export_onnx
from sentence_transformers.accelerated.readers import read_records

IS_MAIN = os.environ.get("RANK", "0") == "0"


def find_jsonl(folder: Path, name: str) -> Path:
    """Return the path of a JSON Lines file that may be compressed."""
    return min(folder.glob(f"{name}.jsonl*"), default=folder / f"{name}.jsonl")


def read_texts_by_id(path: Path) -> dict[str, str]:
    return {str(key): text for key, text in read_records(path, ["_id", "text"])}


def discounted_gain(gains: list[float]) -> float:
    """Return the DCG of a ranking's first ten gains."""
    return sum(gain / np.log2(rank + 1) for rank, gain in enumerate(gains[:10], start=1))


def saved_bytes(model: SentenceTransformer, runtime: str) -> int:
    """Return the size of the weights as they are shipped for this runtime."""
    with tempfile.TemporaryDirectory() as folder:
        if runtime == "torch":
            model.save(folder, create_model_card=False)
        else:
            export_onnx(model, folder, int8=True)
        return sum(file.stat().st_size for file in Path(folder).rglob("model*"))


class RetrievalSet:
    """The passages and the judged queries of a folder in BEIR's layout."""

    def __init__(self, folder: Path) -> None:
        corpus_file = find_jsonl(folder, "corpus")
        queries_file = find_jsonl(folder, "queries")
        passages = read_texts_by_id(corpus_file)
        queries = read_texts_by_id(queries_file)
        self._gains_by_query: dict[str, dict[str, float]] = {}
        relevant_ids = set()
        for query_id, passage_id, gain in read_filled_records(folder / "qrels.tsv", ["query-id", "corpus-id", "score"]):
            if float(gain) > 0:
                if query_id not in queries:
                    raise ValueError(f"qrels.tsv names the query {query_id!r}, which {queries_file.name} lacks.")
                self._gains_by_query.setdefault(query_id, {})[passage_id] = float(gain)
                relevant_ids.add(passage_id)
        if relevant_ids.isdisjoint(passages):
            raise ValueError(f"qrels.tsv gives no passage of {corpus_file.name} a score above 0.")
        self._passage_ids = list(passages)
        judged_queries = [queries[query_id] for query_id in self._gains_by_query]
        self.texts = [*judged_queries, *passages.values()]

    def ndcg_at_10(self, model: SentenceTransformer, vectors: np.ndarray) -> float:
        """Return the mean nDCG@10, given a vector for each of `texts`."""
        query_vectors, passage_vectors = np.split(vectors, [len(self._gains_by_query)])
        values = []
        for query_vector, (query_id, gains) in zip(query_vectors, self._gains_by_query.items()):
            scores = model.similarity(query_vector, passage_vectors)[0].numpy()
            best_ids = [self._passage_ids[row] for row in np.argsort(-scores)[:11]]
            # As in BEIR, a passage with the query's own id does not compete, unless it is relevant.
            if query_id in best_ids and query_id not in gains:
                best_ids.remove(query_id)
            found = [gains.get(passage_id, 0) for passage_id in best_ids]
            ideal = sorted(gains.values(), reverse=True)
            values.append(discounted_gain(found) / discounted_gain(ideal))
        return float(np.mean(values))


class StageReport:
    """Prints a line for each stage, with its speed and score relative to the first stage's."""

    def __init__(self, evaluation: RetrievalSet) -> None:
        self._evaluation = evaluation
        self._first_speed: float | None = None
        self._first_score = 0.0

    def print_stage(self, stage: str, model: SentenceTransformer, runtime: str = "torch") -> None:
        """Measure the model and print its line. Every rank must call this, since the ranks share the encoding."""
        texts = self._evaluation.texts
        with model.start_multi_process_pool(runtime=runtime) as pool:
            model.encode_multi_process(texts[:16], pool)  # a warm-up, which is not timed
            began = time.perf_counter()
            vectors = model.encode_multi_process(texts, pool)
            speed = len(texts) / (time.perf_counter() - began)
        if not IS_MAIN:
            return
        size = saved_bytes(model, runtime)
        score = self._evaluation.ndcg_at_10(model, vectors)
        parameters = sum(parameter.numel() for parameter in model.parameters())
        if self._first_speed is None:
            self._first_speed = speed
            self._first_score = score
        kept = score / self._first_score if self._first_score else np.nan
        print(
            f"{stage:22} {parameters / 1e6:5.1f}M parameters {size / 1e6:6.1f} MB {speed:6.0f} texts/s "
            f"({speed / self._first_speed:.2f} times)  nDCG@10 {score:.4f} ({kept:.1%})",
            flush=True,
        )
