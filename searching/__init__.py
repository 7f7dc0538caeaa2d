"""This package runs a Determined search on one machine, with Optuna."""

from unite.utils.extras import require

require("optuna", needed_by="A search")
