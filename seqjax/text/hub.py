"""Fetching files from the Hugging Face hub."""

import re
from collections.abc import Sequence

from seqjax import console, files
from seqjax.errors import UserError


def is_hub_id(name: str) -> bool:
    """Whether `name` has the form owner/model, and does not look like a mistyped local path."""
    parts = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", name)
    is_file = name.endswith((".json", ".model"))
    return parts is not None and not is_file and not files.Path(parts[1]).exists()


def download(hub_id: str, patterns: Sequence[str]) -> files.Path:
    """The cached folder that holds the repository's files matching `patterns`."""
    import huggingface_hub.utils

    if not console.shows_bars():
        huggingface_hub.utils.disable_progress_bars()
    try:
        return files.Path(huggingface_hub.snapshot_download(hub_id, allow_patterns=list(patterns)))
    except Exception as error:  # Which classes it raises depends on the hub's HTTP client.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f'"{hub_id}" is no local path, and could not be fetched from the Hugging Face hub: '
            f"{cause}\nCheck the name and the network, or give the path of a downloaded folder."
        ) from error
