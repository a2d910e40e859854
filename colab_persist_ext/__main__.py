from colab_persist_ext.cli import main

raise SystemExit(main())
