# Determined sources this in the task's container, before the trial or command starts. It installs
# the dependencies that the image lacks. Wheels that are mounted at /unite-wheels, or at
# $UNITE_WHEELS, go before the network. See docs/cluster-details.md.
unite_python="${DET_PYTHON_EXECUTABLE:-python3}"
"$unite_python" -m unite.utils.packages install
export UNITE_INSTALLS_PACKAGES=1  # so that an optional package is installed when it is first needed

# The command `unite` runs the uploaded code.
unite_bin="$(mktemp -d)"
printf '#!/bin/bash\nexec %q %q "$@"\n' "$unite_python" "$PWD/unite.py" >"$unite_bin/unite"
chmod +x "$unite_bin/unite"
export PATH="$unite_bin:$PATH"
