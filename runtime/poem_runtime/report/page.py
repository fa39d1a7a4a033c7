"""One HTML page that needs no network, script or font. Jinja escapes every name."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from poem_runtime.report import charts, classes, comparison, svg, tables

LONGEST_UNBROKEN = 32


def to_html(models: Sequence[tables.Report]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"drawn": lambda chart: Markup(svg.draw(chart)), "breakable": _breakable}
    heading = comparison.title(models) if len(models) > 1 else models[0]["name"]
    helpers = {"tables": tables, "charts": charts, "classes": classes, "comparison": comparison}
    return environment.get_template("page.html.j2").render(models=models, heading=heading, **helpers)


def _breakable(text: str) -> Markup:
    """A short name stays on one line, and a long one breaks only between its parts."""
    parts = svg.pieces(text) if len(text) > LONGEST_UNBROKEN else [text]
    return Markup("<wbr>").join(Markup("<span>{}</span>").format(part) for part in parts)
