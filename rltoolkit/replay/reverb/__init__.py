"""The Reverb back end."""
