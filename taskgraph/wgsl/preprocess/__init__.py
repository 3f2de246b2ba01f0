"""A C preprocessor for WGSL, with `#import`, whose output remembers where each part was written.

pcpp, the usual one for Python, had its last release in 2021 and misreads WGSL: it replaces macros inside
numbers such as `1.0f`, ends a nested comment early, and joins `-` and `-1` into `--1`. Its fork pypp and
neatcpp are kept up, but they too read C's comments, and they keep no columns.
"""

from taskgraph.wgsl.preprocess.dialects import dialect_hint
from taskgraph.wgsl.preprocess.directives import preprocess

__all__ = ["dialect_hint", "preprocess"]
