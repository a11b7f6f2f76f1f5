"""The measurements behind the manual's figures. ``python -m benchmarks`` lists and runs them.

Each topic's folder holds its scripts, and the pages of results that they write.
"""
