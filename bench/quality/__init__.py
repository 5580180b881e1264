"""What the methods do to the answers: POPE, CHAIR, MME and tone-matters.

A command first answers (`experiment`) and then scores (`saved`, and each benchmark's own module). The two
meet only in the output folder, so a run can be scored again, or pooled with another, without its model.
"""
