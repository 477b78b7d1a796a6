"""The rules that find secrets in text, as RE2 substitutions. Python and DuckDB both run this one list, in order.

RE2 takes linear time, but has no lookahead. So an exception is a rule too: it inserts EXEMPT, a Unicode
noncharacter (shown here as |) that stops the later rules from matching. The last rule removes it.

    page_token=abc&token=xyz  ->  page_token|=abc|&token=xyz  ->  page_token=abc&token=***

The rules for JSON text never consume a bare double quote that delimits a string, so the JSON stays valid.
A text that was shortened ends in an ellipsis, and the rules also match a secret that is cut off there.
"""

from functools import cache
from typing import NamedTuple

from spikeline.core.masking.names import (
    CONTAINER_NAME,
    CREDENTIAL_NAME,
    HARMLESS_NAME,
    HARMLESS_VALUE,
    PASSWORD_NAME,
    PASSWORD_WORD,
)

MASK = "***"
EXEMPT = "\ufdd0"
MAX_MASKED_NESTING = 8
CUT_LENGTHS = (200, 500)
"""An event's type and key are cut to these lengths with no ellipsis, so such a text may end inside a secret."""


class Rule(NamedTuple):
    pattern: str
    replacement: str


# Each token's prefix, the characters that follow it, and the least number of those.
_TOKEN_FORMS = (
    (r"eyJ[\w-]{8,}\.", r"[\w.-]", 8),  # JWT
    ("AKIA|ASIA|ABIA|ACCA", "[A-Z0-9]", 16),  # AWS
    (r"AIza|ya29\.|GOCSPX-", r"[\w-]", 24),  # Google
    ("gh[pousr]_|github_pat_", r"\w", 20),  # GitHub
    ("gl(?:pat|dt|rt|ptt|cbt|oas)-", r"[\w-]", 16),  # GitLab
    ("xox[abceprs]-|xapp-", r"[\w-]", 10),  # Slack
    ("[sr]k_(?:live|test)_|whsec_", r"[\w+/=]", 10),  # Stripe
    ("sk-(?:ant|proj|svcacct|admin|or|live|test)-", r"[\w-]", 16),  # Anthropic, OpenAI
    ("sk-|hf_|npm_|gsk_|do[opr]_v1_|shp(?:at|ss|ca|pa)_|lin_api_", "[A-Za-z0-9]", 30),
    (r"SG\.[\w-]{16,}\.", r"[\w-]", 16),  # SendGrid
    (r"hv[sb]\.", r"[\w-]", 24),  # HashiCorp Vault
    ("pypi-AgE|glsa_|glc_|sntry[su]_|dckr_pat_|sb_secret_|ATATT3|NRAK-|AGE-SECRET-KEY-", r"[\w+/=-]", 20),
    ("(?:bot)?[0-9]{8,10}:AA", r"[\w-]", 30),  # Telegram
)
_GENERATED_TOKEN = r"[0-9a-f]{48}\b"  # Spikeline's admin and ingest tokens. No common hash has this length.
_WEBHOOK_PATH = (
    r"hooks\.slack\.com\\?/(?:services|workflows|triggers)|discord(?:app)?\.com\\?/api\\?/webhooks"
)

_WORD_START = r"(\b|_|\\[nrt]|%[0-9A-F]{2})"
_URL_START = r":\\*/\\*/"
_ESCAPE = r'\\[^"nrt\s]'
_VALUE_CHARACTER = rf'(?:[^\s"\\{EXEMPT}]|{_ESCAPE})'
_BARE_VALUE = rf"""(?:[^\s"'\\{EXEMPT}]|{_ESCAPE})(?:{_VALUE_CHARACTER}*[^\s"'\\,;)\]}}{EXEMPT}])?"""
_VALUE_END = rf"""[.,;:)\]}}']*(?:[\s"{EXEMPT}]|\\[nrt"]|$)"""
_PLAIN_WORD = "(?-i:[A-Za-z][a-z_'-]{0,14}|[A-Z]{1,5})"
_ASSIGNMENT = "(?: ?= ?|%3D| => )"
_LABEL = ": {1,8}"


@cache
def text_rules(*, json: bool = False) -> tuple[Rule, ...]:
    """With `json`, for the text of a whole JSON document. Otherwise for any text, which may quote JSON."""
    return (
        *_private_keys_and_tokens(),
        *_url_passwords(),
        *_headers(),
        *_harmless_pairs(),
        *_quoted_pairs(json),
        *_bare_pairs(),
        Rule(EXEMPT, ""),
    )


