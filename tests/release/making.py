"""What `make_format_2.py` and `make_format_3.py` both do, with their release's code."""

import shutil
from multiprocessing import Pipe
from pathlib import Path
from threading import Thread

from tests.support.commands import rewound, unite
from unite.searching import driver


class WorkerThread(Thread):
    """Stands in for a search's worker process, which takes longer to start than its trials run."""

    def __init__(self, work, variables, quiet):
        self.pipe, far_end = Pipe()
        self.send, self.receive, self.stop = self.pipe.send, self.pipe.recv, self.pipe.close
        super().__init__(target=work, args=(far_end,), daemon=True)
        self.start()


def store_run(name, experiment, step, images, *options):
    """Store a run as `whole`, and half-finished as `run`, with its scores and predictions."""
    rewound(experiment, folder := Path(name).resolve(), step, *options)
    scores = unite("evaluate", folder / "whole", "--json", "--per-frame")
    (folder / "scores.json").write_text(scores.stdout)
    unite("predict", folder / "whole", images, "--out", folder / "predictions")
    (folder / "images").symlink_to(Path(images).resolve())


def store_export(run, file, *options, data=()):
    unite("export", run, "--out", file, *options)
    Path(f"{file}.json").write_text(unite("evaluate", file, "--json", "--per-frame", *data).stdout)


def store_search(search):
    """Store a search as `whole`, and as `half` just before its second trial ends."""
    end = driver._Driver._end

    def copy_and_end(self, trial, *arguments, **more):
        if trial["trial"] == 2:
            shutil.copytree("search/whole", "search/half")
        end(self, trial, *arguments, **more)

    driver._Driver._end = copy_and_end
    unite("search", search, "--out", "search/whole")
