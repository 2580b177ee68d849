"""Reads and works a panel's page, without a browser."""

import json
from html.parser import HTMLParser

from labkit.ui import page


class Region(HTMLParser):
    """`text` is what a region says; `elements` has each tag's attributes, with its name and its own text."""

    def __init__(self, html):
        super().__init__()
        self.html, self.text, self.elements, self._open = html, "", [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append(dict(attributes, tag=tag, text=""))
        self._open += [] if tag in ("img", "input") else [self.elements[-1]]
        if tag == "img":  # a picture says what its description does
            self.handle_data(self.elements[-1]["alt"])

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, data):
        self.text += data
        for element in self._open:
            element["text"] += data

    def having(self, style):
        return [element for element in self.elements if f"lk-{style}" in element.get("class", "").split()]

    def __contains__(self, text):
        return text in self.text


def regions(panel):
    return page.regions(panel._model.snapshot(), panel._agenda.alone)


def shown(panel, name):
    return Region(regions(panel)[name])


def lines(panel, style="line"):
    return [line["text"] for line in shown(panel, "source").having(style)]


def control(panel, label):
    """By its text or its accessible name, or by the start of a chart's label."""
    parts = (Region(html) for html in regions(panel).values() if isinstance(html, str))
    found = (element for part in parts for element in part.elements if "data-do" in element)
    return next((x for x in found if label in (x["text"], x.get("aria-label", "").partition(": ")[0])), None)


def do(panel, verb, **more):
    panel._actions.perform({"do": verb, **more})


def press(panel, label, **more):
    found = control(panel, label)
    assert found and "disabled" not in found, label
    panel._actions.perform(json.loads(found["data-do"]) | more)


def type_in(panel, text):
    do(panel, "type", draft=regions(panel)["code"]["editor"]["draft"] | {"text": text})
