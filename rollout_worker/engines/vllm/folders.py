"""Shows vLLM only the files of a checkpoint that we inspected."""

import os

from rollout_spool.files import list_names
from rollout_spool.launch.environment import scratch_folder


def without_rival_files(folder: str) -> str:
    """`folder`, or a folder of links to its files if it also holds Mistral's own format.

    vLLM prefers `consolidated*.safetensors`, and then reads `params.json` in place of the config.
    `save_pretrained` rewrites neither, so they may be the weights from before training.
    """
    names = list_names(folder)
    wanted = [name for name in names if not name.startswith("consolidated")]
    if len(wanted) == len(names):
        return folder
    links = scratch_folder("links-")
    for name in wanted:
        os.symlink(os.path.join(folder, name), os.path.join(links, name))
    return links
