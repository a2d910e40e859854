"""The process of the `colab-persist` command."""

import gc


def run() -> int:
    # Each full collection walks every file's entry, so at Python's own pace ten times the files
    # would take far more than ten times as long.
    gc.set_threshold(20_000, 10, 100)
    from colab_persist_ext.cli import main

    try:
        return main()
    finally:
        gc.freeze()  # It spares the process a last collection as it ends.


if __name__ == "__main__":
    raise SystemExit(run())
