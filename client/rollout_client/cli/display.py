"""What the `rollout-spool` command shows to people."""

import json
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
from rich.console import Console
from rich.text import Text

from rollout_spool.errors import printable
from rollout_spool.fs.layout import Spool
from rollout_spool.queue.roster import Roster
from rollout_spool.records.result import Result

_LOG_EVERY_S = 10.0


def show(as_json: bool, record: Any, text: str) -> None:
    """Print a command's answer. It is flushed, since a Ray pool's driver goes on running."""
    plain = msgspec.to_builtins(record, enc_hook=lambda array: array.tolist())
    print(json.dumps(plain) if as_json else printable(text), flush=True)


def show_result(result: Result) -> None:
    console = Console(highlight=False, soft_wrap=True)
    for prompt, samples in enumerate(result.completions):
        if not samples:
            console.print(Text(f"prompt {prompt}: skipped, as it is too long\n", "bold"))
        for sample, token_ids in enumerate(samples):
            text = result.texts[prompt][sample] if result.texts else str([*map(int, token_ids)])
            logprobs = result.logprobs[prompt][sample]
            heading = (
                f"prompt {prompt}, sample {sample}: {len(logprobs)} tokens, logprob "
                f"{sum(logprobs):.2f}, {result.finish_reasons[prompt][sample]}"
            )
            console.print(Text(heading, "bold"))
            console.print(Text(printable(text) + "\n"))
    footer = f"weights {result.weights_id}, seed {result.seed}, {result.generate_seconds:.2f} s"
    console.print(Text(printable(footer), "dim"))


@contextmanager
def progress(spool: Spool) -> Iterator[None]:
    """On a wait of over a second, tell stderr what the workers are doing."""
    done = threading.Event()
    thread = threading.Thread(target=_report, args=(Roster(spool), done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(1)


def _report(roster: Roster, done: threading.Event) -> None:
    began = time.monotonic()
    console = Console(stderr=True)
    if done.wait(1):
        return
    with console.status("") as spinner:
        while True:
            with suppress(OSError):
                line = f"waiting {time.monotonic() - began:.0f} s: {_workers(roster)}"
                if console.is_terminal:
                    spinner.update(Text(line))
                else:
                    print(line, file=sys.stderr)
            if done.wait(0.5 if console.is_terminal else _LOG_EVERY_S):
                return


def _workers(roster: Roster) -> str:
    live = [worker.status for worker in roster.look() if worker.alive and worker.status]
    if not live:
        return "no worker is alive"
    states = ", ".join(sorted({status.state for status in live}))
    left = sum(status.sequences_left for status in live)
    return printable(f"{len(live)} worker{'s' * (len(live) > 1)} {states}, {left} sequences to go")
