"""Speed and memory, as ratios against a peer in the same run. See docs/performance.md."""
