# Determined's stock image with every package that a trial or a command may need, so that the start-up hook has
# nothing to install. The code is not in it: det experiment create uploads that.
# This file has never been built.
FROM determinedai/pytorch-ngc:0.38.1
COPY utils/packages.py /tmp/packages.py
RUN PIP_NO_CACHE_DIR=1 python3 /tmp/packages.py install --all && rm /tmp/packages.py
