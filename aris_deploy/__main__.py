"""`python -m aris_deploy`, which is how torchrun starts the command."""

import sys

from aris_deploy.cli import main

sys.exit(main())
