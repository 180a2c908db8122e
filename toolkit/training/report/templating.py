"""The Jinja templates. They escape every plain `str`, so no name or setting can become markup."""

import jinja2
from markupsafe import Markup

from toolkit.common.errors import printable

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **values: object) -> Markup:
    return Markup(printable(_TEMPLATES.get_template(template).render(values)))
