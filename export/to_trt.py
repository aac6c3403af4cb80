"""`aris export --format tensorrt`."""

import sys

from aris_deploy.cli import main

sys.exit(main(["export", "--format", "tensorrt", *sys.argv[1:]]))
