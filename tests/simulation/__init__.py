"""Random workloads on tiny models, in which every reply must equal that request run alone.

A seed fixes a scenario: the engine (`engines.py`), its requests (`workload.py`), what goes wrong
(`faults.py`, `disk.py`) and when each thing happens (`scenario.py`). A new model, drafter or
option joins the lists in those files.
"""
