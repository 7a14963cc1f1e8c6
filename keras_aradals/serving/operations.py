"""The operations that a stock CPU build of TensorFlow Serving can run.

Its `model_servers/BUILD` links TensorFlow's core, TensorFlow Text and the inference operations of
Decision Forests. It has no Python, and its `main.cc` turns XLA off unless a flag turns it on.
"""

import re
import warnings
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

# The newer operations of TensorFlow Text have a prefix. The others are matched by name.
_LINKED_LIBRARIES = re.compile(
    r"TFText>\w+|SimpleML\w+|Sentencepiece\w*Op|SentenceFragments(V2)?|CaseFoldUTF8"
    r"|NormalizeUTF8(WithOffsetsMap)?|FindSourceOffsets|FastBertNormalize|RegexSplitWithOffsets"
    r"|(FastWordpiece|Wordpiece|SplitMerge|UnicodeScript|Whitespace)TokenizeWithOffsets"
    r"|PhraseTokenize|TokenizerFromLogits|ConstrainedSequence|MaxSpanningTree|RougeL"
)
# TensorFlow guarantees that a SavedModel loads in the version that wrote it and in later ones.
MIN_SERVER_VERSION = ".".join(tf.__version__.split(".")[:2])
_PYTHON = re.compile(r"PyFunc|PyFuncStateless|EagerPyFunc")
_GPU_ONLY = re.compile(r"Cudnn\w+|Nccl\w+|CTCLossV2|GenerateBoundingBoxProposals|I?R?FFTND")
_CHANNELS_LAST_ONLY = re.compile(r"\w*Conv[23][Dd]\w*|(Max|Avg)Pool\w*")


def adapt_to_server(directory: Path) -> None:
    """Turn off forced XLA compilation, and refuse operations that the server cannot run."""
    file = directory / "saved_model.pb"
    saved = SavedModel.FromString(file.read_bytes())
    graph = saved.meta_graphs[0].graph_def
    functions = list(graph.library.function)
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    # This undoes `jit_compile=True`, which Keras sets for every grouped convolution, among others.
    if compiled := [item for item in (*functions, *nodes) if "_XlaMustCompile" in item.attr]:
        for item in compiled:
            del item.attr["_XlaMustCompile"]
        file.write_bytes(saved.SerializeToString())
    function_names = {function.signature.name for function in functions}
    for node in nodes:
        if node.op not in function_names and (reason := _get_rejection_reason(node)) is not None:
            raise ValueError(
                "A stock CPU build of TensorFlow Serving must be able to run the model. "
                f"Received: the operation {node.op} at `{node.name}`. {reason}"
            )
    if any(node.op.startswith("Xla") for node in nodes):
        warnings.warn(
            "The export holds XLA operations, so start the server with "
            "--xla_cpu_compilation_enabled=true. On JAX this comes from custom layers: "
            "export with KERAS_BACKEND=tensorflow for a model that needs no flag.",
            stacklevel=3,
        )


def _get_rejection_reason(node: Any) -> str | None:
    if _PYTHON.fullmatch(node.op):
        return (
            "It calls Python, which the server does not have. Replace `tf.numpy_function` or "
            "`tf.py_function` with `keras.ops`."
        )
    if _GPU_ONLY.fullmatch(node.op):
        return "It runs only on a GPU. Replace it with a Keras layer or with `keras.ops`."
    layout = node.attr["data_format"].s if "data_format" in node.attr else b""
    if _CHANNELS_LAST_ONLY.fullmatch(node.op) and layout.startswith(b"NC"):
        return "It takes the channels first, which its plain CPU form cannot. Put them last."
    is_core = hasattr(tf.raw_ops, node.op) or node.op.startswith("Xla")
    if not is_core and not _LINKED_LIBRARIES.fullmatch(node.op):
        return "It is from a library that the server does not link. Replace it with `keras.ops`."
    return None
