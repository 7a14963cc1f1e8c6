"""Images in one directory for each class, optionally under train, val and test."""

import os
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from keras_aradals.datasets import image_headers
from keras_aradals.datasets.image_headers import ImageHeader, Shape
from keras_aradals.datasets.images import PILLOW_FIT, ImageOptions, decode_files, store_images
from keras_aradals.datasets.split_names import parse_split_name
from keras_aradals.datasets.splits import Split, Splits
from keras_aradals.utils.progress import Progress
from keras_aradals.utils.text import format_names

_SYSTEM_NAMES = ("__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini")
_SIZE_SAMPLE = 64
# The components of a path below the dataset's root.
type _RelativePath = tuple[str, ...]
type _ImageTree = dict[_RelativePath, ImageHeader]


def load_directory(
    root: Path, options: ImageOptions, verbose: int, unknown_label: str | None = None
) -> Splits:
    """Number the classes in the alphabetical order of their directories, as Keras does."""
    tree = _find_images(root, verbose)
    directories = _find_split_directories(root, tree)
    classes = {name: _group_by_class(tree, directory) for name, directory in directories.items()}
    names = sorted({name for by_class in classes.values() for name in by_class})
    if len(names) < 2:
        raise ValueError(
            f"{root} must hold a directory of images for each of at least two classes. "
            f"Received: {names}."
        )
    if extra := set(names) - {*classes.get("train", names), unknown_label}:
        raise ValueError(
            f"Each class in {root} must be in its training split. Received: {min(extra)!r}, which "
            f"{root.joinpath(*directories['train'])} lacks."
        )
    files = {
        split_name: [header for name in names for header in by_class[name]]
        for split_name, by_class in classes.items()
    }
    headers = [header for split_files in files.values() for header in split_files]
    if len(headers) < len(tree):
        used = set(headers)
        skipped = ["/".join(path) for path, header in tree.items() if header not in used]
        _warn_about_skipped("images outside the class directories", skipped)
    shape, max_value = _infer_format(headers, options)

    splits = {}
    for split_name, by_class in classes.items():
        labels = np.repeat(range(len(names)), [len(by_class[name]) for name in names])
        batches = decode_files(files[split_name], shape, options.resize_mode, max_value)
        source_name = "".join(directories[split_name])
        splits[split_name] = store_images(batches, labels, source_name, verbose)
    return Splits.from_dict(splits, names)._replace(max_pixel_value=max_value)


def load_unlabelled_directory(root: Path, options: ImageOptions, verbose: int) -> Split:
    """Read the images at any depth. A file that several links lead to counts once."""
    tree = _find_images(root, verbose)
    headers = list({os.path.realpath(header.path): header for header in tree.values()}.values())
    if not headers:
        raise ValueError(f"{root} holds no images.")
    shape, max_value = _infer_format(headers, options)
    batches = decode_files(headers, shape, options.resize_mode, max_value)
    return store_images(batches, np.zeros(len(headers), int), "", verbose)


def _infer_format(headers: list[ImageHeader], options: ImageOptions) -> tuple[Shape, float | None]:
    # Run directories of version 1 do not record the size, which came from all images.
    sample_size = len(headers) if options.resize_mode == PILLOW_FIT else _SIZE_SAMPLE
    shape = image_headers.infer_shape(headers, options.shape, sample_size)
    return shape, image_headers.infer_max_pixel_value(headers, options.max_pixel_value)


def _warn_about_skipped(description: str, names: list[str]) -> None:
    message = f"Skipped {description} ({len(names):,}): {format_names(names, 3)}."
    warnings.warn(message, stacklevel=3)


def _walk_directory(
    directory: Path, prefix: _RelativePath = (), ancestors: tuple[Path, ...] = ()
) -> Iterator[tuple[_RelativePath, os.DirEntry[str]]]:
    """Yield the visible files and empty directories. Links are followed, but not in cycles."""
    ancestors = (*ancestors, directory.resolve())
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name in _SYSTEM_NAMES:
            continue
        path = (*prefix, entry.name)
        if not entry.is_dir():
            yield path, entry
        elif not any(ancestor.is_relative_to(Path(entry).resolve()) for ancestor in ancestors):
            yield from list(_walk_directory(Path(entry), path, ancestors)) or [(path, entry)]


def _find_images(root: Path, verbose: int) -> _ImageTree:
    entries, tree, skipped = list(_walk_directory(root)), {}, []
    progress = Progress(f"Scanning {root}", len(entries), verbose, unit="file")
    for path, entry in entries:
        if (header := image_headers.identify_image(entry)) is None:
            skipped.append("/".join(path))
        else:
            tree[path] = header
        progress.add(1)
    progress.close()
    if skipped:
        _warn_about_skipped("empty directories and files in no readable image format", skipped)
    return tree


def _find_split_directories(root: Path, tree: _ImageTree) -> dict[str, _RelativePath]:
    """Return each split's directory. Without splits, `root` itself is the training split."""
    children: dict[str, set[str]] = {}
    for top, *below in {path[:-1] for path in tree if path[1:]}:
        children.setdefault(top, set()).update(below[:1])
    tops = sorted(children)
    # A class may be called "train", and may have subdirectories.
    are_all_named = all(map(parse_split_name, tops))
    named = [
        top for top in tops if parse_split_name(top) and (len(children[top]) > 1 or are_all_named)
    ]
    if not named and not _have_same_children(list(children.values())):
        return {"train": ()}
    splits = {str(parse_split_name(top)): (top,) for top in named if children[top]}
    others = [top for top in tops if (top,) not in splits.values()]
    # A directory of loose images, such as an unlabelled test split, is skipped with a warning.
    may_skip_others = (are_all_named or len(splits) > 1) and not any(map(children.get, others))
    if splits and (not others or may_skip_others):
        return dict(splits)
    raise ValueError(
        f"The directories in {root} must be clearly classes or splits. Received: "
        f"{format_names(tops)}. Name the splits train, val and test, each with a directory for "
        "each class, or pass one split. If they are classes, move them into a directory train."
    )


def _have_same_children(children: list[set[str]]) -> bool:
    """Return whether most directories hold the same subdirectories, as splits hold classes."""
    largest = max(children, key=len, default=set())
    count = sum(len(names & largest) > 1 for names in children)
    return count > 1 and 2 * count > len(children)


def _group_by_class(tree: _ImageTree, directory: _RelativePath) -> dict[str, list[ImageHeader]]:
    by_class, depth = defaultdict(list), len(directory)
    for path, header in tree.items():
        if path[:depth] == directory and len(path) > depth + 1:
            # macOS stores accents decomposed, unlike other systems.
            by_class[unicodedata.normalize("NFC", path[depth])].append(header)
    return by_class
