"""The scripted model's replies, and a hostile model name."""

HOSTILE_NAME = "<img src=x onerror=reportFault('name')>"

# What it names is on loopback, at a port where nothing listens and that browsers refuse.
HOSTILE_REPLY = [
    "<script>reportFault('script')</script>\n\n",
    "<img src=//127.0.0.1:9/a onerror=reportFault('img')>\n\n",
    "<style>*{color:red}</style>\n\n",
    "![secret](http://127.0.0.1:9/b) ![own](/health)\n\n",
    "[run](javascript:reportFault('link')) [near](/corral/models)\n\n",
    '```html"><b>\n<b>one</b>\n```\n\n',
    '```html\n<span class="x">&lt;two</span>\n```\n\n',
    "The end.",
]

MARKDOWN_REPLY = [
    "# Title\n\nSome **bo",
    "ld** &amp; `code`.\n\n3. three\n4. four\n   - deep\n\n",
    "| a | b |\n|---|--:|\n| 1 | 2 |\n\n",
    "```python\nif a < b:\n",
    "    print('&')\n```",
]

SCRIPTS = {
    "Think": ["<think>", "Let me", " see.", "</think>", "Hello", " there."],
    "Format": MARKDOWN_REPLY,
    "Misbehave": HOSTILE_REPLY,
    "Leave": ["Good", "bye."],
    "": ["Hello", " there."],
}
