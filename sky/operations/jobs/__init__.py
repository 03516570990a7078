"""The life of a job.

A job passes through validate, submit, queue, logs, records and results, in that order. A submission uses files, images,
fit, notices and release_1. interactive connects a job to this terminal, calls makes jobs of Python calls, and ranking
sorts a sweep.
"""
