"""The text that a saved notebook has in a widget's place.

A widget's state is not saved, and updating its output would draw it anew. So the text is an output of its
own, just above the widget, which hides it for as long as it is itself on the page.
"""

import time

from nbcluster.jupyter.kernel import link
from nbcluster.jupyter.panel.markup import Html, join, style, tag


class SavedText:
    def __init__(self, model_id: str, has_plain_form: bool) -> None:
        """Without a plain form, a front end that shows no HTML has only the widget's own text."""
        self._id, self._has_plain_form = f"saved-{model_id}", has_plain_form
        self._request: link.Message = {}
        self._text = ""

    @property
    def is_shown(self) -> bool:
        return bool(self._request)

    def hiding_style(self) -> Html:
        """For the widget to carry. The rules are apart, as a browser may not know `:has`."""
        return Html(
            f"<style>.nbc-{self._id} {{ display: none }} "
            f".jp-OutputArea-child:has(.nbc-{self._id}) {{ display: none }}</style>"
        )

    def show(self, text: str) -> bool:
        """Not where no one is at the notebook, as under nbval: there an output should stay as it was."""
        from IPython.display import publish_display_data

        request = link.current().request()
        if not request.get("content", {}).get("allow_stdin"):
            return False
        self._request, self._text = request["header"], text
        publish_display_data(self._data(), transient={"display_id": self._id})
        return True

    def update(self, text: str) -> None:
        """With no text, it takes no room."""
        if self.is_shown and text != self._text:
            self._text = text
            content = {"data": self._data(), "metadata": {}, "transient": {"display_id": self._id}}
            link.current().publish("update_display_data", content, self._request)

    def _data(self) -> dict[str, str]:
        if not self._text:
            return {}
        text = f"{self._text}\n(Not live. This is how it stood at {time.strftime('%Y-%m-%d %H:%M:%S %Z')}.)"
        markup = join(
            [
                style("saved"),
                Html(f'<div class="nbc-saved nbc-{self._id}">'),
                tag("pre", text),
                Html("</div>"),
            ]
        )
        return {"text/html": markup, "text/plain": text} if self._has_plain_form else {"text/html": markup}