@cache
def detector() -> str:
    """A pattern that matches wherever a rule might mask something, so that clean text needs only one scan."""
    return "|".join(f"(?:{rule.pattern})" for rule in text_rules() if MASK in rule.replacement)


@cache
def rough_detector() -> str:
    """Matches wherever `detector` does, and at any mention of a credential. It is far quicker to compile."""
    unnamed = [
        rule for rule in text_rules() if MASK in rule.replacement and PASSWORD_WORD not in rule.pattern
    ]
    return "|".join([f"(?i:{CREDENTIAL_NAME}|identified by)", *(f"(?:{rule.pattern})" for rule in unnamed)])


def _masking(kept: str, secret: str, kept_after: str = "") -> Rule:
    return Rule(f"(?i)({kept})(?:{secret})({kept_after})", rf"\1{MASK}\2")


def _exempting(before: str, after: str) -> Rule:
    return Rule(f"(?i)({before})({after})", rf"\1{EXEMPT}\2")


def _private_keys_and_tokens() -> list[Rule]:
    key_label = "[A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    key_body = r"(?:[A-Za-z0-9+/=\s:,]|\\+[nr/]|-[A-Za-z0-9])*"
    forms = [f"(?:{prefix})(?:{body}{{{least},}}|{body}{{4,}}…)" for prefix, body, least in _TOKEN_FORMS]
    return [
        Rule(f"-----BEGIN {key_label}{key_body}(?:-----END {key_label})?", MASK),
        Rule(f"{_WORD_START}(?:{'|'.join([*forms, _GENERATED_TOKEN])})", rf"\1{MASK}"),
        _masking(rf"(?:{_WEBHOOK_PATH})\\?/", r"(?:[\w/-]|\\/)+"),
    ]


def _url_passwords() -> list[Rule]:
    user = rf"""[^\s"\\:/\[{EXEMPT}]*"""
    # A pasted password may hold an @ of its own, so it runs to the last one before the host.
    password = rf"""{_VALUE_CHARACTER}+?(?:@[^\s"\\@?,]*)*"""
    return [
        _exempting(_URL_START, rf"{user}:[0-9]+(?:[/?,;)…]|\\/)|(?-i:USER:PASSWORD@)"),
        _masking(f"{_URL_START}{user}:", password, "@|…"),
        _masking(_URL_START, r"[\w-]{24,}", "@"),  # A key in place of the user, as in Sentry's addresses.
        _masking(r"%3A%2F%2F[\w.-]*%3A", r"[\w.%~-]+?", "%40"),
        _masking(r"\b[\w.-]+:", f"{_VALUE_CHARACTER}+", r"@tcp\("),  # Go's MySQL driver.
        _masking(r"jdbc:oracle:\w+:\w+/", f"{_VALUE_CHARACTER}+", "@"),
        _masking(r"""\bcurl\b[^"\n]* (?:-u|--user) '?[\w.@-]*:""", _BARE_VALUE),
        _masking(r"(?:[?&]|\\u0026)(?:sig|[\w-]*signature)=", r"[\w%+/=-]{16,}"),
    ]


def _headers() -> list[Rule]:
    scheme = r"(?:bearer|basic|digest|negotiate|ntlm|token|api-?key|bot|oauth|splunk|ssws|aws4-[\w-]+)"
    parameters = rf"(?:,? [\w-]+={_BARE_VALUE})*"
    cookie = rf"[\w.-]+={_VALUE_CHARACTER}*"
    return [
        _masking(r"authorization(?: ?[:=] ?\[?| )", rf"{scheme} +[\w-]+={_BARE_VALUE},{parameters}"),
        _masking(r"authorization ?[:=] ?\[?", f"{scheme} +{_BARE_VALUE}"),
        _masking(r"cookies? ?[:=] ?\[?", f"(?:{cookie}; )*{cookie}"),
        _exempting(r"\b(?:bearer|basic)", rf""" {_PLAIN_WORD}(?:{_VALUE_END}|=\\?"|:)"""),
        _masking(r"bearer(?: |%20)", r"[\w.~+/=%-]{6,}"),
        _masking(r"\b(?-i:Basic) ", r"[A-Za-z0-9+/]{11,}=*"),
    ]


