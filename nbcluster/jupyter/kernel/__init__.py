"""Hearing a page's comm messages while a cell runs, which ipykernel would hold back until it has ended.

`link` is all that the rest uses. Only a kernel that has loaded nbcluster is changed.
"""
