"""The arguments and flags that several commands share, and how a command prints."""

import sys
from enum import Enum
from typing import Annotated, Any

import typer

from ..distributed import launcher

Format = Enum("Format", {name: name for name in ("lines", "csv", "tsv", "jsonl", "json", "parquet")})  # type: ignore[misc]


def option(*names: str, help: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, case_sensitive=False, **more)


Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model's name or folder.")]
Trust = Annotated[bool, option("--trust-remote-code", help="Let the model run its own code.")]
Devices = Annotated[
    list[str] | None, option("--device", help="Repeat it for each worker. By default every GPU, or every core.")
]
Runtime = Annotated[str, option(help="torch, onnx, onnx-int8, or an .onnx file.")]
FileFormat = Annotated[Format | None, option(help="By default each file's name decides.")]
Encoding = Annotated[str | None, option(help="Of CSV, TSV and text files that are not UTF-8, such as cp1252.")]
Quoted = Annotated[bool | None, option("--quoted/--no-quoted", help="Whether quotes enclose the fields of a table.")]
Header = Annotated[
    bool, option("--header/--no-header", help="Without a header, the columns of CSV and TSV files are 1, 2, ...")
]
Quiet = Annotated[bool, option("--quiet", help="Show no progress bar.")]


def say(message: str) -> None:
    if launcher.rank() == 0:
        encoding = sys.stdout.encoding or "utf-8"  # which on Windows may lack a prompt's or a column's letters
        print(message.encode(encoding, "backslashreplace").decode(encoding), flush=True)
