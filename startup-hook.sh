# Determined sources this in the task's container, before the trial or command starts. It installs
# only what the image lacks: first what every task needs, and then what this one does. Wheels that
# are mounted at /unite-wheels, or at $UNITE_WHEELS, go before the network. See docs/cluster.md.
unite_python="${DET_PYTHON_EXECUTABLE:-python3}"
export UNITE_INSTALLS_PACKAGES=1
"$unite_python" -m unite.utils.packages install
"$unite_python" -m unite.training.needs

# The command `unite` runs the uploaded code. It installs an optional package when it needs one.
unite_bin="$(mktemp -d)"
printf '#!/bin/bash\nexec %q %q "$@"\n' "$unite_python" "$PWD/unite.py" >"$unite_bin/unite"
chmod +x "$unite_bin/unite"
export PATH="$unite_bin:$PATH"
