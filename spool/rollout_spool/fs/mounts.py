"""What is known of the filesystem that a spool lies on, by its type."""

import os

CLOCKS_APART_S = 900.0  # the most by which hosts' clocks may differ, or a timestamp show late

# One clock stamps every file, and opening a file shows its present stamp.
_ONE_CLOCK = {"nfs", "nfs4", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"}
_A_BUCKET = "it is a bucket, which has no hard links and renames by copying"
_UNFIT = {
    "fuse.s3fs": _A_BUCKET,
    "fuse.rclone": _A_BUCKET,
    "fuse.gcsfuse": _A_BUCKET,
    "fuse.seaweedfs": "two hosts can both link to one name, so a request could get two records",
}


def type_at(path: str) -> str:
    import psutil

    real = os.path.join(os.path.realpath(path), "")
    mounts = reversed(psutil.disk_partitions(all=True))  # of two at one place, the later is on top
    above = (mount for mount in mounts if real.startswith(os.path.join(mount.mountpoint, "")))
    nearest = max(above, key=lambda mount: len(mount.mountpoint), default=None)
    return nearest.fstype if nearest else "unknown"


def clock_error_s(kind: str) -> float:
    """CephFS, Lustre and others stamp a file with the writer's clock. GPFS may show that late."""
    return 0.0 if kind in _ONE_CLOCK else CLOCKS_APART_S


def why_unfit(kind: str) -> str | None:
    return _UNFIT.get(kind)
