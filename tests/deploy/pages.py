"""Reads the manual's Markdown: its code blocks, headings and links."""

import re
from collections import Counter
from dataclasses import dataclass

FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
HEADING = re.compile(r"^#{1,6} +(.*?) *$", re.MULTILINE)
CODE_SPAN = re.compile(r"(`+)(?:(?!\n\n).)+?\1", re.DOTALL)
LINK = re.compile(r"\]\(\s*<?([^\s)>]+)|^ *\[[^\]]+\]: +(\S+)", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    line: int
    # The nearest heading above it.
    section: str


def blocks(page: str) -> list[Block]:
    found = []
    for match in FENCED.finditer(page):
        indent, language, text = match.groups()
        above = prose(page[: match.start()])
        section = ["", *HEADING.findall(above)][-1]
        text = re.sub(rf"(?m)^{indent}", "", text)
        found.append(Block(language, text, above.count("\n") + 1, section))
    assert "```" not in prose(page), "a code block is not closed, or has more than a language after its fence"
    return found


def prose(page: str) -> str:
    """The page with its code blocks blanked. Lines keep their numbers."""
    return FENCED.sub(line_breaks, page)


def anchors(page: str) -> set[str]:
    """As GitHub derives them from the headings: a repeated one gets `-1`, `-2` and so on."""
    titles = (re.sub(r"\]\([^)]*\)", "", title) for title in HEADING.findall(prose(page)))
    names = Counter(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)
    return {f"{name}-{index}" if index else name for name, count in names.items() for index in range(count)}


def links(page: str) -> list[tuple[int, str]]:
    """The line and the target of each link and image."""
    text = CODE_SPAN.sub(line_breaks, prose(page))
    return [(text.count("\n", 0, match.start()) + 1, match[1] or match[2]) for match in LINK.finditer(text)]


def line_breaks(match: re.Match[str]) -> str:
    return "\n" * match[0].count("\n")
