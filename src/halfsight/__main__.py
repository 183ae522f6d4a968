"""`python -m halfsight`."""

import sys

from halfsight.cli.main import main

sys.exit(main())
