"""Write pairs to train on and documents to embed, from the docstrings of Python's standard library.

python examples/sample_data.py output
"""

import argparse
import ast
import json
import sysconfig
from pathlib import Path


def read_summaries() -> dict[str, str]:
    """Return the first line of each public function's docstring, under a name such as `shutil.rmtree`."""
    summaries = {}
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if not isinstance(node, ast.FunctionDef) or node.name.startswith("_"):
                continue
            docstring = ast.get_docstring(node)
            if docstring:
                summaries[f"{file.stem}.{node.name}"] = docstring.splitlines()[0]
    return summaries


def write_records(path: Path, records: list[dict[str, str]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    print(f"{path}: {len(records):,} rows")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="the folder for pairs.jsonl and documents.jsonl")
    folder = parser.parse_args().output
    folder.mkdir(parents=True, exist_ok=True)
    summaries = read_summaries()
    write_records(folder / "pairs.jsonl", [{"query": name, "positive": text} for name, text in summaries.items()])
    write_records(folder / "documents.jsonl", [{"id": name, "text": text} for name, text in summaries.items()])


if __name__ == "__main__":
    main()
