"""The Markdown files link only to files, headings and functions that exist."""

import itertools
import re
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt
from support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    titles = (
        title.content
        for opening, title in itertools.pairwise(parse(page))
        if opening.type == "heading_open"
    )
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def relative_links(page):
    """Return the page's links and images that have no scheme, split into their parts."""
    spans = [span for block in parse(page) for span in block.children or []]
    targets = filter(None, (span.attrs.get("href") or span.attrs.get("src") for span in spans))
    return [link for link in map(urlsplit, targets) if not link.scheme]


def target_of(page, link):
    return (page.parent / link.path).resolve() if link.path else page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    broken = []
    for link in relative_links(page):
        target = target_of(page, link)
        if not target.exists() or (link.fragment and link.fragment not in anchors(target)):
            broken.append(link.geturl())
    assert not broken


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    linked = {target_of(readme, link) for link in relative_links(readme)}
    assert set(PAGES) - linked <= {readme}


def test_contributing_names_only_code_that_exists():
    text = (ROOT / "CONTRIBUTING.md").read_text()
    named = re.findall(r"\[`([\w.]+)`\]\(((?:src|tracer)/[^)]+)\)", text)
    missing = [
        (name, path)
        for name, path in named
        if not set(name.split(".")) <= set(re.findall(r"\w+", (ROOT / path).read_text()))
    ]
    assert named
    assert not missing
