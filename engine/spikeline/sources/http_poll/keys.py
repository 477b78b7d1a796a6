"""Swaps the keys in an API's URL, headers and body with references to the vault, and back."""

import re
from typing import Any
from urllib.parse import quote, unquote, unquote_plus, urlsplit

from spikeline.core.masking import mask_text
from spikeline.outbound.client import basic_authorization
from spikeline.secrets import Vault, is_reference
from spikeline.sources.api_keys import REFERENCE, Swap, address_of, collector, keeper, revealer, swap_in_json
from spikeline.sources.http_poll.config import HttpPollConfig

_KEY_IN_PATH = re.compile(r"/(?:api[_-]?key|key|token|secret)[/=](?=[^/]*[0-9])[^/]{16,}", re.IGNORECASE)


async def protected(config: HttpPollConfig, vault: Vault) -> HttpPollConfig:
    """The config with a reference in place of each key, tied to the URL's origin."""
    keep = keeper(vault, await address_of(config.url, vault), config.not_secret)
    config = _without_userinfo(config)
    if not is_reference(config.url) and "path" not in config.not_secret and _has_key_in_path(config.url):
        config = config.model_copy(update={"url": await vault.keep_address(config.url.strip())})
    return await _swapped(config, keep)


async def revealed(config: HttpPollConfig, vault: Vault) -> HttpPollConfig:
    """The config as it is sent. Never store or show it."""
    url = await address_of(config.url, vault)
    return await _swapped(config.model_copy(update={"url": url}), revealer(vault, url))


async def shown(config: HttpPollConfig) -> str:
    """The values in a protected config that `not_secret` names, a line for each."""
    values = [config.url.partition("?")[0]] if "path" in config.not_secret else []
    await _swapped(config, collector(values, config.not_secret))
    return "\n".join(values)


def key_parameters(url: str) -> set[str]:
    """The names in a protected URL's query that hold references."""
    pairs = (pair.partition("=") for pair in urlsplit(url).query.split("&"))
    return {name for name, _, value in pairs if REFERENCE.fullmatch(unquote_plus(value))}


def _has_key_in_path(url: str) -> bool:
    """Only a well-known form of token, or a value after a name such as `key`. Any other may be an id."""
    base = url.partition("?")[0]
    return mask_text(base) != base or bool(_KEY_IN_PATH.search(base))


def _without_userinfo(config: HttpPollConfig) -> HttpPollConfig:
    parts = urlsplit(config.url.strip())
    if "@" not in parts.netloc:
        return config
    basic = basic_authorization(unquote(parts.username or ""), unquote(parts.password or ""))
    changes: dict[str, Any] = {"url": parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()}
    if config.credential_header.lower() == "authorization":
        changes["credential"] = basic
    else:
        changes["headers"] = config.headers | {"Authorization": basic}
    return config.model_copy(update=changes)


async def _swapped(config: HttpPollConfig, swap: Swap) -> HttpPollConfig:
    # A fragment is never sent.
    base, mark, query = config.url.strip().partition("#")[0].partition("?")
    body = config.body
    changes = {
        "url": base + mark + await _in_form(query, swap),
        "headers": await swap_in_json("", config.headers, swap),
        "body": await (_in_form(body, swap) if isinstance(body, str) else swap_in_json("", body, swap)),
        "credential": await swap("credential", config.credential) if config.credential else None,
    }
    return config.model_copy(update=changes)


async def _in_form(form: str, swap: Swap) -> str:
    """Every other byte stays as it was written, since a signature may cover it."""
    pairs = []
    for pair in form.split("&"):
        name, equals, written = pair.partition("=") if "=" in pair else ("", "", pair)
        # A plus sign in a key is one of its characters, and not a space.
        value = unquote(written)
        swapped = await swap(unquote_plus(name), value)
        pairs.append(pair if swapped == value else name + equals + quote(swapped, safe=":"))
    return "&".join(pairs)
