"""The numbered version directories that TensorFlow Serving watches."""

import os
import re
from pathlib import Path

from keras_aradals.utils.types import FilePath


def validate_base_path(path: FilePath) -> Path:
    # `Path` turns "gs://" into "gs:/". A single letter is a Windows drive.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]", os.fspath(path)):
        raise ValueError(
            "`path` must be a local directory, since only there can a version appear atomically. "
            f"Received: path={os.fspath(path)!r}. Export locally, then upload the new version."
        )
    base_path = Path(path).expanduser()
    if base_path.is_file() or (base_path / "saved_model.pb").exists():
        raise ValueError(
            "`path` must be the directory that holds the numbered versions. Received: "
            f"path={os.fspath(path)!r}, which is a file or a SavedModel. Choose another directory."
        )
    return base_path


def publish_version(directory: Path, base_path: Path) -> Path:
    """Rename `directory` to the next unused version number, and return its new path."""
    while True:
        versions = [int(entry.name) for entry in base_path.iterdir() if entry.name.isdecimal()]
        target = base_path / str(max(versions, default=0) + 1)
        try:
            return directory.rename(target)
        except OSError:
            # A rename never replaces a directory with files: another export took this number.
            if not target.exists():
                raise
