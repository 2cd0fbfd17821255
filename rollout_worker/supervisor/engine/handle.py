"""One engine process and all that it spawns, as the supervisor holds it."""

import logging
import os
import selectors
import shutil
import signal
import subprocess
import threading
from collections import deque
from contextlib import ExitStack, suppress
from subprocess import PIPE

import msgspec

from rollout_spool.fs.files import nonce
from rollout_spool.launch import environment, host_folders
from rollout_spool.launch.gpus import GpuReservation
from rollout_spool.launch.host_folders import FolderLock
from rollout_spool.launch.settings import WorkerSettings
from rollout_worker import ipc
from rollout_worker.supervisor.engine.pipes import Pipes

log = logging.getLogger("engine")  # for what the engine prints
_own_log = logging.getLogger(__name__)

# The guard leads the engine's process group. When the supervisor's end of its pipe closes, even by
# kill -9, it kills the group: this works when the engine is too stuck to run any code of its own.
# The folder is removed by a second process outside the group, once the guard is dead.
_GUARD = ["/bin/sh", "-c", "trap '' TERM INT HUP; read _; kill -KILL 0"]
_SWEEPER = ["/bin/sh", "-c", "trap '' TERM INT HUP; read _; rm -rf -- \"$1\"", "sweeper"]


class EngineLauncher:
    """Works out once how to start an engine, so that a bad setting is reported at once."""

    def __init__(self, settings: WorkerSettings, selector: selectors.BaseSelector) -> None:
        self.settings, self.selector = settings, selector
        self.python = environment.engine_python(settings)
        self.env = environment.engine_environment(settings, self.python, os.environ)
        self.gpus = GpuReservation(settings, self.env)
        self.env |= self.gpus.env
        if self.gpus.env:
            _own_log.info("took CUDA_VISIBLE_DEVICES=%s", self.env["CUDA_VISIBLE_DEVICES"])
        if self.gpus.warning:
            _own_log.warning("%s", self.gpus.warning)
        self.code_digest = ipc.code_digest()

    def keep_to(self, engine: str) -> None:
        """`auto` chooses once. Else a worker that lost its GPU would come back on the CPU."""
        if self.settings.engine == "auto":
            self.settings = msgspec.structs.replace(self.settings, engine=engine)

    def launch(self) -> "EngineHandle":
        return EngineHandle(self)

    def make_scratch(self) -> tuple[FolderLock, dict[str, str]]:
        """A private temporary folder, and the environment that uses it."""
        parent = environment.temp_folder(self.settings)
        held = host_folders.hold(scratch := host_folders.path_of(parent, "engine", nonce()))
        # TMPDIR itself must outlast the engine: torch keeps compiled kernels there for the next.
        return held, self.env | environment.lend_code(scratch, self.env) | {"TMPDIR": parent}


class EngineHandle:
    def __init__(self, launcher: EngineLauncher) -> None:
        self._output: deque[str] = deque(maxlen=40)
        self._scratch, env = launcher.make_scratch()
        with ExitStack() as unless_started:
            unless_started.enter_context(self._scratch)
            unless_started.callback(shutil.rmtree, self._scratch.path, ignore_errors=True)
            self._guard = subprocess.Popen(_GUARD, stdin=PIPE, stdout=PIPE, process_group=0)
            unless_started.callback(self._guard.communicate)
            sweeper = [*_SWEEPER, self._scratch.path]
            self._sweeper = subprocess.Popen(sweeper, stdin=self._guard.stdout, process_group=0)
            unless_started.pop_all()
        (their_in, our_out), (our_in, their_out) = os.pipe(), os.pipe()
        self._pipes = Pipes(launcher.selector, our_in, our_out)
        arguments = [str(their_in), str(their_out), launcher.code_digest]
        try:
            self._process = subprocess.Popen(
                [launcher.python, "-m", "rollout_worker.runner", *arguments],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=(their_in, their_out),
                process_group=self._guard.pid,
            )
        except OSError:
            self._pipes.close()
            self._end_group()
            raise
        finally:
            os.close(their_in)
            os.close(their_out)
        self.pid = self._process.pid
        # On a thread, so that the engine never waits for the supervisor in order to print.
        self._logger = threading.Thread(target=self._log_output, daemon=True)
        self._logger.start()
        self._pipes.write(msgspec.json.encode(launcher.settings) + b"\n")

    def send(self, command: ipc.Command) -> None:
        self._pipes.write(ipc.frame(command))

    def receive(self) -> list[ipc.Event]:
        """What the engine has said since the last call. Once it has ended, the last is `Died`."""
        if self._pipes.at_end:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.1)
        if (status := self._process.poll()) is None:
            return self._pipes.events()
        self._pipes.read()
        self._logger.join(0.5)  # a forked child of the engine may be holding the pipe open
        how = f"exited with status {status}"
        if status < 0:
            how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        failure = ipc.Failure("engine_crashed", f"the engine {how}", self.output_tail())
        return [*self._pipes.events(), ipc.Died(failure)]

    def dump_stacks(self) -> None:
        self._process.send_signal(signal.SIGUSR1)

    def output_tail(self) -> str:
        return "\n".join(self._output.copy())

    def stop(self, patience_s: float = 0.0) -> None:
        """Let the engine close for `patience_s`, then kill whatever is left of its group."""
        self._pipes.close_commands()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience_s)
        self._end_group()
        self._pipes.close()
        with suppress(subprocess.TimeoutExpired):  # one stuck in a driver cannot be waited out
            self._process.wait(30)

    def _end_group(self) -> None:
        if self._guard.returncode is None:  # not yet reaped, so its id is still our group's
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
            self._sweeper.wait()
            self._scratch.close()

    def _log_output(self) -> None:
        output = self._process.stdout
        assert output
        with output:
            while line := output.readline(10_000):
                self._output.append(line.decode(errors="replace").rstrip())
                log.info("%s", self._output[-1])
