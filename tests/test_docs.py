"""Runs each page's ```python blocks in order, as one program. A ```py block is pseudo-code."""

import importlib.util
import pathlib
import re

import jax
import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {p: p.read_text(encoding="utf-8") for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
# Each section of this page runs by itself, after the page's first block.
RECIPES = ROOT / "docs/pretrained.md"
SECTIONS = {
    x[1]: x.span()
    for x in re.finditer(r"^## ([^\n]*).*?(?=^## |\Z)", PAGES[RECIPES], re.MULTILINE | re.DOTALL)
    if "```python" in x[0]
}
# `make recipes` installs these, which are too large for the extra `test`.
HEAVY = {"Hugging Face and PyTorch": "torchax", "KerasHub": "keras_hub"}


def blocks_of(page):
    return list(re.finditer(r"^```python\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL))


def run(page, blocks):
    names = {"__name__": __name__}
    for block in blocks:
        lines_before = PAGES[page].count("\n", 0, block.start(1))
        exec(compile("\n" * lines_before + block[1], page, "exec"), names)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
@pytest.mark.parametrize(
    "page", sorted(p for p in PAGES if blocks_of(p) and p != RECIPES), ids=lambda p: p.name
)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow" if page.stem == "keras" else "raise"):
        run(page, blocks_of(page))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("title", SECTIONS)
def test_recipes_run(title, tmp_path, monkeypatch):
    if title in HEAVY and not importlib.util.find_spec(HEAVY[title]):
        pytest.skip("It runs under make recipes.")
    monkeypatch.chdir(tmp_path)
    first, *others = blocks_of(RECIPES)
    with jax.numpy_rank_promotion("allow"):
        run(RECIPES, [first, *(x for x in others if x.start() in range(*SECTIONS[title]))])


def test_links_lead_to_files():
    links = [
        page.parent / target
        for page, text in PAGES.items()
        for target in re.findall(r"\]\((?!http)([\w./-]+)[#)]", text)
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
