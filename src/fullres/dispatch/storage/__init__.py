"""The record of each large storage, and how one gets its memory back."""
