"""`make demo`, and the answers that its scripted model knows."""
