"""Tiny classifiers from the real KerasHub, with their preprocessors, and raw inputs for them."""

import keras
import numpy as np

_WORDS = ["good", "bad", "plot", "film", "naïve", "dull", "fine", "long"]


def _standardize_logits(model, x):
    """Scale and centre the head, so that an untrained model predicts every class."""
    kernel, _ = model.output_dense.get_weights()
    logits = model.predict(x, verbose=0)
    scale = 2 / logits.std(axis=0).mean()
    model.output_dense.set_weights([kernel * scale, -logits.mean(axis=0) * scale])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def make_images(samples=60, seed=0):
    random = np.random.default_rng(seed)
    y = np.arange(samples) % 3
    x = random.integers(0, 130, (samples, 12, 12, 3)) + 120 * np.eye(3)[y][:, None, None]
    return x.astype("uint8"), y


def make_texts(samples=60, seed=0):
    words = np.random.default_rng(seed).choice(_WORDS, (samples, 5))
    return [" ".join(row) for row in words], (words == "good").any(axis=1).astype(int)


def build_image_classifier(side=16):
    import keras_hub

    converter = keras_hub.layers.ResNetImageConverter((side, side), scale=1 / 127.5, offset=-1.0)
    backbone = keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    model = keras_hub.models.ResNetImageClassifier(backbone, 3, preprocessor)
    return _standardize_logits(model, make_images()[0])


def build_segmenter(side=16):
    import keras_hub

    converter = keras_hub.layers.DeepLabV3ImageConverter((side, side), scale=1 / 255)
    encoder = keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
    backbone = keras_hub.models.DeepLabV3Backbone(encoder, "P2", 4, [2])
    preprocessor = keras_hub.models.DeepLabV3ImageSegmenterPreprocessor(converter, True)
    return keras_hub.models.DeepLabV3ImageSegmenter(backbone, 3, preprocessor=preprocessor)


def build_text_classifier():
    import keras_hub

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS]
    tokenizer = keras_hub.models.BertTokenizer(vocabulary)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=8)
    backbone = keras_hub.models.BertBackbone(len(vocabulary), 1, 1, 8, 8, max_sequence_length=8)
    backbone.set_weights([w * (10 if w.ndim > 1 else 1) for w in backbone.get_weights()])
    model = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor)
    return _standardize_logits(model, make_texts()[0])


TASKS = {
    "images": (build_image_classifier, make_images),
    "text": (build_text_classifier, make_texts),
}