def _harmless_pairs() -> list[Rule]:
    separator = rf"(?:{_ASSIGNMENT}|: ?)"
    quote = r"""\\*["']"""
    value = rf"(?:{quote}(?:{HARMLESS_VALUE})?{quote}|(?:{HARMLESS_VALUE}){_VALUE_END})"
    return [
        _exempting("", r"(?:[&;,]|\\u0026|%26)[\w.-]+(?:=|%3D)"),  # The next pair ends a bare value.
        _exempting(HARMLESS_NAME, ""),
        _exempting(r"\b(?:old)?pwd", r"=\\?/"),  # The working directory.
        _exempting(CREDENTIAL_NAME, rf"(?:{quote})?{separator}{value}"),
        _exempting(CREDENTIAL_NAME, r"= [\w.-]+="),  # An empty value, and then the next pair.
    ]


def _quoted_pairs(json: bool) -> list[Rule]:
    # Each spelling of a quote, and one character of the string inside it.
    double = '"', r'(?:[^"\\]|\\.)'
    single = "'", r"""(?:[^'"\\]|\\.)""" if json else r"(?:[^'\\]|\\.)"
    escaped = r'\\"', r'(?:[^"\\]|\\[^"\\]|\\\\(?:[^"\\]|\\.))'
    escaped_again = r'(?:\\\\)+\\"', r'[^"\\]'
    rules = []
    for quote, character in (double, single, escaped, escaped_again):
        string = f"{quote}{character}*(?:{quote})?"
        # {"password": ...}, and {"name": "password", "value": ...}
        colon = rf"(?:\s*,\s*{quote}value{quote})?\s*(?::|=>)\s*"
        masked = rf"\1\2\3\2{MASK}\2"
        rules.append(
            Rule(rf"(?i)({CREDENTIAL_NAME})({quote})({colon})(?:{string}|-?[0-9][0-9.e+-]*)", masked)
        )
        rules.append(Rule(f"(?i)({CONTAINER_NAME})({quote})({colon}){_container(quote, character)}", masked))
        if quote == '"':
            # [["Authorization", ...], ...]
            pair = rf'(?:\[|\],)\s*\[\s*"[\w-]*{CREDENTIAL_NAME}"\s*,\s*"'
            rules.append(_masking(pair, f"{character}+"))
        if not (json and quote == '"'):
            before = (
                rf"{CREDENTIAL_NAME}(?:{_ASSIGNMENT}|: ?)\[?b?|(?:--password|identified by) |(?-i:PASSWORD )"
            )
            rules.append(_masking(f"(?:{before}){quote}", f"{character}+"))
    return rules


def _container(quote: str, character: str) -> str:
    """An object or a list. RE2 cannot count brackets, so each level of nesting is spelt out."""
    item = rf"""{quote}{character}*{quote}|[^"'\\\[\]{{}}]|\\[nrt]"""
    nested = rf"[\[{{](?:{item})*[\]}}…]"
    for _ in range(MAX_MASKED_NESTING - 1):
        nested = rf"[\[{{](?:{item}|{nested})*[\]}}…]"
    return nested


def _bare_pairs() -> list[Rule]:
    return [
        _masking(f"{CREDENTIAL_NAME}{_ASSIGNMENT}", _BARE_VALUE),
        _masking(rf"<(?:[\w:-]*{CONTAINER_NAME})(?: [^<>\x22]*)?>", rf'(?:[^<"\\]|{_ESCAPE})+', r"<\\?/|…"),
        _masking(rf"--[\w-]*{CONTAINER_NAME} ", rf"\w{_VALUE_CHARACTER}*"),
        _masking(f"{PASSWORD_NAME}:", rf"\[?\w{_BARE_VALUE}"),
        # After a colon, a word is a password if nothing follows it, and otherwise the start of a sentence.
        _masking(f"{PASSWORD_NAME}{_LABEL}", _PLAIN_WORD, r'[,}\r\n"]|\\[nr"]|$| \w+[:=]'),
        _exempting(CREDENTIAL_NAME, rf"{_LABEL}(?:{_PLAIN_WORD}{_VALUE_END}|{_VALUE_CHARACTER}+: )"),
        _masking(f"{CREDENTIAL_NAME}{_LABEL}", f"{_VALUE_CHARACTER}{{2}}{_BARE_VALUE}"),
    ]
