"""Run the trials of a search or the runs of a study, a few at a time, in worker processes."""

import gc
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

from unite.building.experiment import Overrides
from unite.storage.run_folder import RunFolder
from unite.utils.errors import RunError
from unite.utils.isolation import isolated
from unite.utils.logs import file_log
from unite.utils.processes import Ended, Worker, share_of_the_machine
from unite.utils.stop_signal import catching_signals


class Job(NamedTuple):
    """A function that a worker calls, and two with which this process attends to it."""

    work: Callable[[Connection], Any]  # it must be picklable, and may ask questions on the pipe
    on_end: Callable[[Ended], None]
    answer: Callable[[Any], Any] = lambda question: None


def run_in_workers(next_job: Callable[[], Job | None], at_once: int) -> None:
    """Run the jobs that `next_job` gives, until it has none and none is running.

    A worker takes one job after another, and is replaced after an error, which may have cost it the
    use of its GPU. A signal, or an error in this process, stops all jobs.
    """
    workers, running = dict[int, Worker](), dict[int, Job]()  # both by seat
    with catching_signals() as stop:
        try:
            while True:
                for seat in range(at_once):
                    if seat not in running and (job := next_job()):
                        if seat not in workers:
                            share = share_of_the_machine(seat, at_once)
                            workers[seat] = Worker(_serve, share, quiet=True)  # each run has a log
                        workers[seat].send(job.work)
                        running[seat] = job
                if not running:
                    return
                ready = wait([workers[seat].pipe for seat in running], timeout=0.2)
                if stop.received:
                    raise RunError("Stopped by a signal. Give the same command to go on.")
                for seat in [seat for seat in running if workers[seat].pipe in ready]:
                    if not isinstance(message := workers[seat].receive(), Ended):
                        workers[seat].send(running[seat].answer(message))
                        continue
                    if message.error:
                        workers.pop(seat).join()
                    running.pop(seat).on_end(message)
        finally:
            for worker in workers.values():
                worker.stop()
            for worker in workers.values():
                worker.join()


def _serve(pipe: Connection) -> None:
    while True:
        try:
            work = pipe.recv()
        except (EOFError, ConnectionError):  # there are no more jobs
            return
        pipe.send(Ended(result=work(pipe)))
        gc.collect()


@isolated()
def train_job(
    path: Path, folder: Path, run: RunFolder, overrides: Overrides, pipe: Connection | None = None
) -> None:
    """Train the experiment file `path` into `run`, or resume it there.

    With a `pipe`, send the scores after each validation, and stop if the answer is a reason to.
    """
    from unite.training import local_run  # which imports Determined

    with run.claim(resume=run.path.exists()), file_log(run.log):
        local_run.train(path, folder, run, overrides, judge=partial(_ask, pipe) if pipe else None)


def _ask(pipe: Connection, question: Any) -> str:
    with suppress(EOFError, ConnectionError):  # the search is stopping, and has signalled
        pipe.send(question)
        return pipe.recv()
    return "The search is stopping."
