import sys

from fp8guard.cli.main import main

sys.exit(main())
