"""What the ranks of a job do together. Unlike other primitives these run at their line, so that every rank
issues them in the same order however lazily it evaluates the rest."""
