import runpy
from pathlib import Path


def test_combinations_page_matches_startup_checks():
    script = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "combinations.py"))
    actual = script["PAGE"].read_text(encoding="utf-8")
    assert actual == script["render_page"](), "Run `python docs/combinations.py`."
