from unifops.cli import main

raise SystemExit(main())
