"""What members gain from a federation, and what they keep."""
