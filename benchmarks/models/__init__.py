"""Unedited models of five libraries under a budget. `docs/models.md` has the method.

command -> one process per part (exactness, memory) of each entry in catalogue -> page
"""
