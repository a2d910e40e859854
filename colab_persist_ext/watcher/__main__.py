"""The watcher as a client starts it: with the home as its argument, and a letter as its input."""

import sys
from pathlib import Path

from colab_persist_ext.manager.lifecycle.handover import Letter
from colab_persist_ext.watcher.process import in_the_background

in_the_background(Path(sys.argv[1]), Letter.unpack(sys.stdin.buffer.read()))
