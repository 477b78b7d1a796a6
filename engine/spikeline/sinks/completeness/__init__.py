"""Whether a sink's table holds what its inputs imply, and refilling it when it does not.

`watch` notices that something has changed and restarts delivery. Each start runs `reconcile`, which compares
the table and the inputs with what the sink remembers, and either plans a refill or records a problem.
`comparison` goes through the rows themselves, when a count cannot tell.
"""
