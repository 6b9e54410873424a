"""`report.json` and the model card of a finished run. Neither holds a text of the data or a local path."""

from __future__ import annotations

import json
from dataclasses import asdict

from huggingface_hub import ModelCardData
from sentence_transformers import CrossEncoder
from sentence_transformers.base.model import BaseModel

from ...retrieval.uncertainty import Estimate
from ...utils.stored_format import Content, StoredFormat
from ..result import FineTuningResult

REPORT_FORMAT = StoredFormat("training report", version=1)

_DENSE_USAGE = """\
from sentence_transformers import SentenceTransformer

model = SentenceTransformer("path/to/this/model")
queries = model.encode_query(["a query"])
passages = model.encode_document(["a passage", "another passage"])
print(model.similarity(queries, passages))"""
_RERANKER_USAGE = """\
from sentence_transformers import CrossEncoder

model = CrossEncoder("path/to/this/model")
print(model.rank("a query", ["a passage", "another passage"]))"""


def build_report(result: FineTuningResult, is_test_held_out: bool, rows: Content, settings: Content) -> Content:
    assert result.choice is not None
    return {
        **REPORT_FORMAT.header(),
        "kept_start": result.kept_start,
        "metric": result.metric,
        "test": {"held_out": is_test_held_out, "size": len(result.before)},
        **_describe_scores(result),
        "by_size": {str(size): _describe_scores(sized) for size, sized in result.by_size.items()},
        "choice": asdict(result.choice),
        "rows": rows,
        "settings": settings,
    }


def _describe_scores(result: FineTuningResult) -> Content:
    estimates = {"before": Estimate.of(result.before), "after": Estimate.of(result.after), "change": result.change}
    scores = {name: {"mean": each.mean, "standard_error": each.standard_error} for name, each in estimates.items()}
    scores["change"]["p_value"] = result.change.p_value
    return scores


def build_card(model: BaseModel, result: FineTuningResult, report: Content) -> str:
    """Return the text of `README.md`."""
    is_reranker = isinstance(model, CrossEncoder)
    known = model.model_card_data
    metadata = ModelCardData(
        library_name="sentence-transformers",
        pipeline_tag="text-ranking" if is_reranker else "sentence-similarity",
        tags=["sentence-transformers", "cross-encoder" if is_reranker else "feature-extraction"],
        base_model=known.base_model,
        language=known.language or None,
        license=known.license,
    )
    kind = "reranker" if is_reranker else "embedding model"
    header, *rows = result.list_cells()
    table = [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows)]
    source = "held out of the training data" if report["test"]["held_out"] else "of a separate test set"
    unit = "pairs" if result.metric == "Spearman" else "queries"
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# An unchanged {kind}" if result.kept_start else f"# A fine-tuned {kind}",
        f"`st-accelerated train` wrote this model from {report['rows']['training']:,} training pairs. {result.choice}",
        "## Usage",
        f"```python\n{_RERANKER_USAGE if is_reranker else _DENSE_USAGE}\n```",
        "## Scores",
        f"These are the means over {len(result.before):,} {unit} {source}, with their standard errors.",
        "\n".join(table),
        "## Settings",
        # JSON keeps a prompt on one line, so no prompt can end the block.
        f"```json\n{json.dumps(report['settings'], indent=2)}\n```",
        "`report.json` has the details.",
    ]
    return "\n\n".join(parts) + "\n"
