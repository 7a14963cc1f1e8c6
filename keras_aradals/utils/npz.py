"""Reading an `.npz` file that may be damaged or too large, and writing one atomically."""

import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import read_array

from keras_aradals.utils.files import write_atomically
from keras_aradals.utils.types import Array


def read_npz(path: Path) -> dict[str, Array]:
    """Return every array in the file, with bytes decoded as UTF-8."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
            _check_memory(sum(entry.file_size for entry in members))
            arrays = {entry.filename[:-4]: read_array(archive.open(entry)) for entry in members}
        return {
            name: np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
            for name, array in arrays.items()
        }
    except MemoryError as error:
        raise ValueError(
            f"The arrays in {path} do not fit in this machine's memory ({error}). "
            "Save fewer samples, or keep images in directories."
        ) from error
    except UnicodeDecodeError as error:
        raise ValueError(
            f"Text in {path} must be UTF-8. Received: {error.object!r:.60}. Save it as str."
        ) from error
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError) as error:
        raise ValueError(
            f"{path} is not a complete .npz file of plain arrays ({error}). Save it again with "
            "np.savez, and any Python objects after `.astype(str)` or `.astype(float)`."
        ) from error


def write_npz(path: Path, **arrays: Any) -> None:
    """Write the `arrays` that are not None."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **{name: array for name, array in arrays.items() if array is not None})


def _check_memory(size: int) -> None:
    # Linux may overcommit memory, and kill the process later. Windows does not.
    if hasattr(os, "sysconf") and size > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise MemoryError(f"they need {size / 2**30:.3g} GiB")
