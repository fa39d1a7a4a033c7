import sys

from poem_cli.main import main

sys.exit(main())
