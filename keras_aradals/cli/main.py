"""Parsing a command line, running its command, and reporting its errors in one line."""

import gc
import importlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from absl import flags

from keras_aradals.cli.commands import COMMANDS, REQUIRED, VERBOSE, Flags
from keras_aradals.utils.text import escape_control_characters

# absl takes a whole line of a flag file as one argument, with no quoting or expansion.
_INVALID_LINE_REMEDIES = {
    r"^(?!--?\w+(=|$))|=\s": "Write it as --name=value, with no space around the equals sign.",
    r"\s--?[a-z]": "Put each flag on a separate line.",
    r"\s(#|//)": "Put a comment on a separate line.",
    "^[^=]*=[\"'\u2018\u201c]": "Remove the quotes: a value may hold spaces.",
    r"\s\\$|[,;]$": "Remove the last character: lines need no separator.",
    r"\$[{(A-Z]|%[A-Z]+%": "Write the value out: variables are not expanded.",
}


def _format_overview() -> str:
    lines = [f"  {name:8}{command.summary}" for name, command in COMMANDS.items()]
    hint = "keras-aradals COMMAND --help lists the flags, and --flagfile=FILE reads them."
    return "\n".join(["Usage: keras-aradals COMMAND [--flag=value ...]", "", *lines, "", hint])


def _expand_flag_files(values: flags.FlagValues, arguments: list[str]) -> list[str]:
    try:
        lines = values.read_flags_from_files(arguments)
    except UnicodeDecodeError as error:
        raise ValueError(f"A flag file must be saved as UTF-8. Received: {error}.") from error
    expanded = []
    for line in lines:
        if line not in arguments:
            # Some editors start a file with a byte order mark, and comments may be indented.
            line = line.removeprefix("\ufeff")
            if not line or line.startswith(("#", "//")):
                continue
            for pattern, remedy in _INVALID_LINE_REMEDIES.items():
                if re.search(pattern, line):
                    raise ValueError(f"The flag file's line `{line}` would be misread. {remedy}")
        expanded.append(line)
    return expanded


def parse_flags(name: str, arguments: list[str]) -> dict[str, Any] | None:
    """Return the values of the command's flags, or print its help and return None."""
    if name not in COMMANDS:
        raise ValueError(f"Unknown command {name!r}: use {', '.join(COMMANDS)}.")
    command, values = COMMANDS[name], flags.FlagValues()
    for key, (flag_type, default, text) in (command.flags | {"verbose": VERBOSE}).items():
        required = default is REQUIRED
        text = f"Required. {text}" if required else text
        define = getattr(flags, f"DEFINE_{flag_type}")
        define(key, None if required else default, text, flag_values=values, module_name=name)
    if {"-h", "--help"} & set(arguments):
        print(f"keras-aradals {name}: {command.summary}\n{values.module_help(name)}")
        return None
    _, *unexpected = values([name, *_expand_flag_files(values, arguments)])
    if unexpected:
        raise ValueError(f"Unexpected argument {unexpected[0]!r}. Write flags as --name=value.")
    settings = values.flag_values_dict()
    for key, value in settings.items():
        if str(value).startswith(("--", "['--")):
            raise ValueError(f"--{key} has no value, and would take the next flag as its value.")
    for key, flag in command.flags.items():
        if flag.default is REQUIRED and not settings[key]:
            raise ValueError(f"{name} needs --{key}. {flag.help}")
    return settings


def _format_one_line(message: object) -> str:
    return escape_control_characters(" ".join(str(message).split()))


def _import_quietly(module: str) -> ModuleType:
    """Import a command and its Keras backend. This changes process-wide state."""
    # The imports create a million long-lived objects, which each collection would traverse.
    gc.disable()
    # TensorFlow logs messages to the standard error that no setting disables.
    standard_error = os.dup(2)
    try:
        with Path(os.devnull).open("w") as null_device:
            os.dup2(null_device.fileno(), 2)
        return importlib.import_module(module)
    finally:
        os.dup2(standard_error, 2)
        os.close(standard_error)
        gc.freeze()
        gc.enable()


def main(arguments: list[str], load: Callable[[str], ModuleType] = importlib.import_module) -> int:
    """Run a command line. Return 1 for an error, 130 for an interrupt, or the command's status."""
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(_format_overview())
        return 0
    try:
        settings = parse_flags(arguments[0], arguments[1:])
        if settings is None:
            return 0
        return load(f"keras_aradals.cli.{arguments[0]}").run_command(Flags(**settings)) or 0
    except (flags.Error, ValueError, TypeError, OSError, ImportError) as error:
        print(f"keras-aradals: error: {_format_one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nkeras-aradals: interrupted", file=sys.stderr)
        return 130


def run() -> None:
    """The entry point of `keras-aradals`."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    vars(warnings)["formatwarning"] = lambda message, *_, **__: (
        f"keras-aradals: warning: {_format_one_line(message)}\n"
    )
    sys.exit(main(sys.argv[1:], _import_quietly))
