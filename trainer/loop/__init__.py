"""One call of `fit`: its set-up, its loop, and when it stops and saves."""
