"""Reading what `%%remote --profile` shows."""

from html.parser import HTMLParser


def profile_of(cell):
    """The display's data, or None before it has come."""
    return next((data for data in cell.displays if "nbc-profile" in data.get("text/html", "")), None)


def text_of(cell):
    return profile_of(cell)["text/plain"]


class _Bars(HTMLParser):
    """A bar is a `div` that holds one with a title, and then the bars beneath it."""

    def __init__(self):
        super().__init__()
        self.chains, self._open = [], []

    def handle_starttag(self, tag, attributes):
        if tag != "div":
            return
        if title := dict(attributes).get("title"):
            self._open[-1] = title.rpartition(": ")[0].partition(" (")[0]
            self.chains.append(" > ".join(filter(None, self._open)))
        self._open.append("")

    def handle_endtag(self, tag):
        if tag == "div":
            self._open.pop()


def chains_of(cell):
    """For each bar of the flame graph, the names that lead to it, such as `line 2: f() > f > sleep`."""
    bars = _Bars()
    bars.feed(profile_of(cell)["text/html"])
    return list(filter(None, bars.chains))
