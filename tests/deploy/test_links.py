"""Every relative link in the manual leads to a file, and every anchor to a heading."""

from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from pages import anchors, links
from programs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def broken_links(page: Path) -> list[str]:
    broken = []
    for line, link in links(page.read_text()):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if url.path.startswith("/") or not target.exists():
            broken.append(f"line {line}: {link}: no such file")
        elif url.fragment and (
            target.suffix != ".md" or unquote(url.fragment) not in anchors(target.read_text())
        ):
            broken.append(f"line {line}: {link}: no such heading")
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_its_links_resolve(page: Path) -> None:
    if broken := broken_links(page):
        pytest.fail("\n".join(broken), pytrace=False)


def test_a_missing_file_or_heading_is_found_and_code_is_not_read(tmp_path: Path) -> None:
    (tmp_path / "other.md").write_text("# Keys' `rate`\n## Twice\n## Twice\n```sh\n# Comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n"
        "[a](#top) [`b`](other.md#keys-rate) [c](other.md#twice-1) [d](https://example.org) `[e](code)`\n"
        "```text\n[f](block)\n```\n"
        "![g](gone.png) [h](other.md#twice-2) [i](other.md#comment)\n"
        "[j]: #bottom\n"
    )
    assert broken_links(page) == [
        "line 6: gone.png: no such file",
        "line 6: other.md#twice-2: no such heading",
        "line 6: other.md#comment: no such heading",
        "line 7: #bottom: no such heading",
    ]
