"""A repository to mend."""
