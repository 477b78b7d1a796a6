"""Where credentials are kept, where they may be sent, and how they stay out of every message."""

from spikeline.secrets.options import LocalSecret, SecretAddress, SentTo, is_reference, references
from spikeline.secrets.redaction import explain, install_log_redaction, redact, redact_bytes, remember
from spikeline.secrets.scope import Scope, Trust
from spikeline.secrets.vault import Vault

__all__ = [
    "LocalSecret",
    "Scope",
    "SecretAddress",
    "SentTo",
    "Trust",
    "Vault",
    "explain",
    "install_log_redaction",
    "is_reference",
    "redact",
    "redact_bytes",
    "references",
    "remember",
]
