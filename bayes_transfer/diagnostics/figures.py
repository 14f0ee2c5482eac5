"""What all plots share: colours, new figures, and labels made from users' text."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayes_transfer.runtime.files import printable

BLUE, GREY, ORANGE = "#1f5fa8", "#c9ced4", "#d9822b"


class NotebookFigure(Figure):
    """Jupyter shows a cell's result, and then each open figure. So showing this one closes it."""

    def _repr_mimebundle_(self, **options: object) -> None:
        from matplotlib import pyplot

        if "inline" in pyplot.get_backend():
            pyplot.close(self)


def new_figure(width: float, height: float, *, shown: bool = True) -> Figure:
    """A figure that pyplot will show or, unless ``shown``, one that is only for saving."""
    if not shown:
        return Figure((width, height), layout="constrained")
    from matplotlib import pyplot

    return pyplot.figure(figsize=(width, height), layout="constrained", FigureClass=NotebookFigure)


def new_axes(width: float, height: float, *, shown: bool = True) -> Axes:
    """The only axes of a `new_figure`, without the top and right of their frame."""
    ax = new_figure(width, height, shown=shown).subplots()
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def literal(name: object) -> str:
    """Text that Matplotlib will not take for a formula."""
    return printable(name).replace("$", r"\$")


def short_label(name: object) -> str:
    """A `literal` name, cut to a length that leaves room for the plot."""
    text = printable(name)
    return literal(text if len(text) <= 32 else f"{text[:31]}…")
