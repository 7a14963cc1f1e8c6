"""Runs a SavedModel through TensorFlow's C++ loader, as TF Serving does.

Usage: serve.py DIRECTORY X.npy INPUT OUTPUTS, with the input's name, and the outputs' names as
JSON. Strings in X.npy are in hexadecimal. It prints the outputs as JSON. No Python part of
TensorFlow or Keras is imported.
"""

import ctypes
import importlib.util
import json
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

# The numbers of TF_DataType, and the size of a TF_TString.
FLOAT, STRING, STRING_SIZE = 1, 7, 24
C_TYPES = {FLOAT: ctypes.c_float, 9: c_int64, 10: ctypes.c_bool}


class Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


def main(directory, inputs_file, input_name, output_names):
    root = Path(importlib.util.find_spec("tensorflow").origin).parent
    ctypes.CDLL(str(next(root.glob("libtensorflow_framework.*"))), ctypes.RTLD_GLOBAL)
    library = ctypes.CDLL(str(next(root.glob("libtensorflow_cc.*"))), ctypes.RTLD_GLOBAL)

    def call_api(name, *arguments, returns=c_void_p):
        function = getattr(library, f"TF_{name}")
        function.restype = returns
        result = function(*arguments)
        return c_void_p(result) if returns is c_void_p else result

    def check_status():
        if call_api("GetCode", status, returns=c_int):
            sys.exit(call_api("Message", status, returns=c_char_p).decode())

    def get_output(name):
        operation, index = name.split(":")
        return Output(call_api("GraphOperationByName", graph, operation.encode()), int(index))

    status, graph, tags = call_api("NewStatus"), call_api("NewGraph"), (c_char_p * 1)(b"serve")
    x = np.load(inputs_file)
    # The server links the operations of TensorFlow Text.
    text = importlib.util.find_spec("tensorflow_text") if x.dtype.kind == "U" else None
    for file in Path(text.origin).parent.glob("python/ops/_*.so") if text else ():
        call_api("LoadLibrary", bytes(file), status)
        check_status()
    options = call_api("NewSessionOptions")
    session = call_api(
        "LoadSessionFromSavedModel", options, None, directory.encode(), tags, 1, graph, None, status
    )
    check_status()
    shape = (c_int64 * x.ndim)(*x.shape)
    if x.dtype.kind == "U":
        tensor = call_api("AllocateTensor", STRING, shape, x.ndim, c_size_t(STRING_SIZE * x.size))
        for row, value in enumerate(map(bytes.fromhex, x.flat)):
            string = c_void_p(call_api("TensorData", tensor).value + STRING_SIZE * row)
            call_api("StringInit", string)
            call_api("StringCopy", string, value, c_size_t(len(value)))
    else:
        tensor = call_api("AllocateTensor", FLOAT, shape, x.ndim, c_size_t(x.nbytes))
        ctypes.memmove(call_api("TensorData", tensor), x.ctypes.data, x.nbytes)
    feed, results = get_output(input_name), {}
    for key, name in output_names.items():
        result = c_void_p()
        call_api(
            "SessionRun",
            session,
            None,
            byref(feed),
            byref(tensor),
            1,
            byref(get_output(name)),
            byref(result),
            1,
            None,
            0,
            None,
            status,
        )
        check_status()
        data, count = (
            call_api("TensorData", result),
            call_api("TensorElementCount", result, returns=c_int64),
        )
        dtype = call_api("TensorType", result, returns=c_int)
        if dtype == STRING:
            strings = (c_void_p(data.value + STRING_SIZE * row) for row in range(count))
            results[key] = [
                ctypes.string_at(
                    call_api("StringGetDataPointer", string),
                    call_api("StringGetSize", string, returns=c_size_t),
                ).decode()
                for string in strings
            ]
        else:
            results[key] = ctypes.cast(data, POINTER(C_TYPES[dtype]))[:count]
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:4], json.loads(sys.argv[4]))
