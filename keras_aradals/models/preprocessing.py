"""Models whose `predict()` runs a preprocessor that their call does not, as KerasHub's do."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_aradals.data.batches import count_rows, is_dataset, is_text, take_rows, to_numpy
from keras_aradals.keras_internals.fit_call import validates_for_fit
from keras_aradals.keras_internals.layers import list_layers
from keras_aradals.utils.types import Array, Nest

type Preprocessor = Callable[..., Nest]
# Keras turns every model class above a functional model into a functional one.
_Mixin: Any = object


def get_preprocessor(model: keras.Layer) -> Preprocessor | None:
    """Return the function that `model.predict` applies before the model's call, if any."""
    return model.preprocessor if hasattr(model, "preprocess_samples") else None


def list_preprocessor_layers(model: keras.Layer) -> list[keras.Layer]:
    """Return the layers of every KerasHub preprocessor in `model`."""
    preprocessors = map(get_preprocessor, list_layers(model))
    return [layer for p in preprocessors if isinstance(p, keras.Layer) for layer in list_layers(p)]


def run_preprocessor(preprocessor: Preprocessor | None, x: Nest) -> Nest:
    """Apply `preprocessor`, if there is one, to a batch of tensors."""
    if preprocessor is None:
        return x
    # Without a `y`, KerasHub would take a pair of texts for `(x, y)`.
    is_pair = isinstance(x, tuple) and isinstance(preprocessor, keras.Layer)
    return preprocessor(x, y=None) if is_pair else preprocessor(x)


def preprocess_batch(preprocessor: Preprocessor | None, x: Nest) -> Nest:
    """Apply `preprocessor`, if there is one, to a batch of arrays, and return arrays."""
    if preprocessor is None:
        return x
    return to_numpy(run_preprocessor(preprocessor, keras.tree.map_structure(_to_pipeline_dtype, x)))


def resize_masks(model: keras.Layer, x: Nest, y: Nest) -> Nest:
    """Return the labels `y` as a KerasHub segmenter with `resize_output_mask=True` gets them."""
    layers = [] if y is None else list_preprocessor_layers(model)
    layer = next((v for v in layers if getattr(v, "resize_output_mask", False)), None)
    if layer is None:
        return y
    # KerasHub would take a batch without a channel axis for one mask.
    return layer(x[:1], y)[1] if len(y.shape) == 4 else layer(x[:1], y[..., None])[1][..., 0]


def _to_pipeline_dtype(values: Array) -> Any:
    """Outside `predict`, tokenizers refuse NumPy's strings and resizing rounds uint8 pixels."""
    if not is_text(values):
        return values.astype(np.float32) if values.dtype == np.uint8 else values
    decode = np.vectorize(lambda text: text.decode() if isinstance(text, bytes) else text, [object])
    return decode(values).tolist()


class RunsPreprocessor(_Mixin):
    """Makes a model treat data as a KerasHub task does, whenever it has a `preprocessor`.

    `fit`, `evaluate`, `predict` and their forms for one batch take raw inputs. A call does not.
    """

    @property
    def preprocessor(self) -> Preprocessor | None:
        raise NotImplementedError

    def preprocess_samples(self, x: Nest, y: Nest = None, sample_weight: Nest = None) -> Nest:
        x, y = run_preprocessor(self.preprocessor, x), resize_masks(self, x, y)
        return keras.utils.pack_x_y_sample_weight(x, y, sample_weight)

    def _preprocess_arrays(self, x: Any, y: Any = None) -> tuple[Nest, Nest]:
        if self.preprocessor is None:
            return x, y
        x, y = to_numpy(x), to_numpy(y)
        return preprocess_batch(self.preprocessor, x), to_numpy(resize_masks(self, x, y))

    def _build_dataset(
        self, parts: tuple[Nest, ...], batch_size: int | None, shuffle: bool = False
    ) -> Any:
        if not is_dataset(parts[0]):
            return _PreprocessedBatches(self._preprocess_arrays, parts, batch_size or 32, shuffle)
        if not hasattr(parts[0], "map"):
            raise TypeError(
                "As in KerasHub, a model with a preprocessor takes arrays or a `tf.data.Dataset`. "
                f"Received: a {type(parts[0]).__name__}. Use `tf.data.Dataset.from_generator`."
            )
        unpack = keras.utils.unpack_x_y_sample_weight
        return parts[0].map(
            lambda *batch: self.preprocess_samples(*unpack(batch if batch[1:] else batch[0]))
        )

    def fit(
        self, x: Any = None, y: Any = None, batch_size: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if self.preprocessor is None:
            return super().fit(x, y, batch_size, *args, **kwargs)
        parts = x, y, kwargs.pop("sample_weight", None)
        validation = kwargs.pop("validation_data", None)
        if (fraction := kwargs.pop("validation_split", 0)) and validation is None:
            parts = tuple(map(to_numpy, parts))
            end = int(count_rows(parts[0]) * (1 - fraction))
            parts, validation = take_rows(parts, slice(end)), take_rows(parts, slice(end, None))
        if validation is not None:
            arrays = (validation,) if is_dataset(validation) else tuple(validation)
            validation = self._build_dataset(arrays, batch_size)
        batches = self._build_dataset(parts, batch_size, kwargs.pop("shuffle", True))
        return super().fit(
            batches, None, None, *args, validation_data=validation, shuffle=False, **kwargs
        )

    def evaluate(
        self, x: Any = None, y: Any = None, batch_size: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        # `fit` validates through this method.
        if self.preprocessor is None or validates_for_fit(kwargs):
            return super().evaluate(x, y, batch_size, *args, **kwargs)
        batches = self._build_dataset((x, y, kwargs.pop("sample_weight", None)), batch_size)
        return super().evaluate(batches, None, None, *args, **kwargs)

    def predict(self, x: Any, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        if self.preprocessor is not None:
            x, batch_size = self._build_dataset((x,), batch_size), None
        return super().predict(x, batch_size, *args, **kwargs)

    def train_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().train_on_batch(*self._preprocess_arrays(x, y), *args, **kwargs)

    def test_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().test_on_batch(*self._preprocess_arrays(x, y), *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        return super().predict_on_batch(self._preprocess_arrays(x)[0])


@keras.saving.register_keras_serializable("keras_aradals")
class PreprocessingFunctional(RunsPreprocessor, keras.Model):
    """A functional model that runs the preprocessor of the classifier that it wraps."""

    @property
    def preprocessor(self) -> Preprocessor | None:
        return next(filter(None, map(get_preprocessor, list_layers(self)[1:])), None)


class _PreprocessedBatches(keras.utils.PyDataset):
    """Preprocessed images can be far larger than raw ones, so they are computed batch by batch."""

    def __init__(
        self, preprocess: Preprocessor, parts: tuple[Nest, ...], batch_size: int, shuffle: bool
    ) -> None:
        super().__init__()
        self._preprocess, self._batch_size, self._shuffle = preprocess, batch_size, shuffle
        self._parts = [to_numpy(part) for part in parts if part is not None]
        self._order = np.arange(count_rows(self._parts))
        self.on_epoch_end()

    def __len__(self) -> int:
        return -(-len(self._order) // self._batch_size)

    def __getitem__(self, index: int) -> tuple[Nest, ...]:
        parts = take_rows(self._parts, self._order[index * self._batch_size :][: self._batch_size])
        return (*self._preprocess(*parts[:2]), *parts[2:])[: len(parts)]

    def on_epoch_end(self) -> None:
        if self._shuffle:
            np.random.shuffle(self._order)
