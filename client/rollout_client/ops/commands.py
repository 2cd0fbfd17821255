"""The commands that this package adds to `rollout-spool`."""

from collections.abc import Callable

from rollout_client.ops.doctor.command import doctor
from rollout_client.ops.gc import gc
from rollout_client.ops.metrics import metrics
from rollout_client.ops.status import status
from rollout_client.ops.top import top

COMMANDS: tuple[Callable[..., None], ...] = (status, top, metrics, doctor, gc)
