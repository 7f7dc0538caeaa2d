# Determined sources this in the task's container, before the trial starts. It installs only what
# the image lacks: first what every trial needs, and then what this one's settings do. Wheels that
# are mounted at /unite-wheels, or at $UNITE_WHEELS, go before the network. See docs/cluster.md.
"${DET_PYTHON_EXECUTABLE:-python3}" -m unite.utils.packages install
"${DET_PYTHON_EXECUTABLE:-python3}" -m unite.training.needs
