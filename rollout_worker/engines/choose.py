"""Choosing an engine by name."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

from rollout_spool.errors import SetupError
from rollout_spool.launch.settings import WorkerSettings
from rollout_worker.engines.base import Engine

_BUILT_IN = {
    "vllm": "rollout_worker.engines.vllm.engine:VllmEngine",
    "transformers": "rollout_worker.engines.transformers.engine:TransformersEngine",
}
_HOW_TO_INSTALL = {
    "vllm": "run `rollout-spool setup`, or set `python` to an interpreter that has it",
    "transformers": "install rollout-spool with its [transformers] extra, or run "
    "`rollout-spool setup` for vLLM",
}


def create_engine(settings: WorkerSettings) -> tuple[Engine, str]:
    """The engine that the settings ask for, and why it is that one."""
    name, reason = _choose() if settings.engine == "auto" else (settings.engine, "it was asked for")
    if name in _BUILT_IN and find_spec(name) is None:
        raise SetupError(f"{name} is not installed for this Python: {_HOW_TO_INSTALL[name]}")
    module, _, attribute = _BUILT_IN.get(name, name).partition(":")
    with _collector_paused():
        kind = getattr(import_module(module), attribute)
    if not (isinstance(kind, type) and issubclass(kind, Engine)):
        raise SetupError(f"{name} is not a subclass of rollout_worker.Engine")
    if settings.quantization and not kind.can_quantize:
        raise SetupError(f"the {name} engine cannot quantize weights; `quantization` needs vLLM")
    return kind(settings), reason


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Imports make objects that last, and visiting them all would take a third of torch's start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _choose() -> tuple[str, str]:
    if find_spec("vllm") is None:
        return "transformers", "auto: vLLM is not installed; `rollout-spool setup` installs it"
    with _collector_paused():
        from vllm.platforms import current_platform  # a broken vLLM is an error, not a reason

    if not current_platform.device_type:
        return "transformers", "auto: vLLM is installed, but finds no device that it supports"
    return "vllm", f"auto: vLLM is installed and supports this {current_platform.device_type}"
