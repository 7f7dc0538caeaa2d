"""Running a study's jobs without worker processes."""

from unite.studies import local
from unite.utils.errors import RunError, UserError
from unite.utils.processes import Ended


def in_this_process(monkeypatch):
    """Have studies train in this process. Returns the list that gets each started run's name."""
    started = []

    def run_all(next_job, _):
        while job := next_job():
            started.append(job.work.args[2].path.name)
            try:
                ended = Ended(result=job.work())
            except (UserError, RunError) as error:
                ended = Ended(error=error)
            job.on_end(ended)

    monkeypatch.setattr(local, "run_in_workers", run_all)
    return started
