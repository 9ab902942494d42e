"""`globalmode check`: run a script in one process and on several ranks, and compare what it makes.

`sandbox` and `journal` keep the runs away from the user's files, `compare` judges their outputs,
and `probe` finds the module where they part. `rank` is what each process runs.
"""
