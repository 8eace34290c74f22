"""The challenge, in which the user writes a prompt while saying it: fusion of a pen and a voice score."""
