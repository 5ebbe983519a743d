from pathlib import Path

import pytest

pytestmark = pytest.mark.processes

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"
FIGURE_COUNTS = {"masks-and-attention": 2, "reading-a-study": 1}


@pytest.mark.parametrize(
    "path", sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem
)
def test_notebook_has_no_stored_outputs_and_executes(path, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    import nbformat  # here, so that the GPU tests can be collected on a host without Jupyter
    from nbclient import NotebookClient

    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    nbformat.write(notebook, tmp_path / path.name)  # for debugging a failure
    mime_types = [
        k for c in notebook.cells for o in c.get("outputs", []) for k in o.get("data", {})
    ]
    assert sum(mime_type.startswith("image/") for mime_type in mime_types) == FIGURE_COUNTS.get(
        path.stem, 0
    )
