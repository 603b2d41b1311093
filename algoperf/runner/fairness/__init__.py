"""Keeps submission time honest: no second is charged unfairly, and no work is done for free.

`suspension.py` finds the times at which the process stood still, `compile_bill.py` refunds what a
resume compiles again, and `background_work.py` finds work that goes on while the clock is stopped.
`late_uploads.py` marks a trial whose steps have shared the host with much uploading.
"""
