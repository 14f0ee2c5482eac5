"""What a notebook shows of a figure."""

import nbclient
import nbformat


def test_a_figure_shows_once_however_its_cell_ends():
    start = (
        "from bayes_transfer.diagnostics.figures import new_axes\nfigure = new_axes(1, 1).figure"
    )
    endings = ["figure", "figure;", "figure.axes[0]"]
    cells = [nbformat.v4.new_code_cell(f"{start}\n{ending}") for ending in endings]
    for cell in nbclient.execute(nbformat.v4.new_notebook(cells=cells), timeout=120).cells:
        assert sum("image/png" in output.get("data", {}) for output in cell.outputs) == 1
