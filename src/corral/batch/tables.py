"""Reads and writes tables as CSV, TSV, JSON Lines and Parquet, through DuckDB.

Every value stays as it was written: a CSV's cells are text, and the values of JSON Lines are JSON. A table is
streamed from its file, and never held whole. DuckDB is slow to import, and only this module does that.
"""

import csv
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import duckdb

from corral.core.errors import InvalidRequestError
from corral.core.files import lines_of

Format = Literal["csv", "tsv", "jsonl", "parquet"]

_FORMATS: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
}
_SETTINGS: dict[str, Any] = {"threads": 1, "autoinstall_known_extensions": False}
_AS_WRITTEN: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape", "newline": ""}
_FETCHED_ROWS = 256
_MOST_HEADER_LINES = 1000
_BUFFER_BYTES = 2**23
# The Parquet type of a column of JSON, by the structure that all its values share. Any other column stays JSON.
_PARQUET_TYPES = {
    **{f'"{kind}"': "BIGINT" for kind in ("BIGINT", "UBIGINT", "HUGEINT")},
    **{f'"{kind}"': kind for kind in ("BOOLEAN", "DOUBLE")},
    '["VARCHAR"]': "VARCHAR[]",
}
_QUOTED_CELL_START = re.compile(r'(^|[,;|\t])"')
_NESTED_TYPE = re.compile(r"^(STRUCT|MAP)\(|\]$")
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"\s*[+-]?\d+([.,]\d+)?\s*")


def format_of(path: Path) -> Format:
    """Return a table's format, which its ending gives."""
    if found := _FORMATS.get(path.suffix.lower()):
        return found
    raise InvalidRequestError(f"{path} must be a table whose name ends in one of {', '.join(_FORMATS)}.")


def as_spreadsheet_text(value: Any) -> Any:
    """Put an apostrophe before a text that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value


def unused_name(name: str, taken: Iterable[str]) -> str:
    """Return a column's name, or if that is taken in any case, the first that is free of `name_2`, `name_3`, ..."""
    used, candidate, number = {one.casefold() for one in taken}, name, 1
    while candidate.casefold() in used:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


