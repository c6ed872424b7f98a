"""The view of `kvserver status --watch`. Import it only on use, since rich is slow to load."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvserver.observe.display import JobStatus, Rows, headline, server_rows, worker_rows

_WRAPPED = ("process", "waiting for", "address")
# The headline, the tables' titles, the gaps and the notes on rows that were left out.
_FRAME_LINES = 8
_ROOMY_COLUMNS = 110


@contextlib.contextmanager
def live_view() -> Iterator[Callable[[JobStatus], None]]:
    """Yield a function that replaces the status on the screen."""
    console = Console()
    with Live(console=console, auto_refresh=False) as live:
        yield lambda job: live.update(render(job, console.width, console.height), refresh=True)


def render(job: JobStatus, width: int, height: int) -> Group:
    """Lay a status out to fit the terminal. All text goes through `Text`, so none is parsed as markup."""
    room = max(height - _FRAME_LINES, 2)
    servers = min(len(job["servers"]), max(room // 3, room - len(job["workers"]), 1))
    workers = job["workers"]
    if len(workers) > room - servers:
        workers = sorted(workers, key=lambda one: -one["awaited_share"])
    hidden = ("sent", "received") if width >= _ROOMY_COLUMNS else ("sent", "received", "process")
    straggler = str(job["straggler"])
    return Group(
        Text(headline(job), "bold red" if job["error"] else "bold"),
        Text(),
        *_table(worker_rows({**job, "workers": workers}), room - servers, hidden, straggler),
        Text(),
        *_table(server_rows(job), servers, hidden),
    )


def _table(rows: Rows, room: int, hidden: tuple[str, ...], marked: str = "") -> Iterator[Table | Text]:
    titles, *rows = rows
    shown = [place for place, title in enumerate(titles) if title not in hidden]
    table = Table(box=None, pad_edge=False, padding=(0, 1), collapse_padding=True, header_style="bold cyan")
    for title in (titles[place] for place in shown):
        wraps = title in _WRAPPED
        table.add_column(title, justify="left" if wraps else "right", no_wrap=not wraps, overflow="fold")
    for row in rows[:room]:
        table.add_row(*(Text(row[place]) for place in shown), style="yellow" if row[0] == marked else None)
    yield table
    if len(rows) > room:
        yield Text(f"and {len(rows) - room:,} more", "dim")
