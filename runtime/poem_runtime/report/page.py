"""One HTML page that needs no network, script or font. Jinja escapes every name."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from poem_runtime.report import charts, tables


def to_html(report: tables.Report) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html.j2").render(report=report, tables=tables, charts=charts)
