"""`python -m stlgym`."""

from stlgym.cli.main import main

raise SystemExit(main())
