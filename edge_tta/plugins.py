"""Imports what a user names as `package.module:Name`: a method, a task or a model of their own."""

import importlib
import os
import sys

from edge_tta_runtime.errors import InputError


def imported(path: str, noun: str) -> object:
    module, _, name = path.partition(":")
    before, sys.path = sys.path, [*sys.path, os.getcwd()]  # a console script does not look there by itself
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"cannot load the {noun} {path!r}: {error}. Write package.module:Class, and put its folder on PYTHONPATH"
        ) from error
    finally:
        sys.path = before
