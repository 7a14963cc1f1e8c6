"""Reading CSV files with pandas, and writing them so that a spreadsheet runs no formula."""

import csv
import gzip
import itertools
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from keras_aradals.utils.files import write_atomically
from keras_aradals.utils.types import Array

# A tie goes to the first, because a comma may be a decimal mark.
_DELIMITERS = "\t;|,"
_MAX_HEADER_LINES, _SAMPLE_ROWS = 50, 1000
_FORMULA = r"\s*[=+\-@]|[\t\r]"


class Table:
    """A CSV file whose header is the widest record that satisfies `is_header`, or the first."""

    def __init__(self, path: Path, encoding: str, is_header: Callable[[list[str]], Any]) -> None:
        self._path, self._encoding = path, encoding
        with self._open_file() as file:
            lines = list(itertools.islice(file, _MAX_HEADER_LINES))
            records = [
                (index, delimiter, [*map(str.strip, cells)])
                for delimiter in _DELIMITERS
                for index, cells in enumerate(_parse_records(lines, delimiter))
                if any(cells)
            ]
        if not records:
            raise ValueError(f"{path} must hold a header and rows. Received: an empty file.")
        records.sort(key=lambda record: (-max(np.flatnonzero(record[2]), default=0), record[0]))
        headers = (record for record in records if record[2][1:] and is_header(record[2]))
        index, self.delimiter, cells = next(headers, min(records, key=lambda record: record[0]))
        self.columns, self._body_start = [*map(unescape_text, cells)], index + 1
        has_commas = self.delimiter != "," and re.search(r"\d,\d", "".join(lines[index:]))
        self.decimal_mark = "," if has_commas else "."

    @contextmanager
    def _open_file(self) -> Iterator[IO[str]]:
        open_file: Any = gzip.open if self._path.suffix.lower() == ".gz" else open
        try:
            with open_file(self._path, "rt", encoding=self._encoding, newline="") as file:
                yield file
        except (UnicodeError, LookupError, EOFError, csv.Error, pd.errors.ParserError) as error:
            raise ValueError(
                f'{self._path} cannot be read as CSV ({error}). Save it as "CSV UTF-8", or pass '
                "its --encoding, such as cp1252 or utf-16."
            ) from error

    def read_frame(self, text_names: Collection[str]) -> pd.DataFrame:
        """Read the rows that are not blank. The columns `text_names` stay text. Empty is NaN."""
        width = len(self.columns)
        with (
            self._open_file() as file,
            warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning),
        ):
            frame = pd.read_csv(
                file,
                sep=self.delimiter,
                decimal=self.decimal_mark,
                # One more column catches the rows that are too long.
                names=range(width + 1),
                skiprows=self._body_start,
                skipinitialspace=True,
                skip_blank_lines=False,
                dtype={index: str for index, name in enumerate(self.columns) if name in text_names},
                keep_default_na=False,
                na_values=[""],
            )
        is_too_long = frame.pop(width).notna().to_numpy()
        # pandas takes the leading cells of a still longer first row for an index.
        if is_too_long.any() or not isinstance(frame.index, pd.RangeIndex):
            raise ValueError(
                f"Each row must have at most the header's {width} cells. Received: more in "
                f"{self.locate_row(int(is_too_long.argmax()))}. Quote the cells that contain "
                f"{self.delimiter!r}."
            )
        if (frame := frame.dropna(how="all")).empty:
            raise ValueError(f"{self._path} has no rows below its header.")
        return frame.set_axis(self.columns, axis=1)

    def locate_row(self, frame_index: int) -> str:
        """Return the line and the path of the row with `frame_index`, for an error message."""
        with self._open_file() as file:
            records = _parse_records(file, self.delimiter)
            next(itertools.islice(records, self._body_start + frame_index, None))
            return f"line {records.line_num} of {self._path}"


def _parse_records(lines: Any, delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def sample_rows(rows: Any) -> Any:
    """Return up to a thousand evenly spaced rows of an array or a frame."""
    return rows[:: -(-len(rows) // _SAMPLE_ROWS)]


def parse_numbers(frame: pd.DataFrame) -> Array:
    """Convert cells such as `0.25`, `0,25` and `25%` to float64. Other cells give NaN."""
    frame = frame.copy(deep=False)
    for index in np.flatnonzero([dtype.kind not in "iuf" for dtype in frame.dtypes]):
        text = frame.iloc[:, index].astype(str).str.replace(",", ".").str.replace("\u2212", "-")
        numbers = pd.to_numeric(text.str.strip().str.removesuffix("%").str.strip(), errors="coerce")
        frame.isetitem(index, numbers / np.where(text.str.contains("%", na=False), 100, 1))
    return frame.to_numpy(float, na_value=np.nan)


def unescape_text(cell: str) -> str:
    """Strip surrounding spaces, and the apostrophe that `write_table` adds to a formula."""
    return re.sub(f"^'(?={_FORMULA})", "", cell.strip())


def _escape_formulas(cells: pd.Series) -> pd.Series:
    if cells.dtype.kind in "biuf":
        return cells
    is_formula = cells.str.match(_FORMULA, na=False).to_numpy(bool, copy=True)
    is_formula[is_formula] = ~np.isfinite(parse_numbers(cells[is_formula].to_frame())[:, 0])
    return cells.mask(is_formula, "'" + cells[is_formula])


def write_table(path: Path, frame: pd.DataFrame, source: Table | None = None) -> None:
    """Write `frame` in the dialect of `source`, with an apostrophe before each formula."""
    delimiter, decimal_mark = (source.delimiter, source.decimal_mark) if source else (",", ".")
    with write_atomically(path) as temporary_path:
        frame.apply(_escape_formulas).to_csv(
            temporary_path,
            sep="\t" if path.suffix.lower() == ".tsv" else delimiter,
            decimal=decimal_mark,
            header=list(_escape_formulas(frame.columns.to_series())),
            index=False,
            # Excel needs the byte order mark to detect UTF-8.
            encoding="utf-8-sig",
            # The csv module quotes only the line breaks that occur in the terminator.
            lineterminator="\r\n",
        )
