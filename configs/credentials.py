"""Tells which of a config's values are plainly credentials, so that they are written nowhere."""

import re
from typing import NoReturn

from meshfit.errors import UsageError

HIDDEN = "<secret>"

# The last words of a key, in lower case and joined by underscores.
_SECRET_WORDS = (
    "password|passwd|pwd|passphrase|secrets?|credentials?|creds|authorization|apikey"
    "|(db|sql|mysql|pg|redis|ftp|smtp|user|admin)_pass"
    "|(api|access|secret|private|account|wandb|openai)_key"
    "|(hf|hub|huggingface|api|access|auth|bearer|refresh|session|secret|security|sas)_token"
)
_SECRET_KEY = re.compile(rf"(.*_)?({_SECRET_WORDS})")
# Any other "token" may be a tokenizer's, so it must look drawn at random too.
_TOKEN_KEY, _RANDOM = (
    re.compile(r"(.*_)?(token|pass|auth)"),
    re.compile(r"[\w.+/=-]{16,}", re.ASCII),
)
_WORDS = re.compile(r"(?:(?:[A-Z]?[a-z]{1,14}|[A-Z]{1,14}|\d{1,3})(?:[_.-]+|$))+")

# The forms that services give their keys. Each begins a word.
_ISSUED = (
    r"hf_[A-Za-z0-9]{30,}",
    r"(sk|rk)[-_][\w-]*[A-Za-z0-9]{20}[\w-]*",
    r"(gh[oprsu]|github_pat|wandb_v1)_\w{30,}",
    r"(glpat|xox[abprs])-[\w-]{20,}",
    r"(AKIA|ASIA)[A-Z0-9]{16}",
    r"(AIza|ya29\.)[\w.-]{30,}",
    r"eyJ[\w-]{8,}\.eyJ[\w-]+\.[\w-]*",
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*",
)
# Group 1 of each stays, and the rest of the match goes.
_IN_TEXT = [
    re.compile(rf"()(?<![\w-])({'|'.join(_ISSUED)})", re.ASCII),
    # A path has lost one of the slashes. A number after the colon is a port.
    re.compile(r"(://?[^\s/:@]*:)(?!\d+/)(?:[^\s/]+|[^\s@]+)(?=@)"),
    re.compile(r"(https?://)[\w-]{20,}(?=@)"),
    re.compile(r"""(\btoken=['"]?)(?=[\w.+/-]*\d)[\w.+/-]{16,}"""),
    re.compile(r"(--(?:password|api-key|access-token|token)[ =])(?!-)\S+"),
    re.compile(r"(\b(?:Bearer|Basic) )(?=\S*[\d=])[\w.+/=-]{16,}"),
    re.compile(r"([?&](?:token|key|sig|[\w-]{0,20}signature|x-amz-security-token)=)[^\s&]+", re.I),
    re.compile(rf"((?<![a-z])(?:{_SECRET_WORDS}|accountkey)=)(?!None\b)[^\s&;,)]+", re.I),
]


def hide_in(text: str) -> str:
    """`text`, with whatever has the form of a credential replaced by `HIDDEN`."""
    for pattern in _IN_TEXT:
        text = pattern.sub(rf"\g<1>{HIDDEN}", text)
    return text


def hide(key: str, value: object) -> object:
    """What may be shown of the value of a dotted key. The very same object, if all of it."""
    if not isinstance(value, str | bytes | int) or isinstance(value, bool) or not value:
        return value
    names = [re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower() for name in key.split(".")]
    if isinstance(value, int):  # A PIN may be one, but a model may well have 8 "secrets".
        return HIDDEN if names[-1].endswith("password") else value
    text = value if isinstance(value, str) else value.decode("latin-1")
    is_a_file = re.fullmatch(r"\S+\.(json|pem|txt|ya?ml)", text)
    if any(map(_SECRET_KEY.fullmatch, names)) and not is_a_file:
        return HIDDEN
    last = next((name for name in reversed(names) if not name.isdigit()), "")
    is_a_marker = last != "token" and _WORDS.fullmatch(text)  # As in eos_token="end_of_turn".
    if _TOKEN_KEY.fullmatch(last) and _RANDOM.fullmatch(text) and not is_a_marker:
        return HIDDEN
    return value if (shown := hide_in(text)) == text else shown


class LeftOut:
    """Stands for a credential in a config that was loaded from a run. Any use of it raises."""

    def __init__(self, key: str, shown: object) -> None:
        self.key, self.shown = key, shown

    def __repr__(self) -> str:
        return HIDDEN

    def refuse(self, *_: object) -> NoReturn:
        raise UsageError(
            f"{self.key} is needed, but was not saved with the run, since it is a credential. Give "
            f"it again: --config.{self.key}=..., or config.{self.key} = ... in Python."
        )

    __str__ = __format__ = __fspath__ = __add__ = __radd__ = __bool__ = refuse
