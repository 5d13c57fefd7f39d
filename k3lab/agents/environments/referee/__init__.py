"""Programs that a grader copies into a sandbox. They import nothing of k3lab, and each other only relatively.

A referee holds the tests and the clock. The agent's code runs in a second process, which sees neither.
"""
