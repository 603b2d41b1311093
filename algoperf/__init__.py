"""Times and scores training algorithms on the workloads of MLCommons' AlgoPerf benchmark.

To write a submission, start with `algoperf.spec`. docs/architecture.md maps the other modules.
"""

__version__ = "0.1.0"
