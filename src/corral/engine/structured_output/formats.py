"""Regular expressions for the string formats that llguidance lacks, or enforces too loosely.

A pattern may be stricter than its format. It has to allow the values that people expect, and no invalid one.
"""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_MONTH_AND_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"

_LABEL = "[a-z0-9]+(-[a-z0-9]+)*"
_DOMAIN = rf"({_LABEL}\.)+[a-z]{{2,}}"
_PATH = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
_URL = rf"https?://({_DOMAIN}|localhost)(:[1-9]\d{{0,3}})?([/?]{_PATH})?(#{_PATH})?"
_REFERENCE = rf"{_URL}|(/?[\w.~-]+(/{_PATH})?|/)?(#{_PATH})?"
_EMAIL = rf"[\w+-]+(\.[\w+-]+)*@{_DOMAIN}"
_POINTER = "(/([^/~]|~[01])*)*"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_IPV6 = "[0-9a-f]{1,4}(:[0-9a-f]{1,4}){7}"


def _base64(digit: str, padding: str = "") -> str:
    return f"({digit}{{4}})*({digit}[AQgw](==){padding}|{digit}{{2}}[AEIMQUYcgkosw048]={padding})?"


def _uuid(version: str) -> str:
    return f"[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}"


_UNANCHORED = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "url": _URL,
    "iri": _URL,
    **dict.fromkeys(("uri-reference", "iri-reference", "uri-template"), _REFERENCE),
    **dict.fromkeys(("email", "idn-email"), _EMAIL),
    "name-email": rf"[A-Za-z]+( [A-Za-z]+)* <{_EMAIL}>",
    "idn-hostname": _DOMAIN,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    **dict.fromkeys(("base64", "byte"), _base64("[A-Za-z0-9+/]")),
    "base64url": _base64("[A-Za-z0-9_-]", padding="?"),
    **{f"uuid{version}": _uuid(version) for version in "1345678"},
}

PATTERNS = {name: f"^({pattern})$" for name, pattern in _UNANCHORED.items()}
"""The pattern that stands for each format."""

_BUILT_IN = {
    "duration": r"P\d+D|P(\d+D)?T(\d+H(\d+M)?|\d+M(\d+S)?|\d+S)",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URL,
    "uuid": _uuid("[1-8]"),
}

BUILT_IN = tuple(_BUILT_IN)
"""The formats that are left to llguidance in a value."""

HELD_IN_PART = ("regex", "email", "idn-email", "hostname", "idn-hostname")
"""The formats of which the grammar misses a rule: all the syntax of a regular expression, and the limits on lengths."""

KEY_PATTERNS = PATTERNS | {name: f"^({pattern})$" for name, pattern in _BUILT_IN.items()}
"""The pattern for each format in a key, where llguidance knows no formats."""
