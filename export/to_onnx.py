"""`aris export --format onnx`."""

import sys

from aris_deploy.cli import main

sys.exit(main(["export", "--format", "onnx", *sys.argv[1:]]))
