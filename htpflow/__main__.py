"""`python -m htpflow`."""

from htpflow.cli import main

raise SystemExit(main())
