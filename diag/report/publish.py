"""Saves results, with their reports, in a run folder."""

from pathlib import Path

from diag import store
from diag.errors import DiagError
from diag.report.markdown import as_markdown
from diag.report.page import as_page
from diag.results import Results


def publish(results: Results, folder: Path) -> Results:
    """A full disk is no reason to withhold them."""
    new_files = [file for name in store.PUBLISHED if not (file := folder / name).exists()]
    try:
        store.save_results(results, folder)
        store.write_atomically(folder / store.REPORT_MARKDOWN, as_markdown(results))
        store.write_atomically(folder / store.REPORT_PAGE, as_page(results))
    except DiagError as error:
        for file in new_files:  # half a run would pass for a whole one, and block the next try
            file.unlink(missing_ok=True)
        results.folder = None
        results.unsaved.append(str(error))
    return results