class Table:
    """An input table, which can be written out again with more columns.

    It reads a copy in `scratch`, so a change to the file cannot put results beside the wrong rows. In SQL the columns
    are c0, c1, ..., since a CSV's names may be empty or repeated.
    """

    def __init__(self, path: Path, scratch: Path, *, encoding: str | None, skip_rows: int) -> None:
        self._path, self._scratch, self._copy = path, scratch, scratch / "input"
        self._db = duckdb.connect(config={**_SETTINGS, "temp_directory": str(scratch / "spill")})
        self._db.execute("SET TimeZone = 'UTC'")
        kind = format_of(path)
        with self._explaining(f"{path} cannot be read"):
            if kind == "parquet":
                shutil.copyfile(path, self._copy)
                self._source = f"read_parquet({_literal(self._copy)}, hive_partitioning = false)"
                names = self._db.sql(f"FROM {self._source}").columns
            else:
                _copy_as_utf8(path, self._copy, encoding)
                names, self._source = (
                    self._open_jsonl() if kind == "jsonl" else self._open_csv(kind, skip_rows)
                )
        self.columns: list[str] = names
        """The names of the columns, as the file has them."""

    def _open_jsonl(self) -> tuple[list[str], str]:
        objects = f"read_ndjson_objects({_literal(self._copy)})"
        structure = json.loads(self._value(f"SELECT json_group_structure(json) FROM {objects}") or "null")
        if not (structure and isinstance(structure, dict)):
            raise InvalidRequestError(
                f"{self._path} must have a JSON object on each line, with a key for each column."
            )
        return list(structure), _jsonl_source(self._copy, structure)

    def _open_csv(self, kind: Format, skip_rows: int) -> tuple[list[str], str]:
        """Let DuckDB find the delimiter from the header alone, and then read strictly.

        From the whole file, it would pass over rows or merge columns to suit a damaged row.
        """
        skipped, line = _take_header(self._copy, skip_rows)
        if not line:
            raise InvalidRequestError(f"{self._path} is empty. It needs a header, and a line for each row.")
        header = self._scratch / "header"
        header.write_text(line, **_AS_WRITTEN)
        dialect = "quote = '\"', escape = '\"', comment = ''" + (", delim = '\t'" if kind == "tsv" else "")
        options = f"{_literal(header)}, {dialect}, header = false, all_varchar = true"
        delimiter = self._value(f"SELECT Delimiter FROM sniff_csv({options})")
        names = [name or "" for name in self._db.sql(f"FROM read_csv({options})").fetchall()[0]]
        columns = {f"c{index}": "VARCHAR" for index in range(len(names))}
        return names, (
            f"read_csv({_literal(self._copy)}, auto_detect = false, header = false, skip = {skipped}, "
            f"delim = {_literal(delimiter)}, quote = '\"', escape = '\"', columns = {columns}, "
            f"force_not_null = {list(columns)}, buffer_size = {_BUFFER_BYTES}, max_line_size = {_BUFFER_BYTES})"
        )

    def rows(self) -> Iterator[tuple[str, ...]]:
        """Yield the cells of each row as text."""
        with self._explaining(f"{self._path} cannot be read"):
            yield from self._as_text(_numbered(self._source, 0, len(self.columns)))

    def write(self, path: Path, kind: Format, added: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Write the table with the columns `added`, whose JSON values are `rows`. It ends where `rows` do."""
        results, count = self._scratch / "results", 0
        keys = [f"r{index}" for index in range(len(added))]
        with results.open("w", encoding="utf-8") as file:
            for row in rows:
                print(json.dumps(dict(zip(keys, row, strict=True))), file=file)
                count += 1
        names, width = [*self.columns, *added], len(self.columns)
        joined = (
            f"(FROM {_numbered(self._source, 0, width)} POSITIONAL JOIN "
            f"{_numbered(_jsonl_source(results, keys), width, len(added))} LIMIT {count})"
        )
        with self._explaining("The output cannot be written"):
            if kind in ("csv", "tsv"):
                with path.open("w", encoding="utf-8", newline="") as file:
                    writer = csv.writer(file, "excel" if kind == "csv" else "excel-tab")
                    writer.writerow(names)
                    writer.writerows(self._as_text(joined))
            else:
                self._copy_out(joined, names, path, kind)

    def _copy_out(self, source: str, names: list[str], path: Path, kind: Format) -> None:
        selected, aliases = [], list[str]()
        for name, (column, sql_type) in zip(names, self._columns_of(source), strict=True):
            aliases.append(unused_name(name or "column", aliases))
            value = self._typed(source, column) if sql_type == "JSON" and kind == "parquet" else column
            selected.append(f"{value} AS {_identifier(aliases[-1])}")
        options = "FORMAT parquet, ROW_GROUP_SIZE 8192" if kind == "parquet" else "FORMAT json"
        self._db.execute(
            f"COPY (SELECT {', '.join(selected)} FROM {source}) TO {_literal(path)} ({options}, USE_TMP_FILE false)"
        )

    def _typed(self, source: str, column: str) -> str:
        """Return the expression that gives a column of JSON the type that all its values have, if they have one."""
        structure = self._value(f"SELECT json_group_structure({column}) FROM {source}")
        if structure in ('"VARCHAR"', '"NULL"', None):
            return f"({column} ->> '$')"
        kind = _PARQUET_TYPES.get(structure, "JSON")
        # A double would round a long whole number, such as an id.
        exact = rf"WHERE NOT regexp_full_match({column}, '-?\d{{16,}}')" if kind == "DOUBLE" else "WHERE true"
        cast = f"count(TRY_CAST({column} AS {kind})) FILTER ({exact})"
        fits = self._value(f"SELECT {cast} = count({column}) FROM {source}")
        return f"{column}::{kind}" if fits else column

    def _as_text(self, source: str) -> Iterator[tuple[str, ...]]:
        cells = ", ".join(f"coalesce({_text_of(*column)}, '')" for column in self._columns_of(source))
        self._db.execute(f"SELECT {cells} FROM {source}")
        while rows := self._db.fetchmany(_FETCHED_ROWS):
            yield from rows

    def _columns_of(self, source: str) -> list[tuple[str, str]]:
        """Return the name and the type of each column in SQL."""
        return [(name, kind) for name, kind, *_ in self._db.sql(f"DESCRIBE FROM {source}").fetchall()]

    def _value(self, query: str) -> Any:
        return self._db.sql(query).fetchall()[0][0]

    @contextmanager
    def _explaining(self, failure: str) -> Iterator[None]:
        """Turn DuckDB's error into one line, without its advice on options that a user cannot give."""
        try:
            yield
        except duckdb.Error as error:
            text = re.split(
                r"Possible (?:fix|Solution)|Try auto-detecting|\n\n", str(error).partition("Error: ")[2]
            )[0]
            lines = [
                line[:200].rstrip(". ")
                for line in text.replace(str(self._copy), self._path.name).splitlines()
            ]
            cause = ". ".join(filter(None, lines))
            if "Invalid unicode" in cause:
                cause = f"{lines[0]}. It is not UTF-8 text. Save it as that, or give its --encoding, such as cp1252"
            elif "reached an invalid state" in cause:
                cause = (
                    "it mixes kinds of line ending, or has a stray quote. Save it again from a spreadsheet"
                )
            raise InvalidRequestError(f"{failure}: {cause}.") from None

    def close(self) -> None:
        self._db.close()


def _copy_as_utf8(path: Path, copy: Path, encoding: str | None) -> None:
    try:
        with (
            path.open(encoding=encoding) if encoding else lines_of(path.open("rb")) as text,
            copy.open("w", **_AS_WRITTEN) as file,
        ):
            text.reconfigure(newline="")  # A line break inside a cell stays as it is.
            shutil.copyfileobj(text, file)
    except (LookupError, UnicodeError) as error:
        raise InvalidRequestError(f"{path} cannot be read with --encoding {encoding}: {error}.") from None


def _take_header(path: Path, skip_rows: int) -> tuple[int, str]:
    """Empty the lines above a CSV's rows, and return their number and the header, whose cells may span lines.

    DuckDB would take a line break inside a title or a name for the file's line ending, and so pass over rows.
    """
    blanked = path.with_suffix(".blanked")
    with path.open(**_AS_WRITTEN) as file, blanked.open("w", **_AS_WRITTEN) as out:
        lines = enumerate(islice(file, skip_rows, None), skip_rows)
        skipped, header = next(((number, line) for number, line in lines if line.strip()), (0, ""))
        for _ in range(_MOST_HEADER_LINES):
            if header.count('"') % 2 and _QUOTED_CELL_START.search(header):
                header += file.readline()
        names = header.rstrip("\r\n")
        out.write(header.removeprefix(names) * (skipped + 1))
        shutil.copyfileobj(file, out)
    blanked.replace(path)
    return skipped + 1, names


def _text_of(column: str, kind: str) -> str:
    """Return the expression that gives a column of the type `kind` as text. A list or an object becomes JSON."""
    if kind == "JSON":
        return f"{column} ->> '$'"
    return f"to_json({column})::VARCHAR" if _NESTED_TYPE.search(kind) else f"{column}::VARCHAR"


def _jsonl_source(path: Path, keys: Iterable[str]) -> str:
    columns = ", ".join(f"{_literal(key)}: 'JSON'" for key in keys)
    return f"read_json({_literal(path)}, format = 'newline_delimited', columns = {{{columns}}})"


def _numbered(source: str, first: int, count: int) -> str:
    """Name a source's columns by their numbers, from `first` on."""
    return f"{source} AS t{first}({', '.join(f'c{first + index}' for index in range(count))})"


def _literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
