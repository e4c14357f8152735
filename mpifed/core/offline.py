"""The user's switch against all downloads."""

import os


def is_offline() -> bool:
    return os.environ.get("MPIFED_OFFLINE", "").lower() not in ("", "0", "false", "no", "off")
