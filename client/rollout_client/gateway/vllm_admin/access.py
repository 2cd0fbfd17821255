"""Who may call without a key. Decisions only: no I/O."""

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from rollout_client.openai.errors import HttpError


@dataclass(frozen=True)
class Access:
    address: str  # that the gateway listens on
    key_was_given: bool
    allow_keyless: bool

    @property
    def keyless(self) -> bool:
        return self.allow_keyless or (_is_loopback(self.address) and not self.key_was_given)

    def refuse_web_pages(self, headers: Mapping[str, str]) -> None:
        """Any page can have a browser call loopback, and can point its own host name at that."""
        marked = "origin" in headers or "sec-fetch-site" in headers
        if marked or headers.get("user-agent", "").startswith("Mozilla/"):
            raise HttpError(403, "forbidden", "a browser cannot call the gateway without a key")
        if not (self.allow_keyless or _is_loopback(_host_name(headers.get("host", "")))):
            message = "without a key, call the gateway as localhost or by its loopback address"
            raise HttpError(403, "forbidden", message)


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
