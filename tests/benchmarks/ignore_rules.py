"""Our ignore patterns against pathspec's, on the paths of a workspace with many files."""

import time

import pathspec

from colab_persist_ext.checkpoints.saving.exclusions import DEFAULT_PATTERNS
from colab_persist_ext.checkpoints.saving.ignore_rules import Rules, parse_patterns

PATHS = [f"data/train/class_{n % 100}/image_{n}.jpg" for n in range(200_000)]


def seconds(is_excluded):
    began = time.perf_counter()
    assert not any(map(is_excluded, PATHS))
    return time.perf_counter() - began


if __name__ == "__main__":
    rules = Rules(parse_patterns(DEFAULT_PATTERNS))
    ours = seconds(lambda path: rules.verdict(path, False))
    theirs = seconds(pathspec.GitIgnoreSpec.from_lines(DEFAULT_PATTERNS).match_file)
    print(f"ours {ours:.2f} s, pathspec {theirs:.2f} s: {theirs / ours:.0f} times")
