"""`python -m tests.nfs_rig`: the one step that needs the network, kept out of the test run."""

import sys

from . import sysroot
from .errors import RigUnavailable

try:
    sysroot.build()
except RigUnavailable as reason:
    sys.exit(str(reason))
print(f"The NFS rig is ready in {sysroot.ROOT}")
