"""Checks that each relative link in the packaged docs leads to a packaged file, and to a heading that exists."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def prose(page: Path) -> str:
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


def broken_links(page: Path, packaged: set[Path]) -> Iterator[str]:
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        target = (page.parent / name).resolve() if name else page
        is_packaged = any(it.is_relative_to(target) for it in packaged)
        if not is_packaged or (anchor and anchor not in anchors(target)):
            yield f"{page.relative_to(ROOT)}: the link {link} leads nowhere in the package"


def main() -> int:
    listing = ["cargo", "package", "--package", "blobmath", "--list", "--allow-dirty"]
    packaged = {ROOT / it for it in subprocess.check_output(listing, cwd=ROOT, text=True).split()}
    pages = sorted(it for it in packaged if it.suffix == ".md")
    faults = [fault for page in pages for fault in broken_links(page, packaged)]
    print(*faults, f"{len(pages)} pages, {len(faults)} broken links", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
