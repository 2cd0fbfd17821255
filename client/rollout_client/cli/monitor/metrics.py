"""`rollout-spool metrics`: Prometheus metrics, on stdout, in a text file or on a loopback port."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from rollout_client.cli import units
from rollout_client.cli.reporting import SpoolOption, reporting
from rollout_spool.errors import SetupError
from rollout_spool.fs.layout import Spool

_LOOPBACK = "127.0.0.1"


def metrics(
    spool: SpoolOption,
    file: Annotated[
        Path | None, typer.Option(help="Write here, for node_exporter's textfile collector.")
    ] = None,
    every: Annotated[
        str | None, typer.Option(help="Write the file again and again, as in 15s.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(help=f"Serve on this port of {_LOOPBACK}. 0 takes a free one.")
    ] = None,
) -> None:
    """Print Prometheus metrics, write them to a file, or serve them."""
    import prometheus_client as prometheus  # only here, so that other commands start sooner

    from rollout_client.cli.monitor.collector import SpoolCollector

    with reporting(as_json=False):
        every_s = None if every is None else units.seconds("--every", every)
        if every_s is not None and (file is None or not 1 <= every_s <= 86400):
            raise SetupError("--every needs --file, and must be from 1s to 1d")
        if port is not None and not 0 <= port <= 65535:
            raise SetupError("--port must be from 0 to 65535")
        if port is not None and file is not None:
            raise SetupError("give either --port or --file")
        registry = prometheus.CollectorRegistry()
        registry.register(SpoolCollector(Spool(spool, create=False)))
        if port is not None:
            try:
                server, thread = prometheus.start_http_server(port, _LOOPBACK, registry)
            except OSError as error:
                raise SetupError(f"cannot listen on port {port}: {error}") from None
            print(f"serving http://{_LOOPBACK}:{server.server_port}/metrics", flush=True)
            thread.join()
        elif file is None:
            sys.stdout.buffer.write(prometheus.generate_latest(registry))
        while file is not None:
            try:
                prometheus.write_to_textfile(str(file), registry)  # by rename, so it is whole
            except OSError as error:
                raise SetupError(f"cannot write {file}: {error.strerror}") from None
            if every_s is None:
                return
            time.sleep(every_s)
