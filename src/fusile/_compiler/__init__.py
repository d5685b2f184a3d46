"""One typed IR, the table of elementwise ops, and the translations into and out of the IR."""
