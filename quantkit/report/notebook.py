"""The report that `quantkit.evaluate` returns, which displays itself in a notebook."""

from __future__ import annotations

import html

from quantkit.evaluation import result
from quantkit.report import markdown, page


class Report(result.Report):
    """The result of `quantkit.evaluate`. docs/reports.md describes `to_dict()`."""

    def __repr__(self) -> str:
        return f"<Report of {self.model!r}: {self.summary}>"

    def _repr_markdown_(self) -> str:
        return markdown.render(self.to_dict())

    def _repr_html_(self) -> str:
        """The HTML report, in a frame that keeps its styles from the notebook's."""
        style = "width: 100%; height: 44rem; border: 0; resize: vertical"
        document = html.escape(page.render(self.to_dict()))
        return f'<iframe title="quantkit report" sandbox style="{style}" srcdoc="{document}"></iframe>'
