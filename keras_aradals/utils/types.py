"""Type aliases, including those for values whose type depends on the Keras backend."""

from os import PathLike
from typing import Any

import numpy.typing as npt

type Array = npt.NDArray[Any]
type Tensor = Any
# An array or tensor, or a list, tuple or dict of them.
type Nest = Any
type FilePath = str | PathLike[str]
