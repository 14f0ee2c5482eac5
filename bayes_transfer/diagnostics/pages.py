"""HTML pages with no script and no outside resource. All text in them is escaped."""

from __future__ import annotations

import base64
import io
from typing import TYPE_CHECKING

import jinja2
import xarray as xr

from bayes_transfer.inference.sampling import check_of, method_of
from bayes_transfer.runtime.files import PathLike, atomic_write, printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure, SubFigure


def write_page(path: PathLike, template: str, idata: xr.DataTree, **content: object) -> None:
    """Fill a template, which also gets the fit's ``method`` and its convergence ``check``."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters |= {"figure": figure, "ratio": ratio}
    page = environment.get_template(template).render(
        method=method_of(idata), check=check_of(idata), **content
    )
    with atomic_write(path) as scratch:
        scratch.write_text(printable(page), encoding="utf-8")


def figure(value: float) -> str:
    """Three significant digits, with an exponent only if the number is very large or small."""
    return f"{float(f'{value:.3g}'):,.9g}"


def ratio(value: float) -> str:
    """As `figure`, but a ratio near one keeps two digits of its distance from one."""
    return f"{1 + float(f'{value - 1:.2g}'):.9g}" if abs(value - 1) < 0.1 else figure(value)


def png(plot: Figure | SubFigure) -> bytes:
    """A Matplotlib figure as an image for a page."""
    plot.figure.savefig(buffer := io.BytesIO(), format="png", dpi=170, metadata={"Software": None})
    return buffer.getvalue()
