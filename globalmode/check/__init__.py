"""`globalmode check`: run a script in one process and on several ranks, and compare what it makes.

`sandbox` and `journal` keep the runs away from the user's files; `syscalls` or `audit_hooks` tells the
journal of each change. `compare` judges the outputs. If they differ, `diagnosis` has `probe` find the module
where they part, and `rounding` and `spread` show how far rounding alone moves them. `rank` is what each
process runs.
"""
