"""One chaos run, from its workers' start to its report."""

import itertools
import os
import random
import signal
import statistics
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any

from rollout_spool.fs.layout import Spool
from rollout_spool.queue import claims, orders
from tests.support import sick
from tests.support.chaos.callers import train, train_on_stream
from tests.support.chaos.faults import LEASE_S, AgentSlot, LocalHost, Slot, names_in
from tests.support.nfs_rig import GuestDown, Rig


def run(
    requests: int,
    seconds: float,
    nfs: str,
    seed: int,
    stream: bool,
    mounts: Sequence[str] = (),
    agents: bool = False,
) -> dict[str, Any]:
    """`mounts` are one empty folder, as several clients of a shared filesystem have it here.

    With `agents`, agent workers play the stream's tasks, and suffer too.
    """
    faults: dict[str, list[float | None]] = defaultdict(list)
    mid_rollout = Counter[str]()  # the faults that struck a busy agent worker
    kinds = ["kill worker", "kill engine", "freeze", "terminate", "fill temp", "clean temp"]
    kinds += ["sick"] * 2
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        rig = stack.enter_context(Rig(scratch, 1024)) if nfs else None
        if rig:
            trainer, root = rig.a, f"{rig.a.mount(nfs)}/spool"
            seen = rig.server, f"{rig.export}/spool", "/run/tmp"
            # The last is alone on its host, which can be crashed or cut off.
            slots = [Slot(g, f"{g.mount(nfs)}/spool", *seen) for g in (rig.a, rig.a, rig.b)]
        else:
            roots = [f"{mount}/spool" for mount in mounts or [scratch]]
            trainer, root = LocalHost(), Spool(roots[0]).root
            seen = trainer, root, scratch
            slots = [
                Slot(trainer, roots[index % len(roots)], *seen)
                for index in range(3 if agents else 4)
            ]
        symptom = ("nan", "add", "step")[seed % 3]
        always_sick = Slot(slots[0].host, slots[0].root, *seen, symptom)
        crew = [AgentSlot(slot.host, slot.root) for slot in (slots[0], slots[2]) if agents]
        if agents:
            trainer.call(os.makedirs, f"{root}/ledger")
        done, healthy = threading.Event(), threading.Semaphore(len(slots) - 1)

        def torment(index: int) -> None:
            dice = random.Random(seed * 100 + index)
            choices = kinds + ["partition", "crash host"] * (rig is not None and index == 2)
            choices = ["kill worker", "freeze", "terminate"] if agents else choices
            while not done.wait(dice.uniform(0.3, 6 if rig else 2) * (1 + 2 * agents)):
                with healthy:  # one worker is always left to do the recovering
                    if (fault := dice.choice(choices)) == "sick":
                        fault += f": {dice.choice(sick.SYMPTOMS)}"
                    faults[fault].append(slots[index].suffer(fault, rig))

        def torment_agents(index: int) -> None:
            dice = random.Random(seed * 100 + 50 + index)
            for fault in itertools.islice(itertools.cycle(AgentSlot.FAULTS), 2 * index, None):
                if done.wait(dice.uniform(2, 20 if rig else 4)):
                    return
                # A short run has few faults, and they must not all miss.
                while not mid_rollout and crew[index].state() != "busy":
                    if done.wait(0.2):
                        return
                if crew[index].suffer(fault):
                    mid_rollout[fault] += 1

        try:
            with ThreadPoolExecutor(len(slots) + len(crew)) as pool:
                tormentors = [pool.submit(torment, index) for index in range(len(slots))]
                tormentors += [pool.submit(torment_agents, index) for index in range(len(crew))]
                try:
                    if stream:
                        flags = ["agents"] * agents
                        outcomes = train_on_stream(trainer, root, *seen[:2], requests, seed, *flags)
                    else:
                        outcomes = trainer.call(train, root, requests, seconds, timeout=3600)
                finally:
                    done.set()
                for tormentor in tormentors:
                    tormentor.result()
            time.sleep(3 * LEASE_S)  # for any duplicate to be run and written
            patient = always_sick.status()
        finally:
            for slot in (*crew, *slots, always_sick):
                with suppress(GuestDown):
                    slot.process.signal(signal.SIGTERM)
                    slot.process.wait()
        left = {
            folder: len(seen[0].call(names_in, f"{seen[1]}/{folder}"))
            for folder in ("requests", "claimed", "results", "refused")
        }
        left["orders"] = seen[0].call(count_orders, seen[1])
        stray = len(seen[0].call(names_in, f"{seen[1]}/progress"))
    return {
        "requests": requests,
        **{"correct": 0, "lost": 0, "corrupt": 0} | outcomes,
        "duplicated": sum(left.values()),
        "progress files left": stray,
        "always sick": {
            "served": patient.served,
            "errors": patient.errors,
            "showed as failed": patient.state == "failed",
        },
        "lease_s": LEASE_S,
        **({"agent faults": dict(mid_rollout)} if agents else {}),
        "faults": {fault: summary(times) for fault, times in sorted(faults.items())},
    }


def count_orders(root: str) -> int:
    return sum(len(claims.all_ids(queue)) for queue in orders.queues(Spool(root)).values())


def summary(times: list[float | None]) -> dict[str, float]:
    timed = [seconds for seconds in times if seconds is not None]
    spread = {"median_s": statistics.median(timed), "max_s": max(timed)} if timed else {}
    return {"count": len(times), "holding_claims": len(timed)} | {
        name: round(value, 2) for name, value in spread.items()
    }
