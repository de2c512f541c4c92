"""Every look at a trace of the user's code: what it computes, and how it may be split."""
