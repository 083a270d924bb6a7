"""The `edge-tta` command. A subcommand's module is imported only when it runs, since imports count as memory."""

import errno
import importlib
import logging
import os
import sys
from typing import Any

import click

# NumPy's BLAS would start a thread and a buffer for each core, and nothing here gives it enough work to use them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

_COMMANDS = {
    "export": "Turn a trained model into a bundle that can adapt.",
    "run": "Predict and adapt on a video, a camera or images.",
    "serve": "Answer pictures that are posted over HTTP, and adapt on them.",
    "profile": "Measure memory and speed under one ceiling or several.",
    "eval": "Compare methods on a shifted stream.",
    "inspect": "Describe a bundle.",
    "fold": "Write an ONNX file with what has been learnt among its weights.",
    "demo": "Show frozen beside adapted on a clip that turns foggy.",
}
_INTERRUPTED = 130
_WORKSTATION_PACKAGES = {"torch", "torchvision", "timm", "onnx", "onnxscript", "scipy", "transformers", "safetensors"}


def _shared_flags() -> list[click.Option]:
    def remember(context: click.Context, option: click.Parameter, value: bool) -> None:
        if value:
            context.meta[f"edge_tta.{option.name}"] = True
            logging.getLogger("edge_tta").setLevel(logging.DEBUG if option.name == "debug" else logging.WARNING)

    flags = {"--debug": "Log more, and show a traceback on failure.", "--quiet": "Show only warnings and errors."}
    return [
        click.Option([flag], is_flag=True, expose_value=False, callback=remember, help=text)
        for flag, text in flags.items()
    ]


def _import_random_without_openssl() -> None:
    """`numpy.random` imports `secrets`, which maps 4MiB of OpenSSL for hashes that nothing here computes."""
    if "hashlib" in sys.modules or "_hashlib" in sys.modules:
        return
    sys.modules["_hashlib"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("numpy.random")
    finally:
        for name in ("_hashlib", "hashlib", "hmac", "secrets"):  # whoever imports them next gets them whole
            sys.modules.pop(name, None)


def _explain(error: Exception) -> tuple[str, int]:
    from edge_tta_runtime.errors import EdgeTTAError

    if isinstance(error, EdgeTTAError):
        return str(error), error.exit_status
    if isinstance(error, ModuleNotFoundError) and error.name in _WORKSTATION_PACKAGES:
        return f"this needs {error.name}, which the base install leaves out. Install edge-tta[export]", 2
    if isinstance(error, MemoryError):
        return "the machine ran out of memory. Set --memory to what it can spare", 3
    if isinstance(error, OSError) and error.errno in (errno.EPIPE, errno.ENOSPC):
        return f"cannot write the output: {error.strerror}", 1
    return f"{type(error).__name__}: {error}. Run again with --debug to see where", 1


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        if cmd_name == "run":
            _import_random_without_openssl()
        command = importlib.import_module(f"{__name__}.{cmd_name}").command
        taken = {parameter.name for parameter in command.params}
        command.params += [flag for flag in _shared_flags() if flag.name not in taken]
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        from ..io.progress import logging_to_terminal
        from ..io.redaction import redact

        with logging_to_terminal():
            try:
                return super().invoke(ctx)
            except click.ClickException as error:
                error.message = redact(error.message)  # type: ignore[misc]
                raise
            except click.exceptions.Exit, click.Abort:
                raise
            except KeyboardInterrupt:
                message, status = "interrupted", _INTERRUPTED
            except Exception as error:
                message, status = _explain(error)
                if ctx.meta.get("edge_tta.debug"):
                    import traceback

                    click.echo(redact(traceback.format_exc()), err=True, nl=False)
            logging.getLogger("edge_tta").error("%s", message)
        sys.exit(status)


@click.group(cls=_Commands, params=[*_shared_flags()], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="edge-tta")
def main() -> None:
    """Adapt a vision model to the video that it sees, under a memory ceiling.

    Exit status: 0 done, 2 wrong usage or input, 3 the ceiling cannot be met, 1 anything else.
    """
