import re
import runpy

import pytest

from safl.files import resource

PAGES = [resource("README.md"), *sorted(resource("docs").glob("*.md"))]
# A block that begins with an import is a whole program. The others are lines for a user's app.
PROGRAMS = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(import .*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_in_the_docs_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(PROGRAMS[name], names)
    assert names.keys() & {"result", "runs"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_settings_page_is_current():
    page = runpy.run_path(resource("scripts/write_settings_page.py"))["page"]
    assert resource("docs/settings.md").read_text() == page()
