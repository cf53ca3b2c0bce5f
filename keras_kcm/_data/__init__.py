"""Labelled data: where it is read from, its one form in memory, and its batches."""
