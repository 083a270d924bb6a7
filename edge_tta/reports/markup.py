"""HTML in which every string is escaped, unless it was made here."""

from collections.abc import Iterable
from html import escape

from .figures import Rows


class Markup(str):
    pass


def join(children: Iterable[object]) -> Markup:
    return Markup("".join(child if isinstance(child, Markup) else escape(str(child)) for child in children))


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """An element. In attributes' names, `_` stands for `-`, and a trailing one is dropped."""
    written = "".join(f' {key.rstrip("_").replace("_", "-")}="{escape(str(v))}"' for key, v in attributes.items())
    return Markup(f"<{name}{written}>{join(children)}</{name}>")


def table(rows: Rows, kind: str = "figures") -> Markup:
    """`figures` has a heading and sets columns to the right; `text` has a heading; `facts` has none."""

    def line(row: list[str]) -> Markup:
        style = {"class_": "part"} if row[0].startswith(" ") else {}
        return tag("tr", tag("th", row[0].strip(), scope="row"), *(tag("td", cell) for cell in row[1:]), **style)

    heading = [] if kind == "facts" else [tag("thead", tag("tr", *(tag("th", cell) for cell in rows[0])))]
    body = tag("tbody", *map(line, rows[len(heading) :]))
    hint = tag("p", "Scroll sideways for more", class_="swipe") if len(rows[0]) > 3 else ""
    return join([hint, tag("div", tag("table", *heading, body, class_=kind), class_="scroll")])


def tiles(*figures: tuple[str, str, str]) -> Markup:
    """Headline figures, each a title, a value and a remark."""
    made = (tag("div", tag("span", title), tag("b", value), tag("small", note)) for title, value, note in figures)
    return tag("div", *made, class_="tiles")


def section(title: str, note: str, *content: Markup) -> Markup:
    return tag("section", tag("h2", title), tag("p", note, class_="note") if note else "", *content)


def details(title: str, content: Markup) -> Markup:
    return tag("details", tag("summary", title), content)
